"""SQLite backend: the local state of one checkpoint."""
