-- The server's format 2: what changes after format 1. It only adds, so `format`, which a door
-- checks, stays 1, and doors that have not been upgraded yet go on syncing.
ALTER TABLE meta
    ADD COLUMN schema_version integer NOT NULL DEFAULT 2,
    ADD COLUMN inheritance    bytea,
    ADD COLUMN believed_time  exact_text,
    ADD COLUMN audit_expired  exact_text NOT NULL DEFAULT '';
UPDATE meta SET believed_time =
    (SELECT time FROM audit WHERE time BETWEEN '2020' AND '2060' ORDER BY id DESC LIMIT 1);

-- A door's own store has the comments on these.
ALTER TABLE people
    ADD COLUMN template_revision bigint NOT NULL DEFAULT 0,
    ADD COLUMN retention_ended   exact_text,
    ADD COLUMN staff_number      exact_text,
    ADD COLUMN "group"           exact_text,
    ADD COLUMN former_names      text,
    ADD COLUMN search_key        exact_text,
    ADD COLUMN mac               bytea,
    ADD COLUMN ending            text;
CREATE INDEX ON people (staff_number) WHERE staff_number IS NOT NULL;
CREATE INDEX ON people ("group") WHERE "group" IS NOT NULL;
CREATE INDEX ON people (search_key, name);
UPDATE people SET retention_ended = detail::json ->> 'retain_until'
    FROM (SELECT detail FROM audit WHERE kind = 'remove' OFFSET 0) AS removals
    WHERE removed IS NOT NULL AND revision = (detail::json ->> 'revision')::bigint;

CREATE TABLE groups (
    name        exact_text PRIMARY KEY,
    checkpoints text,
    schedule    text,
    mac         bytea
);

CREATE TABLE operators (
    name          exact_text PRIMARY KEY,
    role          text NOT NULL,
    door          text,
    password_hash text,
    token_digest  bytea UNIQUE,
    mac           bytea NOT NULL
);

ALTER TABLE audit
    ADD COLUMN salt    bytea,
    ADD COLUMN erasure bytea,
    ADD COLUMN result  text NOT NULL DEFAULT 'change';
CREATE INDEX ON audit (time);
CREATE INDEX ON audit (person, time) WHERE person IS NOT NULL;

ALTER TABLE door_audit ADD COLUMN result text GENERATED ALWAYS AS (CASE
    WHEN kind != 'decision' THEN 'change'
    WHEN strpos(detail, '"reason":"match"') > 0 THEN 'accepted'
    WHEN detail ~ '"reason":"(not_authorized|out_of_sync)"' THEN 'denied'
    ELSE 'rejected' END) STORED;
CREATE INDEX ON door_audit (result, time);
CREATE INDEX ON door_audit (role, result, time);
CREATE INDEX ON door_audit (person, result, time) WHERE person IS NOT NULL;

-- A record that a door's wrong clock dated expires by when it arrived.
ALTER TABLE door_audit ADD COLUMN received timestamptz NOT NULL DEFAULT now();

-- What each door last reported. A door has `diverged` if it holds changes that the server lost.
ALTER TABLE doors
    ADD COLUMN audit_expired exact_text NOT NULL DEFAULT '',
    ADD COLUMN revision      bigint,
    ADD COLUMN diverged      boolean NOT NULL DEFAULT false,
    ADD COLUMN problem       text,
    ADD COLUMN public_key    bytea,  -- X25519, signed by `key_mac`
    ADD COLUMN key_mac       bytea,
    ADD COLUMN envelope      bytea,  -- the site's latest key, for this door alone
    ADD COLUMN erased        boolean NOT NULL DEFAULT false,  -- its copy, after it was removed
    ADD COLUMN heard         timestamptz;

-- So that a door can report on itself alone, with no right to the table.
CREATE FUNCTION report(revision bigint, diverged boolean, problem text) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = rangegate, pg_temp
    AS 'UPDATE doors SET revision = $1, diverged = $2, problem = left($3, 2000), heard = now()
        WHERE role = session_user';
CREATE FUNCTION register(public_key bytea, mac bytea) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = rangegate, pg_temp
    AS 'UPDATE doors SET public_key = $1, key_mac = $2 WHERE role = session_user AND removed IS NULL';
CREATE FUNCTION about_me(OUT removed boolean, OUT envelope bytea)
    LANGUAGE sql SECURITY DEFINER SET search_path = rangegate, pg_temp
    AS 'SELECT removed IS NOT NULL, envelope FROM doors WHERE role = session_user';
CREATE FUNCTION confirm_erased() RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = rangegate, pg_temp
    AS 'UPDATE doors SET erased = true WHERE role = session_user AND removed IS NOT NULL';
