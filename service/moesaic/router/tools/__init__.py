"""Tool calls and reasoning: how each family writes them, and how a reply is taken apart."""
