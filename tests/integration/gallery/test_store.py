"""The SQLite store: encryption, erasure, revisions, the audit chain and locking."""

import hashlib
import hmac
import json
import random
import sqlite3
import time
from base64 import b64encode
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rangegate.common.errors import SetupError
from rangegate.common.timestamps import SECONDS_PER_DAY
from rangegate.gallery.access.rules import Rules
from rangegate.gallery.administration import Administration
from rangegate.gallery.errors import RefusedError, StoreError
from rangegate.gallery.repositories.people import MAX_TEMPLATE_BYTES
from rangegate.gallery.repositories.templates import IndexFeatures
from rangegate.gallery.sqlite import frame_digests
from rangegate.gallery.sqlite.store import Store, create_store

INDEX_FEATURES = IndexFeatures("v1", b"plaintext features".ljust(1024))
TEMPLATE = b"plaintext template " * 2000


@pytest.fixture
def store(tmp_path):
    create_store(tmp_path / "state")
    with Store(tmp_path / "state") as store:
        yield store


def enroll_person(store, name, template=TEMPLATE):
    return store.people.save_enrollment(
        name, template, INDEX_FEATURES, 5, store.people.find_person(name)
    )


def read_directory_bytes(directory):
    return b"".join(path.read_bytes() for path in sorted(directory.iterdir()))


def test_biometric_data_is_encrypted_and_private(store):
    ada = enroll_person(store, "ada")
    assert store.people.templates.read_template(ada.row_id) == TEMPLATE
    assert store.people.templates.read_index_features(0, 9) == {ada.row_id: INDEX_FEATURES}
    assert b"plaintext template" not in read_directory_bytes(store.state_directory)
    assert b"plaintext features" not in read_directory_bytes(store.state_directory)
    assert not any(
        path.stat().st_mode & 0o077
        for path in [store.state_directory, *store.state_directory.iterdir()]
    )


def test_largest_template_fits_in_96_kb(store):
    empty_size = len(read_directory_bytes(store.state_directory))
    for index in range(20):
        enroll_person(store, f"p{index}", bytes(MAX_TEMPLATE_BYTES))
    store.database.truncate_wal()
    assert (len(read_directory_bytes(store.state_directory)) - empty_size) / 20 <= 96_000
    with pytest.raises(RefusedError, match="larger than"):
        enroll_person(store, "huge", bytes(MAX_TEMPLATE_BYTES + 1))


def test_removal_overwrites_ciphertext(store):
    fragments = []
    for _ in range(2):  # the replaced template must be erased too
        enroll_person(store, "ada")
        [row] = store.database.run(
            "SELECT sealed_key, t.sealed, s.sealed FROM person_keys, templates t, signatures s"
        )
        fragments += [
            blob[offset : offset + 20] for blob in row for offset in range(0, len(blob) - 20, 500)
        ]
    assert any(fragment in read_directory_bytes(store.state_directory) for fragment in fragments)
    with Store(store.state_directory):  # as if a daemon had it open
        Administration(store, "olga").remove("ada")
        remaining_bytes = read_directory_bytes(store.state_directory)
    assert not any(fragment in remaining_bytes for fragment in fragments)


def test_removal_reports_when_reader_blocks_wal_truncation(store):
    enroll_person(store, "ada")
    with store.reopen() as reader, reader.database.snapshot(), store.database.use_lock_deadline(0):
        reader.people.list_people()
        assert Administration(store, "olga").remove("ada").in_journal
    assert store.people.list_people() == []


