"""Sampling turns a row of logits into a token, and into log-probabilities."""
