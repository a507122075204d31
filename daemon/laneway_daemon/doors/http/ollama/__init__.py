"""This dialect is Ollama's API."""
