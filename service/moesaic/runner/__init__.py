"""Turns a step's plan into sampled tokens."""
