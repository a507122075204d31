"""The engine package holds the processes that compute, such as the packer and the worker."""
