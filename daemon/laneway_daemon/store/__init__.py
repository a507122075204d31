"""The store keeps conversations and responses in SQLite, and the library's list of models."""
