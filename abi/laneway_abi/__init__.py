"""What Laneway's processes agree on: rings, signals, frames, messages, errors and versions."""
