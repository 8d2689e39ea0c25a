"""Preparing and checking a machine: `moesaic precompile` and `moesaic doctor`."""