def test_wrapped_key_keeps_single_fixed_file_offset(store):
    def locate_wrapped_keys():
        store.database.truncate_wal()
        content = read_directory_bytes(store.state_directory)
        rows = store.database.run("SELECT person, sealed_key FROM person_keys")
        return {person: (content.find(key), content.count(key)) for person, key in rows}

    with store.database.transaction():
        people = [enroll_person(store, f"p{index}", b"small") for index in range(200)]
    before = locate_wrapped_keys()
    store.people.set_rules({person: person.rules._replace(schedule="x" * 99) for person in people})
    for person in people[::2]:
        store.people.remove_person(person.name)
    enroll_person(store, "p1")
    after = locate_wrapped_keys()
    assert all(after[person.row_id] == (before[person.row_id][0], 1) for person in people[1::2])


def test_removal_erases_only_recordings_of_that_person(store):
    ada, bob = enroll_person(store, "ada"), enroll_person(store, "bob")
    store.recordings.append_frame(None, b"both", [ada.row_id, bob.row_id])
    recording_id = store.recordings.append_frame(None, b"bob", [bob.row_id])
    assert store.people.remove_person("ada") == 1
    assert [recording.id for recording in store.recordings.list_recordings()] == [recording_id]


def test_consent_is_recorded_and_preserved_on_update(store, monkeypatch):
    monkeypatch.setenv("SUDO_USER", "olga")
    with store.reopen() as reopened_store:
        assert enroll_person(reopened_store, "bob").consent.by == "olga"
    until = "2999-01-01T00:00:00.000Z"
    ada = store.people.save_enrollment(
        "ada", b"a", INDEX_FEATURES, 5, None, consent="form 7", rules=Rules(retain_until=until)
    )
    updated_person = enroll_person(store, "ada")
    assert updated_person.consent == ada.consent
    assert (updated_person.consent.reference, updated_person.rules.retain_until) == (
        "form 7",
        until,
    )


def test_template_copied_to_another_person_fails_decryption(store):
    ada, eve = enroll_person(store, "ada"), enroll_person(store, "eve")
    store.database.run("REPLACE INTO templates SELECT ?, sealed FROM templates LIMIT 1", eve.row_id)
    store.database.run(
        "REPLACE INTO person_keys SELECT ?, sealed_key FROM person_keys LIMIT 1", eve.row_id
    )
    assert store.people.templates.read_template(ada.row_id) == TEMPLATE
    with pytest.raises(StoreError, match="damaged"):
        store.people.templates.read_template(eve.row_id)


def test_change_feed_reproduces_store_contents(store):
    rng = random.Random(1)
    mirrored_ids, erased_ids, revision = set(), set(), 0
    for _ in range(60):
        name = rng.choice("abcd")
        if (person := store.people.find_person(name)) and rng.random() < 0.5:
            store.people.remove_person(name)
            erased_ids.add(person.row_id)
        else:
            assert enroll_person(store, name, b"small").row_id not in erased_ids
        if rng.random() < 0.5:
            for change in store.people.list_changes(since=revision):
                if change.has_template:
                    mirrored_ids.add(change.row_id)
                else:
                    mirrored_ids.discard(change.row_id)
                revision = change.revision
            assert mirrored_ids == {person.row_id for person in store.people.list_people()}


def test_enrollment_based_on_stale_person_is_rejected(store):
    before = enroll_person(store, "ada")
    store.people.remove_person("ada")
    with pytest.raises(RefusedError, match="meanwhile"):
        store.people.save_enrollment("ada", TEMPLATE, INDEX_FEATURES, 6, before)
    assert store.people.list_people() == []


def test_rebuilt_index_features_are_cached_unless_person_changed(store):
    ada, bob = enroll_person(store, "ada"), enroll_person(store, "bob")
    rebuilt = dict.fromkeys(store.people.list_changes(since=0), IndexFeatures("v2", b"new"))
    assert store.people.templates.find_index_features(ada) == INDEX_FEATURES
    enroll_person(store, "bob")
    store.people.templates.cache_index_features(rebuilt)
    cached = store.people.templates.read_index_features(0, 9)
    assert cached == {ada.row_id: ("v2", b"new"), bob.row_id: INDEX_FEATURES}


