"""Changes the running server: its state, and what an administrator can do to it."""
