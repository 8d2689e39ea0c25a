"""Preparing and checking a machine: `moesaic precompile`, `moesaic tune` and `moesaic doctor`."""
