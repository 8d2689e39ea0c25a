"""`moesaic run-batch`: OpenAI's batch files, read, ordered, answered and written."""
