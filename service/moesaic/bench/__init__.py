"""Measures the engine or a server."""
