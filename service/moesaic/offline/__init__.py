"""Running without a server: a router in this process, its ranks, and batch files."""
