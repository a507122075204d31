"""The engine that runs a graph on Laneway's own kernels."""
