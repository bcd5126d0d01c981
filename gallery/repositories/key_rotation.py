"""Master key rotation for the tables that SQLite and PostgreSQL share."""

from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.repositories.audit import AuditLog
from rangegate.gallery.repositories.database import SqlDatabase
from rangegate.gallery.repositories.row_authentication import (
    GROUPS_TABLE,
    IDENTITIES_TABLE,
    OPERATORS_TABLE,
    PEOPLE_TABLE,
    SETTINGS_TABLE,
)
from rangegate.gallery.repositories.templates import TemplateRepository


def reencrypt_tables(
    database: SqlDatabase,
    old_key: MasterKey,
    new_key: MasterKey,
    operator: str,
    *,
    is_replica: bool,
) -> MasterKey:
    """Re-encrypt the tables under `new_key`, and return it with its key history.

    Call it inside a transaction. Each person's data key is replaced too, unless `is_replica`: a
    replica's data keys are the server's.
    """
    [(last_record_id,)] = database.run("SELECT coalesce(max(id), 0) FROM audit")
    key_history = old_key.export_key_history(new_key, last_record_id)
    new_key = new_key.with_key_history(key_history)
    database.run(
        "UPDATE meta SET key_fingerprint = ?, inheritance = ?", new_key.fingerprint, key_history
    )
    old_templates, new_templates = (
        TemplateRepository(database, old_key),
        TemplateRepository(database, new_key),
    )
    for (row_id,) in database.run("SELECT id FROM people WHERE name IS NOT NULL ORDER BY id"):
        old_templates.reencrypt_template(row_id, new_templates, keep_person_key=is_replica)
        if not is_replica:  # so that doors fetch it
            revision = database.allocate_revision()
            database.run("UPDATE people SET revision = ? WHERE id = ?", revision, row_id)
    for table in PEOPLE_TABLE, IDENTITIES_TABLE, GROUPS_TABLE, OPERATORS_TABLE, SETTINGS_TABLE:
        table.rotate_macs(database, old_key, new_key)
    AuditLog(database, new_key).record_key_rotation(AuditLog(database, old_key), operator)
    return new_key
