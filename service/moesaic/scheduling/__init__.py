"""Decides which tokens run, and owns pages and slots. No tensors, no I/O."""
