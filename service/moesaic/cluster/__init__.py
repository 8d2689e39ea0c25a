"""The Ray Serve application, its actors and local mode."""
