"""The store keeps named conversations in SQLite, and the library's list of models."""
