"""Training an ensemble's members as one batched network."""
