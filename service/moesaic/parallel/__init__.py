"""What ranks agree on in a step, and how tokens reach experts."""
