"""Text: chat templates and the tokenizer in a process of their own, and replies as they stream."""
