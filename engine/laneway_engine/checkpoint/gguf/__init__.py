"""A GGUF is found, read and offered to the packer as a checkpoint."""
