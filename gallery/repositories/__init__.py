"""Repositories shared by SQLite and PostgreSQL, in SQL that both accept."""
