"""Chat templates and the tokenizer run in text processes, and replies become text in the daemon."""
