"""The packer takes a model from its name to its packed weights: download, read and convert."""
