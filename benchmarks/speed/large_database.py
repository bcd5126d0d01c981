"""Builds a database of 100,000 people and a million audit records, in SQLite and PostgreSQL.

Only 1,000 of the people have a template, since the console's pages read none.
"""

import random
import re
import shutil
import uuid

from benchmarks.galleries import CACHE_DIRECTORY, get_or_build_gallery
from rangegate.common.timestamps import SECONDS_PER_DAY, get_current_timestamp
from rangegate.daemon.events.messages import Decision
from rangegate.gallery.administration import Administration
from rangegate.gallery.repositories.audit import REPLICATED_COLUMNS
from rangegate.gallery.repositories.database import quote_columns
from rangegate.gallery.repositories.row_authentication import (
    GROUPS_TABLE,
    IDENTITIES_TABLE,
    PEOPLE_TABLE,
)
from rangegate.gallery.sqlite.replica import REPLICATED_PERSON_COLUMNS
from rangegate.gallery.sqlite.store import Store

PERSON_COUNT = 100_000
RECORD_COUNT = 1_000_000
HISTORY_DAYS = 100
DOOR_COUNT = 10
SYLLABLES = re.findall("..", "anbecadøelfigohaisjakołumaniolperasitaurvewiyozé")
REASON_WEIGHTS = {"match": 90, "unknown": 8, "no_face": 1.9, "not_authorized": 0.1}


def get_or_build_state_directory():
    """Return the cached state directory, building it on first use."""
    if not (directory := CACHE_DIRECTORY / "office").exists():
        shutil.rmtree(temporary_directory := CACHE_DIRECTORY / "office-draft", ignore_errors=True)
        shutil.copytree(
            get_or_build_gallery(1000), temporary_directory, ignore=shutil.ignore_patterns("*.sock")
        )
        with Store(temporary_directory) as store, store.database.transaction():
            _populate_store(store, random.Random(1))
        temporary_directory.rename(directory)
    return directory


def copy_to_server(server):
    """Copy the cached store's rows to `server`, distributing the audit records among its doors."""
    for index in range(DOOR_COUNT):
        server.doors.add_door(f"door {index}", lambda _: None)
    roles = [role for (role,) in server.database.run("SELECT role FROM doors")]
    person_columns = ("revision", *REPLICATED_PERSON_COLUMNS)
    group_columns = ("name", "checkpoints", "schedule", "changed")
    with Store(get_or_build_state_directory()) as store, server.database.ensure_transaction():
        for name, columns in ("people", person_columns), ("groups", group_columns):
            _copy_rows(server, name, columns, _select_rows(store, name, columns))
        records = _select_rows(store, "audit", REPLICATED_COLUMNS)
        door_records = ((*record, roles[record[0] % DOOR_COUNT]) for record in records)
        _copy_rows(server, "door_audit", (*REPLICATED_COLUMNS, "role"), door_records)
        for table in PEOPLE_TABLE, IDENTITIES_TABLE, GROUPS_TABLE:
            table.write_macs(server.database, server.key)
        server.database.run("UPDATE meta SET revision = (SELECT max(revision) FROM people)")
    server.database.raw_connection.execute("VACUUM ANALYZE")


def _select_rows(store, table, columns):
    return store.database.run(f"SELECT {quote_columns(columns)} FROM {table}")


def _copy_rows(server, table, columns, rows):
    statement = f"COPY {table} ({quote_columns(columns)}) FROM STDIN"
    with server.database.raw_connection.cursor().copy(statement) as copy:
        for row in rows:
            copy.write_row(row)


def _populate_store(store, rng):
    def generate_word():
        return "".join(rng.choices(SYLLABLES, k=rng.randint(2, 4))).title()

    admin = Administration(store, "bench")
    groups = [admin.groups.set(f"Team {index}", "all").name for index in range(50)]
    names = {person.name for person in admin.people()}
    while len(names) < PERSON_COUNT:
        if (name := f"{generate_word()} {generate_word()}") not in names:
            names.add(name)
            admin.add(
                name, staff_number=f"E{len(names)}", card=len(names), group=rng.choice(groups)
            )
    people, counters = admin.people(), store.database.read_counters()
    for index, reason in enumerate(
        rng.choices(list(REASON_WEIGHTS), REASON_WEIGHTS.values(), k=RECORD_COUNT)
    ):
        timestamp = get_current_timestamp(
            HISTORY_DAYS * SECONDS_PER_DAY * (index / RECORD_COUNT - 1)
        )
        is_accepted = reason == "match"
        # The distribution is skewed, so that a few people have most of the records.
        person = None if reason == "no_face" else people[int(len(people) * rng.random() ** 3)]
        event_id = uuid.uuid4().hex
        event = Decision(
            id=event_id,
            scan=event_id,
            time=timestamp,
            expires=timestamp,
            card=None,
            stage=None,
            hint=None,
            epoch=counters.epoch,
            seq=counters.seq + index + 1,
            checkpoint="default",
            source="live",
            decision="accept" if is_accepted else "reject",
            person=person.name if is_accepted else None,
            person_id=person.id if is_accepted else None,
            reason=reason,
            elapsed_ms=10.0,
        )
        store.audit.record_decision(timestamp, event.seq, person, event)
