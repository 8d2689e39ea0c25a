"""Models: layers composed, with no knowledge of graphs or checkpoints."""
