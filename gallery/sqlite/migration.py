"""Migration steps of a store that need its master key."""

from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.errors import DataCorruptionError
from rangegate.gallery.migration.person_ids import PersonIdMigration
from rangegate.gallery.names import build_search_key
from rangegate.gallery.repositories.row_authentication import (
    CLIENTS_TABLE,
    PEOPLE_TABLE,
    SITE_CALIBRATION_TABLE,
)
from rangegate.gallery.repositories.templates import TemplateRepository
from rangegate.gallery.sqlite.database import SqliteDatabase

_NEEDS_ROW_MACS = "SELECT 1 FROM meta WHERE unsigned"
_NEEDS_PERSON_IDS = "SELECT 1 FROM meta WHERE needs_person_ids"


def add_row_macs(database: SqliteDatabase, key: MasterKey) -> None:
    """Complete the migration to format 3 by authenticating the existing rows with `key`.

    Person keys are rewrapped too, so an attacker cannot trigger this step again for altered rows.
    """
    if database.format_version < 3 or not database.run(_NEEDS_ROW_MACS):
        return
    old_templates = TemplateRepository(database, MasterKey(key.secret))
    new_templates = TemplateRepository(database, key)
    with database.transaction():
        if not database.run(_NEEDS_ROW_MACS):  # another process has migrated it
            return
        for row_id, name in database.run("SELECT id, name FROM people WHERE name IS NOT NULL"):
            if new_templates.read_person_key(row_id):
                raise DataCorruptionError(
                    "it was altered to look like an older format; restore a backup"
                )
            old_templates.reencrypt_template(row_id, new_templates, keep_person_key=True)
            database.run(
                "UPDATE people SET search_key = ? WHERE id = ?", build_search_key(name), row_id
            )
        for table in PEOPLE_TABLE, CLIENTS_TABLE, SITE_CALIBRATION_TABLE:
            table.write_macs(database, key)
        database.run("UPDATE meta SET unsigned = 0")


def add_person_ids(database: SqliteDatabase, migration: PersonIdMigration) -> None:
    """Complete the migration to format 4, unless another process already has."""
    if database.format_version < 4 or not database.run(_NEEDS_PERSON_IDS):
        return
    with database.transaction():
        if not database.run(_NEEDS_PERSON_IDS):
            return
        if database.run("SELECT 1 FROM replica"):
            migration.migrate_door()
        else:
            migration.migrate_gallery()
        database.run(
            "UPDATE recorded_people"
            " SET person_id = (SELECT person_id FROM people WHERE id = person)"
        )
        database.run("UPDATE meta SET needs_person_ids = 0")
