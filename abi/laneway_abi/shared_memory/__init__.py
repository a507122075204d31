"""The shared memory that carries tokens, logits, masks and signals between processes."""
