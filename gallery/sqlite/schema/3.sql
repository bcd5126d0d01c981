-- Format 3: what changes after format 2.
PRAGMA user_version = 3;

-- The last time that the system clock was believed, and the time of the newest audit record that
-- has expired.
ALTER TABLE meta ADD COLUMN believed_time TEXT;
ALTER TABLE meta ADD COLUMN audit_expired TEXT NOT NULL DEFAULT '';
UPDATE meta SET believed_time =
    (SELECT time FROM audit WHERE time BETWEEN '2020' AND '2060' ORDER BY id DESC LIMIT 1);

-- The revision at which the template was written. A change of rules leaves it as it is.
ALTER TABLE people ADD COLUMN template_revision INTEGER NOT NULL DEFAULT 0;

-- On a tombstone: the retention date for which the person was erased. If that date is still to
-- come, the clock was wrong, and a backup or the server may bring the person back.
ALTER TABLE people ADD COLUMN retention_ended TEXT;
CREATE INDEX people_by_retention_ended ON people (retention_ended)
    WHERE retention_ended IS NOT NULL;
UPDATE people SET retention_ended = json_extract(detail, '$.retain_until')
    FROM (SELECT detail FROM audit WHERE kind = 'remove' AND json_valid(detail))
    WHERE removed IS NOT NULL AND revision = json_extract(detail, '$.revision');

-- Somebody who has not been scanned has 0 views, and an empty template.
ALTER TABLE people ADD COLUMN staff_number TEXT;
ALTER TABLE people ADD COLUMN "group" TEXT;
ALTER TABLE people ADD COLUMN former_names TEXT;  -- JSON: each name, and until when
ALTER TABLE people ADD COLUMN search_key TEXT;    -- the name's words, as they are searched for
ALTER TABLE people ADD COLUMN ending TEXT;        -- on a tombstone: removed, renamed or anonymised
CREATE INDEX people_by_staff_number ON people (staff_number) WHERE staff_number IS NOT NULL;
CREATE INDEX people_by_group ON people ("group", checkpoints, schedule) WHERE "group" IS NOT NULL;
CREATE INDEX people_by_search_key ON people (search_key, name);

CREATE TABLE groups (
    name        TEXT PRIMARY KEY,
    checkpoints TEXT,
    schedule    TEXT,
    mac         BLOB
) STRICT;

-- Who may sign in to the console. Each has either a password or a token.
CREATE TABLE operators (
    name          TEXT PRIMARY KEY,
    role          TEXT NOT NULL,
    door          TEXT,
    password_hash TEXT,           -- Argon2id, as a PHC string
    token_digest  BLOB UNIQUE,    -- SHA-256
    mac           BLOB NOT NULL   -- of the other columns
) STRICT;

-- With a salt, mac = HMAC(previous + JSON of [time, kind, epoch, seq, null, anonymous detail,
-- digest]), where digest = SHA-256(JSON of [salt, person, detail]). In JSON, bytes are base64.
-- Anonymising a record puts that digest in `erasure`, followed by a signature.
ALTER TABLE audit ADD COLUMN salt BLOB;
ALTER TABLE audit ADD COLUMN erasure BLOB;
ALTER TABLE audit ADD COLUMN result TEXT GENERATED ALWAYS AS (CASE
    WHEN kind != 'decision' THEN 'change'
    WHEN instr(detail, '"reason":"match"') THEN 'accepted'
    WHEN instr(detail, '"reason":"not_authorized"') OR instr(detail, '"reason":"out_of_sync"')
        THEN 'denied'
    ELSE 'rejected' END);
CREATE INDEX audit_by_result ON audit (result, time, person);
CREATE INDEX audit_by_person ON audit (person, result, time) WHERE person IS NOT NULL;

-- Each mac is of the columns that gallery/tables/signed.py lists. Signing the older rows takes the
-- key, so it follows this script, and clears `unsigned`.
ALTER TABLE people ADD COLUMN mac BLOB;
ALTER TABLE clients ADD COLUMN mac BLOB;
ALTER TABLE adjustment ADD COLUMN mac BLOB;
ALTER TABLE meta ADD COLUMN unsigned INTEGER NOT NULL DEFAULT 0;
UPDATE meta SET unsigned = 1;
ALTER TABLE replica ADD COLUMN signed INTEGER NOT NULL DEFAULT 0;  -- the server's rows have been

-- After a rotation: the parts of the earlier keys that are still needed, under the present one.
ALTER TABLE meta ADD COLUMN inheritance BLOB;

ALTER TABLE recordings ADD COLUMN reason TEXT;  -- what came of its last frame

-- A recording that a wrong clock dated in the far future would never expire.
UPDATE recordings SET time = coalesce((SELECT believed_time FROM meta), '') WHERE time >= '2060';

-- At a door that has stopped following a restored server: those who have since been changed there.
CREATE TABLE withheld (person INTEGER PRIMARY KEY) STRICT;

-- A door needs a row of person_keys for every number up to the highest, and format 2 could leave
-- gaps that lost people's keys. Rows must not be inserted between others, so all are copied anew.
-- The door then takes everybody from the server again.
CREATE TABLE new_keys (person INTEGER PRIMARY KEY, sealed_key BLOB NOT NULL) STRICT;
WITH RECURSIVE numbers (person) AS (
    SELECT 1 WHERE EXISTS (SELECT 1 FROM person_keys)
    UNION ALL SELECT person + 1 FROM numbers WHERE person < (SELECT max(person) FROM person_keys)
)
INSERT INTO new_keys
    SELECT person, coalesce(sealed_key, zeroblob(60)) FROM numbers LEFT JOIN person_keys USING (person);
DROP TABLE person_keys;
ALTER TABLE new_keys RENAME TO person_keys;
UPDATE replica SET revision = 0;
