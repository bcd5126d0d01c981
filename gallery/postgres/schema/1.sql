-- The server's format 1. The first six tables are those of a door's own store, which has the
-- comments. Times are text, so they must sort by their bytes.
CREATE SCHEMA rangegate;
CREATE DOMAIN exact_text AS text COLLATE "C";

CREATE TABLE meta (
    id              integer PRIMARY KEY DEFAULT 1 CHECK (id = 1),
    format          integer NOT NULL DEFAULT 1,
    key_fingerprint text    NOT NULL,
    epoch           text    NOT NULL,  -- names the site
    seq             bigint  NOT NULL DEFAULT 0,
    revision        bigint  NOT NULL DEFAULT 0,
    audit_head      bytea   NOT NULL DEFAULT '',
    audit_tail      bytea   NOT NULL DEFAULT '',
    audit_tail_mac  bytea   NOT NULL DEFAULT ''
);

CREATE TABLE people (
    id           bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    revision     bigint NOT NULL UNIQUE,
    removed      exact_text,
    name         exact_text UNIQUE,
    enrolled     exact_text,
    views        integer,
    enabled      integer NOT NULL DEFAULT 1,
    card         bigint UNIQUE,
    valid_from   exact_text,
    valid_until  exact_text,
    schedule     text,
    checkpoints  text,
    retain_until exact_text,
    consent      text,
    changed      exact_text,
    name_digest  bytea,
    CHECK ((removed IS NULL) = (name IS NOT NULL))
);
CREATE INDEX ON people (name_digest) WHERE name_digest IS NOT NULL;
CREATE INDEX ON people (retain_until) WHERE retain_until IS NOT NULL;

CREATE TABLE person_keys (
    person     bigint PRIMARY KEY REFERENCES people,
    sealed_key bytea NOT NULL  -- under the site's key, which the server never has
);

CREATE TABLE templates (
    person bigint PRIMARY KEY REFERENCES people,
    sealed bytea NOT NULL
);
ALTER TABLE templates ALTER sealed SET STORAGE EXTERNAL;  -- ciphertext does not compress

CREATE TABLE signatures (
    person  bigint PRIMARY KEY REFERENCES people,
    version text  NOT NULL,
    sealed  bytea NOT NULL
);

-- The administrators' chain.
CREATE TABLE audit (
    id       bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    time     exact_text NOT NULL,
    kind     text  NOT NULL,
    epoch    text  NOT NULL,
    seq      bigint,
    person   text,
    detail   text  NOT NULL,
    previous bytea NOT NULL,
    mac      bytea NOT NULL UNIQUE
);

-- A removed door's row stays, to name its records.
CREATE TABLE doors (
    role    name PRIMARY KEY,
    name    exact_text NOT NULL,
    removed exact_text
);
CREATE UNIQUE INDEX ON doors (name) WHERE removed IS NULL;

-- Every door's chain. A door may only add rows, and cannot say whose they are. A record that is
-- sent twice has the same mac.
CREATE TABLE door_audit (
    LIKE audit,
    role name NOT NULL DEFAULT session_user REFERENCES doors,
    PRIMARY KEY (mac)
);
CREATE INDEX ON door_audit (role, id);
CREATE INDEX ON door_audit (time);

-- One door's chain, in the shape of `audit`.
CREATE VIEW door_trail AS
    SELECT * FROM door_audit
    WHERE role = ANY (ARRAY(SELECT role FROM doors WHERE name = current_setting('rangegate.door')));

-- Every writer holds the lock on `meta`, so revisions commit in order, and each wakes the doors.
CREATE FUNCTION wake_doors() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NOTIFY rangegate;
    RETURN NULL;
END $$;
CREATE TRIGGER wake_doors AFTER UPDATE OF revision ON meta EXECUTE FUNCTION wake_doors();
