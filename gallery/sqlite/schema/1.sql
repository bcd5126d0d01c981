-- Format 1. A released file never changes: each later format is the next file in this folder.
-- Times are UTC text, as in 2027-01-02T10:15:00.120Z.
PRAGMA application_id = 1380401492;  -- "RGAT"
PRAGMA user_version = 1;

CREATE TABLE meta (
    id              INTEGER PRIMARY KEY CHECK (id = 1),
    key_fingerprint TEXT    NOT NULL,
    epoch           TEXT    NOT NULL,            -- seq never repeats within one
    seq             INTEGER NOT NULL DEFAULT 0,  -- of the latest decision
    revision        INTEGER NOT NULL DEFAULT 0,  -- of the latest change to people
    audit_head      BLOB    NOT NULL DEFAULT x'' -- shows records cut from the end of the chain
) STRICT;

-- A removed person stays as a tombstone (id, revision, removed), so that every reader of the
-- revisions learns of the removal and the id is never used again.
CREATE TABLE people (
    id           INTEGER PRIMARY KEY AUTOINCREMENT,
    revision     INTEGER NOT NULL UNIQUE,
    removed      TEXT,
    name         TEXT UNIQUE,
    enrolled     TEXT,
    views        INTEGER,
    sealed_key   BLOB,     -- the person's own key, under the master key
    enabled      INTEGER NOT NULL DEFAULT 1,
    card         INTEGER UNIQUE,
    valid_from   TEXT,     -- from here to retain_until, NULL is no restriction
    valid_until  TEXT,
    schedule     TEXT,     -- JSON: weekly hours and their time zone
    checkpoints  TEXT,     -- JSON: the names of those the person may pass
    retain_until TEXT,
    consent      TEXT,
    CHECK ((removed IS NULL) = (name IS NOT NULL))
) STRICT;

-- What was measured.
CREATE TABLE templates (
    person INTEGER PRIMARY KEY REFERENCES people,
    sealed BLOB NOT NULL
) STRICT;

-- What was learned: a cache, rebuilt from the template when the matcher's version differs.
CREATE TABLE signatures (
    person  INTEGER PRIMARY KEY REFERENCES people,
    version TEXT NOT NULL,
    sealed  BLOB NOT NULL
) STRICT;

-- What `calibrate` last found, with the version of the model that it measured.
CREATE TABLE adjustment (
    id      INTEGER PRIMARY KEY CHECK (id = 1),
    version TEXT NOT NULL,
    value   TEXT NOT NULL  -- JSON
) STRICT;

-- mac = HMAC(previous + JSON of [time, kind, epoch, seq, person, detail]). Each record keeps
-- its predecessor's mac, so the chain still verifies once the oldest records have expired.
CREATE TABLE audit (
    id       INTEGER PRIMARY KEY AUTOINCREMENT,
    time     TEXT NOT NULL,
    kind     TEXT NOT NULL,
    epoch    TEXT NOT NULL,
    seq      INTEGER,        -- decisions only
    person   TEXT,
    detail   TEXT NOT NULL,  -- JSON; for a decision, the event as published
    previous BLOB NOT NULL,
    mac      BLOB NOT NULL,
    UNIQUE (epoch, seq)
) STRICT;

-- Keyed digests of live frames, so that none is accepted twice, even across a restart.
CREATE TABLE frames (
    digest BLOB PRIMARY KEY,
    time   TEXT NOT NULL
) STRICT, WITHOUT ROWID;
