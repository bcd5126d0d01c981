-- The server's format 3: what changes after format 2. A door's own store has the comments on the
-- columns that the two share. Doors that have not been upgraded yet can still read it.
ALTER TABLE meta
    ADD COLUMN boot_id          text,
    ADD COLUMN uptime_s         double precision,
    ADD COLUMN rotation_pending boolean NOT NULL DEFAULT false,  -- a stolen door has the site's key
    ADD COLUMN vacuum_pending   boolean NOT NULL DEFAULT false,  -- dead rows hold anonymised names
    ALTER schema_version SET DEFAULT 3;
UPDATE meta SET schema_version = 3;

ALTER TABLE people
    DROP CONSTRAINT people_name_key,
    ADD COLUMN person_id    exact_text,
    ADD COLUMN identity_mac bytea,
    ADD COLUMN history_key  exact_text,
    ADD COLUMN digests      text;
CREATE UNIQUE INDEX ON people (person_id) WHERE name IS NOT NULL;
CREATE INDEX ON people (person_id);
CREATE INDEX ON people (name);
CREATE INDEX ON people (history_key, person_id);

ALTER TABLE groups ADD COLUMN changed exact_text NOT NULL DEFAULT '';
CREATE TABLE removed_groups (name_key exact_text PRIMARY KEY, changed exact_text NOT NULL);

CREATE TABLE settings (
    id             integer PRIMARY KEY CHECK (id = 1),
    time_zone      text,
    audit_days     double precision,
    recording_days double precision,
    mac            bytea NOT NULL
);

-- Every change is audited, so this refuses all changes by a program that knows no person ids.
CREATE FUNCTION check_client_format() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF coalesce(current_setting('rangegate.client_format', true), '') = '' THEN
        RAISE 'the site has been upgraded; upgrade rangegate on this machine too';
    END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER check_client_format BEFORE INSERT ON audit EXECUTE FUNCTION check_client_format();

ALTER TABLE audit
    ADD COLUMN person_id  exact_text,
    ADD COLUMN person_mac bytea;
CREATE INDEX ON audit (person_id, time) WHERE person_id IS NOT NULL;

ALTER TABLE door_audit ADD COLUMN person_id exact_text;
DROP INDEX door_audit_person_result_time_idx;
CREATE INDEX ON door_audit (person_id, result, time) WHERE person_id IS NOT NULL;
CREATE INDEX ON door_audit (person) WHERE person_id IS NULL AND person IS NOT NULL;

ALTER TABLE doors
    ADD COLUMN store_format     integer,  -- NULL until a door of format 4 or later has registered
    ADD COLUMN problem_codes    text[] NOT NULL DEFAULT '{}',  -- of `problem`; none from an older door
    ADD COLUMN is_stolen        boolean NOT NULL DEFAULT false,
    -- Other doors learn it once this one is removed. It then proves that to a restored server.
    ADD COLUMN revocation_token text NOT NULL DEFAULT gen_random_uuid();
-- An older dump must migrate to the same tokens. No door can read another's public key.
UPDATE doors SET revocation_token = encode(sha256(convert_to(role, 'UTF8') || public_key), 'hex')
    WHERE public_key IS NOT NULL;

DO $$
DECLARE door name;
BEGIN
    FOR door IN SELECT role FROM doors JOIN pg_roles ON rolname = role WHERE removed IS NULL LOOP
        EXECUTE format('GRANT INSERT (person_id) ON door_audit TO %I', door);
    END LOOP;
END $$;

CREATE FUNCTION report_format(store_format integer) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = rangegate, pg_temp
    AS 'UPDATE doors SET store_format = $1 WHERE role = session_user';

CREATE FUNCTION report_problem_codes(codes text[]) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = rangegate, pg_temp
    AS 'UPDATE doors SET problem_codes = $1[1:32] WHERE role = session_user';

-- A removed door's role has a comment. Roles belong to the cluster, so the comment outlasts a dump
-- that is restored into it, and shuts the door out although the dump has its grants.
CREATE FUNCTION read_revocation(door_role name) RETURNS text
    LANGUAGE sql STABLE SET search_path = pg_temp
    AS $$SELECT substring(shobj_description(oid, 'pg_authid') FROM '^rangegate: (removed|stolen)$')
         FROM pg_roles WHERE rolname = door_role$$;
CREATE FUNCTION is_revoked() RETURNS boolean
    LANGUAGE sql STABLE SECURITY DEFINER SET search_path = rangegate, pg_temp
    AS 'SELECT EXISTS (SELECT FROM doors WHERE role = session_user
        AND (removed IS NOT NULL OR read_revocation(role) IS NOT NULL))';
CREATE OR REPLACE FUNCTION about_me(OUT removed boolean, OUT envelope bytea)
    LANGUAGE sql SECURITY DEFINER SET search_path = rangegate, pg_temp
    AS 'SELECT is_revoked(), envelope FROM doors WHERE role = session_user';

DO $$
DECLARE protected text;
BEGIN
    FOREACH protected IN ARRAY ARRAY['people', 'person_keys', 'templates', 'signatures'] LOOP
        EXECUTE format('ALTER TABLE %I ENABLE ROW LEVEL SECURITY', protected);
        EXECUTE format('CREATE POLICY not_revoked ON %I USING (NOT (SELECT is_revoked()))', protected);
    END LOOP;
END $$;

CREATE FUNCTION list_revocations(OUT token text, OUT is_stolen boolean) RETURNS SETOF record
    LANGUAGE sql SECURITY DEFINER SET search_path = rangegate, pg_temp
    AS 'SELECT revocation_token, is_stolen FROM doors WHERE removed IS NOT NULL';
CREATE FUNCTION revoke_door(token text, was_stolen boolean, removal_time text) RETURNS void
    LANGUAGE sql SECURITY DEFINER SET search_path = rangegate, pg_temp
    AS 'UPDATE meta SET rotation_pending = true
            WHERE $2 AND EXISTS (SELECT FROM doors WHERE revocation_token = $1 AND NOT is_stolen);
        UPDATE doors SET removed = coalesce(removed, $3), is_stolen = is_stolen OR $2, envelope = NULL
            WHERE revocation_token = $1';

-- A door that has not been upgraded sends names without ids. Names are unique while there is one.
CREATE FUNCTION admit_record() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = rangegate, pg_temp AS $$
BEGIN
    IF is_revoked() THEN
        RAISE insufficient_privilege USING MESSAGE = 'this door has been removed from the site';
    END IF;
    IF NEW.person IS NOT NULL AND NEW.person_id IS NULL THEN
        NEW.person_id := coalesce(
            (SELECT person_id FROM audit WHERE person = NEW.person AND time <= NEW.time
                ORDER BY time DESC LIMIT 1),
            (SELECT min(person_id) FROM people WHERE name = NEW.person),
            (SELECT person_id FROM audit WHERE person = NEW.person ORDER BY time LIMIT 1));
    END IF;
    RETURN NEW;
END $$;
CREATE TRIGGER admit_record BEFORE INSERT ON door_audit
    FOR EACH ROW EXECUTE FUNCTION admit_record();
