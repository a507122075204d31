"""This dialect is OpenAI's chat completions and text completions."""
