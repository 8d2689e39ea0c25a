"""Finds checkpoints, reads their configs and loads their tensors."""
