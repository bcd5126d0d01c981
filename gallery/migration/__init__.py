"""Data migrations shared by SQLite and PostgreSQL that need the master key."""
