-- Format 4: what changes after format 3. What needs the key follows this script, in
-- gallery/migration/person_ids.py, and clears `needs_person_ids`.
PRAGMA user_version = 4;
ALTER TABLE meta ADD COLUMN needs_person_ids INTEGER NOT NULL DEFAULT 0;
UPDATE meta SET needs_person_ids = 1;

-- `believed_time` is now a lower bound on the true time. It was stored at this uptime of this boot.
ALTER TABLE meta ADD COLUMN boot_id TEXT;
ALTER TABLE meta ADD COLUMN uptime_s REAL;

-- A name is no longer unique, and SQLite can drop a constraint only by copying the table.
CREATE TABLE new_people (
    id                INTEGER PRIMARY KEY AUTOINCREMENT,  -- the row id
    revision          INTEGER NOT NULL UNIQUE,
    removed           TEXT,
    name              TEXT,
    enrolled          TEXT,
    views             INTEGER,
    enabled           INTEGER NOT NULL DEFAULT 1,
    card              INTEGER UNIQUE,
    valid_from        TEXT,
    valid_until       TEXT,
    schedule          TEXT,
    checkpoints       TEXT,
    retain_until      TEXT,
    consent           TEXT,
    changed           TEXT,
    name_digest       BLOB,
    template_revision INTEGER NOT NULL DEFAULT 0,
    retention_ended   TEXT,
    staff_number      TEXT,
    "group"           TEXT,
    former_names      TEXT,
    search_key        TEXT,
    ending            TEXT,  -- on a tombstone: removed or anonymised
    mac               BLOB,
    person_id         TEXT,  -- NULL only on the tombstone that format 3 left for a former name
    identity_mac      BLOB,  -- of id, person_id and ending
    history_key       TEXT,  -- the search keys of all their names, while the audit log has them
    digests           TEXT,  -- on a tombstone, JSON: keyed digests of names and the staff number
    CHECK ((removed IS NULL) = (name IS NOT NULL))
) STRICT;
INSERT INTO new_people SELECT
    id, revision, removed, name, enrolled, views, enabled, card, valid_from, valid_until, schedule,
    checkpoints, retain_until, consent, changed, name_digest, template_revision, retention_ended,
    staff_number, "group", former_names, search_key, ending, mac, NULL, NULL, NULL, NULL
    FROM people;
DROP TABLE people;
ALTER TABLE new_people RENAME TO people;
CREATE UNIQUE INDEX enrolled_people_by_id ON people (person_id) WHERE name IS NOT NULL;
CREATE INDEX people_by_id ON people (person_id);
CREATE INDEX people_by_name ON people (name);
CREATE INDEX people_by_name_digest ON people (name_digest) WHERE name_digest IS NOT NULL;
CREATE INDEX people_by_retention ON people (retain_until) WHERE retain_until IS NOT NULL;
CREATE INDEX people_by_start ON people (valid_from) WHERE valid_from IS NOT NULL;
CREATE INDEX people_by_retention_ended ON people (retention_ended)
    WHERE retention_ended IS NOT NULL;
CREATE INDEX people_by_staff_number ON people (staff_number) WHERE staff_number IS NOT NULL;
CREATE INDEX people_by_group ON people ("group", checkpoints, schedule) WHERE "group" IS NOT NULL;
CREATE INDEX people_by_search_key ON people (search_key, name);
CREATE INDEX people_by_history_key ON people (history_key, person_id);
CREATE INDEX searchable_tombstones ON people (removed)
    WHERE name IS NULL AND history_key IS NOT NULL;

-- person_mac = HMAC(mac + JSON of ["person", person_id]), on every record that has a person.
ALTER TABLE audit ADD COLUMN person_id TEXT;
ALTER TABLE audit ADD COLUMN person_mac BLOB;
DROP INDEX audit_by_result;
DROP INDEX audit_by_person;
CREATE INDEX audit_by_result ON audit (result, time, person_id);
CREATE INDEX audit_by_person ON audit (person_id, result, time) WHERE person_id IS NOT NULL;

-- `person` stays the row id that the recorded frames hold. A resync may give out other row ids.
ALTER TABLE recorded_people ADD COLUMN person_id TEXT;
DROP INDEX recorded_people_by_person;
CREATE INDEX recorded_people_by_person ON recorded_people (person_id);

ALTER TABLE groups ADD COLUMN changed TEXT NOT NULL DEFAULT '';
CREATE TABLE removed_groups (
    name_key TEXT PRIMARY KEY,  -- the name in lower case
    changed  TEXT NOT NULL
) STRICT;

-- A NULL period is unknown, and nothing of that kind expires. A migrated store has no row.
CREATE TABLE settings (
    id             INTEGER PRIMARY KEY CHECK (id = 1),
    time_zone      TEXT,
    audit_days     REAL,
    recording_days REAL,
    mac            BLOB NOT NULL
) STRICT;

-- At a site's door. It takes every row from the server again, to learn the tombstones' ids.
ALTER TABLE replica DROP COLUMN signed;
ALTER TABLE replica ADD COLUMN envelope BLOB;      -- the site's latest key, encrypted for this door
ALTER TABLE replica ADD COLUMN revoked_role TEXT;  -- with which it was removed from the site
ALTER TABLE replica ADD COLUMN needs_attribution INTEGER NOT NULL DEFAULT 0;
UPDATE replica SET revision = 0, needs_attribution = 1;

-- Proofs that doors were removed from the site, for a server that is restored from an older dump.
CREATE TABLE revocations (
    token     TEXT PRIMARY KEY,
    is_stolen INTEGER NOT NULL
) STRICT;

-- A template with the views that this door has added. After a reset, only `person` is set.
CREATE TABLE template_updates (
    seq             INTEGER PRIMARY KEY AUTOINCREMENT,
    person          INTEGER NOT NULL UNIQUE,
    time            TEXT,
    version         TEXT,  -- of the index features
    sealed_features BLOB,
    sealed          BLOB
) STRICT;
CREATE TRIGGER erase_update_with_template AFTER DELETE ON templates
BEGIN DELETE FROM template_updates WHERE person = OLD.person; END;
CREATE TRIGGER erase_update_with_new_template AFTER UPDATE ON templates
BEGIN DELETE FROM template_updates WHERE person = OLD.person; END;

-- Replaces `frames`. The id is the time, a space and the first digest, so rows are only appended.
CREATE TABLE frame_batches (
    id      TEXT PRIMARY KEY,
    digests BLOB NOT NULL  -- concatenated, 16 bytes each
) STRICT, WITHOUT ROWID;
INSERT INTO frame_batches SELECT time || ' ' || lower(hex(digest)), digest FROM frames ORDER BY time;
DROP TABLE frames;
