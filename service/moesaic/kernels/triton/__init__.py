"""Triton kernels. Each has the name and arguments of its reference, which documents it."""
