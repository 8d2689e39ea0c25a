"""A rank's step loop."""
