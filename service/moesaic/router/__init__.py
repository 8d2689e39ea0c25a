"""Owns all text: APIs, prompts and output."""
