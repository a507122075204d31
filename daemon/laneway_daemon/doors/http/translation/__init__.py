"""The dialects share these ways to read a request and write a reply. None of them does I/O."""
