"""The store keeps named conversations in SQLite."""
