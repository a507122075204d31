"""The processes that compute: the packer, and the worker with its engine and sampler."""
