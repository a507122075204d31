"""The native engine runs a model's graph on Laneway's own kernels."""
