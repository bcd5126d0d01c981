-- Format 2: what changes after format 1.
PRAGMA user_version = 2;

-- Who may use the sockets: the holder of a CURVE key, or a local user.
CREATE TABLE clients (
    name       TEXT PRIMARY KEY,
    public_key TEXT UNIQUE,     -- Z85
    uid        INTEGER UNIQUE,
    rights     TEXT NOT NULL,   -- JSON
    CHECK ((public_key IS NULL) != (uid IS NULL))
) STRICT;

-- One scan, or the frames that were weighed in one approach.
CREATE TABLE recordings (
    id    INTEGER PRIMARY KEY AUTOINCREMENT,
    time  TEXT NOT NULL,
    bytes INTEGER NOT NULL DEFAULT 0,
    slot  INTEGER NOT NULL UNIQUE
) STRICT;

-- Each recording's own key, under the master key. Like person_keys below, the rows never move: a
-- slot is zeroed, and then used again.
CREATE TABLE recording_keys (
    slot       INTEGER PRIMARY KEY,
    sealed_key BLOB NOT NULL
) STRICT;
CREATE TRIGGER erase_recording_key AFTER DELETE ON recordings BEGIN
    UPDATE recording_keys SET sealed_key = zeroblob(length(sealed_key)) WHERE slot = old.slot;
END;

CREATE TABLE recorded_frames (
    id        INTEGER PRIMARY KEY,
    recording INTEGER NOT NULL REFERENCES recordings ON DELETE CASCADE,
    sealed    BLOB NOT NULL
) STRICT;
CREATE INDEX recorded_frames_by_recording ON recorded_frames (recording);

-- Everyone who was claimed, or was the best candidate, in any frame of a recording.
CREATE TABLE recorded_people (
    recording INTEGER NOT NULL REFERENCES recordings ON DELETE CASCADE,
    person    INTEGER NOT NULL,
    PRIMARY KEY (recording, person)
) STRICT, WITHOUT ROWID;
CREATE INDEX recorded_people_by_person ON recorded_people (person);

-- Of two copies of a gallery, `restore` takes each name from the one that changed it last. So a
-- name's `changed` never goes back, even if the clock does, and a tombstone keeps a keyed digest.
ALTER TABLE people ADD COLUMN changed TEXT;
ALTER TABLE people ADD COLUMN name_digest BLOB;
UPDATE people SET changed = coalesce(removed, enrolled);
CREATE INDEX people_by_name_digest ON people (name_digest) WHERE name_digest IS NOT NULL;
CREATE INDEX people_by_retention ON people (retain_until) WHERE retain_until IS NOT NULL;

-- When rows grow or shrink, SQLite moves them between pages and can leave copies that
-- secure_delete misses. These rows never move: they are appended in order, have one size, and
-- are erased by writing zeros over them. Without its key, a stray copy of other data is noise.
CREATE TABLE person_keys (
    person     INTEGER PRIMARY KEY,
    sealed_key BLOB NOT NULL  -- the person's own key, under the master key
) STRICT;
INSERT INTO person_keys SELECT id, sealed_key FROM people WHERE sealed_key IS NOT NULL ORDER BY id;
ALTER TABLE people DROP COLUMN sealed_key;

-- The mac of the last record to expire, and a signature that only the key's holder can put on it.
ALTER TABLE meta ADD COLUMN audit_tail BLOB NOT NULL DEFAULT x'';
ALTER TABLE meta ADD COLUMN audit_tail_mac BLOB NOT NULL DEFAULT x'';

CREATE INDEX frames_by_time ON frames (time);

-- Has a row at one of a site's doors, whose people are a copy of the server's.
CREATE TABLE replica (
    id       INTEGER PRIMARY KEY CHECK (id = 1),
    url      TEXT    NOT NULL,
    site     TEXT    NOT NULL DEFAULT '',
    revision INTEGER NOT NULL DEFAULT 0,    -- the server's, as far as it has been copied
    head     BLOB    NOT NULL DEFAULT x'',  -- of the server's audit chain at that time
    synced   TEXT    NOT NULL DEFAULT '',   -- the start of the last sync that finished
    shipped  INTEGER NOT NULL DEFAULT 0     -- the last audit record that the server has
) STRICT;
