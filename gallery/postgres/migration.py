"""Migration of an older server to the current format, on an administrator's connection."""

from rangegate.common.errors import SetupError
from rangegate.gallery.migration.audit_attribution import (
    Attributions,
    AuditChain,
    iter_attributions,
    list_erased_before_join,
)
from rangegate.gallery.migration.person_ids import PersonIdMigration
from rangegate.gallery.names import build_search_key
from rangegate.gallery.postgres.connection import SERVER_FORMAT, PostgresConnection
from rangegate.gallery.postgres.revocation import revoke_door
from rangegate.gallery.repositories.audit import AuditLog
from rangegate.gallery.repositories.clock import TrustedClock
from rangegate.gallery.repositories.history import parse_detail
from rangegate.gallery.repositories.people import PeopleRepository
from rangegate.gallery.repositories.row_authentication import PEOPLE_TABLE


def migrate_server(database: PostgresConnection) -> None:
    """Migrate `database` in one transaction. `database.load_site_key` must have been called."""
    if database.format_version == SERVER_FORMAT:
        return
    with database.ensure_transaction():
        database.run("LOCK TABLE meta")
        old_format = database.read_format()
        if old_format == SERVER_FORMAT:  # another administrator has migrated it
            return
        database.apply_schema(from_version=old_format)
        audit = AuditLog(database, database.key)
        # The migration authenticates rows as they are, so it must not run twice. The audit log
        # shows an earlier migration unless it was truncated, which makes the doors diverge.
        upgrades = [parse_detail(record.detail) for record in audit.iter_records(kind="upgrade")]
        was_migrated = any(
            upgrade.get("format", SERVER_FORMAT) > old_format for upgrade in upgrades
        )
        if was_migrated or not audit.verify_last_record():
            raise SetupError("the server was altered to look like an older format; restore a dump")
        if old_format < 2:
            _add_row_macs(database)
        _add_person_ids(database, audit)
        for (role,) in database.run("SELECT role::text FROM doors WHERE removed IS NOT NULL"):
            revoke_door(database, role, is_stolen=False)  # sets the comment on the role
        audit.record_change("upgrade", None, format=SERVER_FORMAT)


def _add_row_macs(database: PostgresConnection) -> None:
    rows = database.run("SELECT name, id FROM people WHERE name IS NOT NULL")
    search_keys = [(build_search_key(name), row_id) for name, row_id in rows]
    database.run_many("UPDATE people SET search_key = ? WHERE id = ?", search_keys)
    PEOPLE_TABLE.write_macs(database, database.key)


def _add_person_ids(database: PostgresConnection, audit: AuditLog) -> None:
    people = PeopleRepository(database, database.key, audit, TrustedClock(database))
    door_chains = [
        AuditChain(database, "door_audit", "role = ?::name AND epoch = ?", values)
        for values in database.run(
            "SELECT DISTINCT role::text, epoch FROM door_audit ORDER BY 1, 2"
        )
    ]
    migration = PersonIdMigration(database, database.key, people, audit)
    erased_locally = [person for chain in door_chains for person in list_erased_before_join(chain)]
    for person in erased_locally:
        _write_door_attributions(database, person.attributions)
    history = migration.migrate_gallery(door_chains)
    for person in erased_locally:
        migration.insert_local_tombstone(person)
    for chain in door_chains:
        for attributions in iter_attributions(chain, history):
            _write_door_attributions(database, attributions)


def _write_door_attributions(database: PostgresConnection, attributions: Attributions) -> None:
    macs, _, person_ids = map(list, zip(*attributions, strict=True))
    database.run(
        "UPDATE door_audit SET person_id = attributed.person_id"
        " FROM unnest(?::bytea[], ?::text[]) AS attributed (mac, person_id)"
        " WHERE door_audit.mac = attributed.mac",
        macs,
        person_ids,
    )
