"""Shared memory carries tokens, logits, masks and signals between processes."""
