"""Turns a row of logits into a token, and into log-probabilities."""
