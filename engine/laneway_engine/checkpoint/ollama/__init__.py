"""A model is read in place from an Ollama store, to which nothing is ever written."""
