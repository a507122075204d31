"""This dialect is Anthropic's Messages API."""
