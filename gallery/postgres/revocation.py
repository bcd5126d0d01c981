"""Revocation of a door's access, which must survive the restore of an older dump.

It is recorded in a comment on the door's role, at the other doors, and for a stolen door in the
administrator's credential. Whichever reaches the restored server first revokes the door again.
"""

from collections.abc import Collection
from contextlib import suppress

from rangegate.common.timestamps import get_current_timestamp
from rangegate.gallery.errors import StoreError
from rangegate.gallery.postgres.connection import PostgresConnection, ServerUnreachableError
from rangegate.gallery.sqlite.replica import Replica

# Doors revoked by a role comment, the credential or another door, but not yet in the tables.
_SELECT_INCOMPLETE_REVOCATIONS = """
    SELECT role::text, name, must_be_stolen FROM (
        SELECT doors.*, pg_roles.oid, read_revocation(role) AS comment,
            role = ANY (?::name[]) OR read_revocation(role) IS NOT DISTINCT FROM 'stolen'
                AS must_be_stolen
        FROM doors LEFT JOIN pg_roles ON rolname = role
    ) AS door
    WHERE (must_be_stolen AND NOT is_stolen) OR CASE WHEN removed IS NULL
        THEN comment IS NOT NULL ELSE has_table_privilege(oid, 'people', 'SELECT') END
"""


def revoke_door(database: PostgresConnection, role: str, *, is_stolen: bool) -> None:
    """Mark the door with `role` as removed, and revoke its privileges."""
    with database.transaction():
        database.run(
            "SELECT revoke_door(revocation_token, ?, ?)::text FROM doors WHERE role = ?",
            is_stolen,
            get_current_timestamp(),
            role,
        )
        [(is_stolen,)] = database.run("SELECT is_stolen FROM doors WHERE role = ?", role)
        revoke_privileges(database, [role])
        comment = f"rangegate: {'stolen' if is_stolen else 'removed'}"
        try:
            with database.transaction():
                database.run_for_role(role, "COMMENT ON ROLE {role} IS {0}", comment)
        except ServerUnreachableError:
            raise
        except StoreError:
            pass  # the role was dropped, or pg_upgrade omitted the privilege to alter it


def revoke_privileges(database: PostgresConnection, roles: Collection[str]) -> None:
    """Revoke the table privileges of those `roles` that exist. It needs no site key."""
    select_existing_roles = "SELECT rolname::text FROM pg_roles WHERE rolname = ANY (?::name[])"
    for (role,) in database.run(select_existing_roles, list(roles)):
        database.run_for_role(role, "REVOKE ALL ON ALL TABLES IN SCHEMA rangegate FROM {role}")


def list_incomplete_revocations(
    database: PostgresConnection, stolen_roles: Collection[str]
) -> list[tuple[str, str, bool]]:
    """Return (role, door name, is stolen) for each revocation that a restore has undone."""
    return database.run(_SELECT_INCOMPLETE_REVOCATIONS, list(stolen_roles))


def exchange_revocations(server: PostgresConnection, replica: Replica) -> None:
    """Store the revocations of `server` in `replica`, and reapply those the server has lost."""
    local_revocations = replica.list_revocations()
    remote_revocations = {tuple(row) for row in server.run("SELECT * FROM list_revocations()")}
    for token, is_stolen in local_revocations - remote_revocations:
        server.run("SELECT revoke_door(?, ?, ?)::text", token, is_stolen, get_current_timestamp())
    if new_revocations := remote_revocations - local_revocations:
        with suppress(StoreError):  # a full disk must not stop the sync; the next cycle retries
            replica.add_revocations(new_revocations)
