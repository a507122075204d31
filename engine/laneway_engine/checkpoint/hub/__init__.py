"""Models are found in the Hugging Face hub's cache, or else downloaded into it."""
