"""Triton and FlashInfer kernels, and their plain torch references."""
