"""From a model's name to its packed weights: download, read, convert and cache."""