def test_audit_chain_matches_documented_construction(store):
    enroll_person(store, "adà")
    enroll_person(store, "adà")
    store.people.remove_person("adà")
    audit_key = hmac.digest((store.state_directory / "key").read_bytes(), b"audit", "sha256")
    head, kinds = b"", []

    def encode_json(value):
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()

    for *record, person, detail, salt, previous, mac in store.database.run(
        "SELECT time, kind, epoch, seq, person, detail, salt, previous, mac FROM audit ORDER BY id"
    ):
        anonymous_detail = {
            field: json.loads(detail)[field] for field in ("revision", "changed", "by")
        }
        digest = hashlib.sha256(encode_json([b64encode(salt).decode(), person, detail])).digest()
        message = encode_json(
            [*record, None, encode_json(anonymous_detail).decode(), b64encode(digest).decode()]
        )
        assert (previous, mac) == (head, hmac.digest(audit_key, head + message, "sha256"))
        head = mac
        kinds.append(record[1])
    assert kinds == ["enroll", "update", "remove"]
    assert store.database.read_counters().audit_head == head


def test_unicode_name_round_trips(store):
    @given(
        st.text(st.characters(categories=["Lu", "Ll", "Nd", "Po"], max_codepoint=0x300), min_size=1)
    )
    def check_name(name):
        assert enroll_person(store, name, b"small").name == name

    check_name()
    assert enroll_person(store, "Zoe\u0308 李").id == enroll_person(store, "Zo\u00eb 李").id


@pytest.mark.parametrize("name", ["", " ", "a\nb", "\x1b[2J", "caf\udce9", "x" * 257])
def test_invalid_name_is_rejected(store, name):
    with pytest.raises(RefusedError, match="a name must"):
        enroll_person(store, name)


def test_frame_digests_are_evicted_oldest_first(store, monkeypatch, set_clock):
    monkeypatch.setattr(frame_digests, "MAX_FRAME_DIGESTS", 3)
    for index in range(6):
        set_clock(days=index / SECONDS_PER_DAY)  # distinct timestamps
        store.frame_digests.append_batch(bytes([index]) * 16)
        store.purge_expired_batch()
    [digests] = store.frame_digests.iter_chunks()
    assert list(digests[::16]) == [3, 4, 5]


def test_wal_checkpoint_and_write_are_mutually_exclusive(store):
    """A WAL checkpoint concurrent with a write triggers SQLite's WAL-reset bug."""
    enroll_person(store, "ada")
    database = store.state_directory / "gallery.db"
    before = database.stat().st_size
    with store.reopen() as writer, writer.database.transaction():
        assert not store.database.truncate_wal(timeout_s=0.05)
        assert database.stat().st_size == before
    with (
        store.reopen() as other,
        store.database._acquire_write_lock(time.monotonic()),  # as during a checkpoint
        other.database.use_lock_deadline(0),
        pytest.raises(StoreError, match="locked"),
    ):
        other.database.run("UPDATE meta SET seq = 1")
    assert store.database.truncate_wal() and database.stat().st_size > before


def set_newer_format(directory):
    with closing(sqlite3.connect(directory / "gallery.db")) as database:
        database.execute("PRAGMA user_version = 99")


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (set_newer_format, "upgrade rangegate"),
        (lambda directory: (directory / "key").write_bytes(bytes(32)), "wrong key"),
        (lambda directory: (directory / "key").unlink(), "key .* is missing"),
        (lambda directory: (directory / "gallery.db").write_text("notes" * 99), "not a database"),
    ],
)
def test_invalid_state_is_rejected_without_modification(tmp_path, corrupt, expected_message):
    create_store(tmp_path)
    corrupt(tmp_path)
    before = read_directory_bytes(tmp_path)
    assert not create_store(tmp_path)
    with pytest.raises(SetupError, match=expected_message):
        Store(tmp_path)
    assert read_directory_bytes(tmp_path) == before
