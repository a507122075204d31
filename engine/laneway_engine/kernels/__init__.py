"""The C kernels do the native engine's arithmetic, and Python calls them through ctypes."""
