"""Table rewrites after an erasure, because PostgreSQL retains dead rows in a table's files."""

from collections.abc import Sequence

from rangegate.common.sleep import sleep
from rangegate.gallery.postgres.connection import PostgresConnection

KEY_TABLES = ("person_keys",)  # without its key, a template's old ciphertext is unreadable
# The planner's statistics sample names too, so they come last, after ANALYZE has replaced them.
NAME_TABLES = (*KEY_TABLES, "people", "audit", "doors", "door_audit", "pg_catalog.pg_statistic")
# A rewrite locks its table, and so delays each door's sync. This size takes about a second.
MAX_INTERACTIVE_BYTES = 64 << 20

_ATTEMPT_COUNT = 20
_RETRY_INTERVAL_S = 0.05


def rewrite_tables(
    database: PostgresConnection, tables: Sequence[str], max_bytes: int | None = None
) -> list[str]:
    """Run VACUUM FULL on `tables`, and return those that were in use or exceed `max_bytes`."""
    return [table for table in tables if not _rewrite_table(database, table, max_bytes)]


def _rewrite_table(database: PostgresConnection, table: str, max_bytes: int | None) -> bool:
    """Rewrite `table` unless it exceeds `max_bytes`, and return whether its file was replaced."""
    qualified_name = table if "." in table else f"rangegate.{table}"
    select_file = "SELECT pg_relation_filenode(?::regclass), pg_total_relation_size(?::regclass)"
    [(old_filenode, size_bytes)] = database.run(select_file, qualified_name, qualified_name)
    if max_bytes is not None and size_bytes > max_bytes:
        return False
    for _ in range(_ATTEMPT_COUNT):
        # Waiting for the lock, for example behind a running dump, would block every door.
        database.run_outside_transaction(f"VACUUM (FULL, ANALYZE, SKIP_LOCKED) {qualified_name}")
        if database.run(select_file, qualified_name, qualified_name)[0][0] != old_filenode:
            return True
        sleep(_RETRY_INTERVAL_S)
    return False
