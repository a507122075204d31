"""This dialect is OpenAI's Responses API, without stored state."""
