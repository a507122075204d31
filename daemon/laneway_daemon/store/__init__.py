"""Named conversations in SQLite."""
