"""Laneway's processes agree on these: rings, signals, frames, messages, errors and versions."""
