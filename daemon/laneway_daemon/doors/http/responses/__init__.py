"""This dialect is OpenAI's Responses API."""
