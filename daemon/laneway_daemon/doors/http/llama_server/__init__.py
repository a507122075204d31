"""This dialect is llama-server's own API, which editors use to fill in the middle."""
