"""Moesaic: an inference service for mixture-of-experts language models."""
