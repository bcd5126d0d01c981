"""Key rotation, and detection of database changes made without the key."""

import os
import shutil
from contextlib import ExitStack, closing
from itertools import count

import msgspec
import pytest

from rangegate.common import files
from rangegate.common.errors import SetupError
from rangegate.gallery.administration import Administration
from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.errors import StoreError
from rangegate.gallery.postgres import key_envelopes
from rangegate.gallery.postgres.connection import PostgresConnection
from rangegate.gallery.postgres.credential import Credential
from rangegate.gallery.postgres.key_rotation import rotate_site_key
from rangegate.gallery.postgres.server import Server
from rangegate.gallery.postgres.sync import pull_changes
from rangegate.gallery.repositories.audit import AuditLog
from rangegate.gallery.repositories.templates import IndexFeatures
from rangegate.gallery.sqlite.backup import write_backup
from rangegate.gallery.sqlite.clients import Client
from rangegate.gallery.sqlite.key_rotation import rotate_key
from rangegate.gallery.sqlite.restore import restore_backup
from rangegate.gallery.sqlite.store import Store, create_store
from rangegate.matcher.scoring.thresholds import Budget, SiteCalibration
from tests.support.postgres_cluster import ADMIN_CREDENTIAL


def populate_gallery(backend):
    admin = Administration(backend, "olga")
    admin.groups.set("Staff", "all")
    for name in "ada", "bea", "gone":
        backend.people.save_enrollment(name, name.encode(), IndexFeatures("v", b"s"), 1, None)
    admin.set_rules("ada", card=7, valid_until="2020-01-01")
    admin.remove("gone", anonymise=True)
    admin.operators.add_operator("gus", "guard")


def snapshot_gallery(backend):
    admin, templates = Administration(backend, "olga"), backend.people.templates
    people = [
        (
            person.name,
            person.rules,
            templates.read_template(person.row_id),
            templates.find_index_features(person),
        )
        for person in admin.people()
    ]
    assert backend.audit.verify_chain().fault is None
    return (
        people,
        admin.groups.all(),
        admin.operators.list_operators(),
        backend.people.list_tombstones(),
        admin.get_settings(),
    )


def snapshot_store(store):
    frames = [
        list(store.recordings.iter_frames(recording.id))
        for recording in store.recordings.list_recordings()
    ]
    has_frame_digest = (
        store.key.digest_frame(memoryview(b"frame")) in store.frame_digests.iter_chunks()
    )
    return (
        snapshot_gallery(store),
        frames,
        has_frame_digest,
        store.clients.list_clients(),
        store.site_calibration.apply_calibration(Budget(), "v"),
    )


@pytest.fixture
def state_directory(tmp_path):
    create_store(tmp_path / "state")
    with Store(tmp_path / "state") as store:
        populate_gallery(store)
        store.recordings.append_frame(None, b"recorded", [1])
        store.frame_digests.append_batch(store.key.digest_frame(memoryview(b"frame")))
        store.clients.add_client(Client("reader", frozenset({"read"}), uid=5))
        store.site_calibration.save_calibration(SiteCalibration(1.5), "v", {})
    return tmp_path / "state"


def test_rotation_preserves_data_and_retired_key_decrypts_only_old_backups(
    state_directory, tmp_path
):
    with Store(state_directory) as store, Store(state_directory) as stale_store:
        before = snapshot_store(store)
        write_backup(store, tmp_path / "backup")
        old_person_key = store.people.templates.read_person_key(1)
        retired_key_path = rotate_key(store, "olga").retired_key_path
        with pytest.raises(StoreError, match="has been replaced"):
            stale_store.people.save_enrollment("cy", b"cy", IndexFeatures("v", b"s"), 1, None)
    with Store(state_directory) as store:
        rotate_key(store, "olga")
    with Store(state_directory) as store:
        assert snapshot_store(store) == before
        assert store.people.templates.read_person_key(1) != old_person_key
        Administration(store, "olga").remove("bea", anonymise=True)
        assert store.audit.purge_expired("9999", 4) == 4
        assert store.audit.verify_chain().fault is None
    with pytest.raises(SetupError, match="wrong key"):
        Store(state_directory, retired_key_path)
    assert (
        restore_backup(
            tmp_path / "backup", tmp_path / "elsewhere", given_key=retired_key_path
        ).people
        == 2
    )


def test_retired_key_cannot_rewrite_audit_log(state_directory):
    with Store(state_directory) as store:
        old_key = store.key
        rotate_key(store, "olga")
    with Store(state_directory) as store:
        *retained_records, _, _ = store.audit.iter_records()
        store.database.run("DELETE FROM audit WHERE id > ?", retained_records[-1].id)
        store.database.run("UPDATE meta SET audit_head = ?", retained_records[-1].mac)
        assert store.audit.verify_chain().fault
        store.database.run("UPDATE meta SET key_fingerprint = ?", old_key.fingerprint)
        AuditLog(store.database, old_key).record_change("reload", None)
        assert store.audit.verify_chain().fault


def rotate_key_until_crash(state_directory, crash_step):
    """Rotate the key, and exit with status 9 before write or fsync number `crash_step`."""
    store = Store(state_directory)
    step_numbers = count(1)
    fsync_path = files.fsync_path

    def count_step():
        if next(step_numbers) == crash_step:
            os._exit(9)

    def trace_statement(sql):
        if sql[0] not in "SP":  # skip SELECT, SAVEPOINT and PRAGMA
            count_step()

    def count_and_fsync(path):
        count_step()
        fsync_path(path)

    store.database._connection.set_trace_callback(trace_statement)
    files.fsync_path = count_and_fsync
    rotate_key(store, "olga")


def test_rotation_recovers_from_crash_at_every_step(state_directory, tmp_path):
    with Store(state_directory) as store:
        before, old_fingerprint = snapshot_store(store), store.key.fingerprint
    outcomes = set()
    for crash_step in count(1):
        state_copy = shutil.copytree(state_directory, tmp_path / str(crash_step))
        if (child_pid := os.fork()) == 0:
            try:
                rotate_key_until_crash(state_copy, crash_step)
                os._exit(0)
            finally:
                os._exit(1)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])
        assert exit_code in (0, 9)
        with Store(state_copy) as store:
            assert snapshot_store(store) == before
            outcomes.add(
                (store.key.fingerprint == old_fingerprint, (state_copy / "key").stat().st_size)
            )
            rotate_key(store, "olga")
        assert (state_copy / "key").stat().st_size == 32
        if exit_code == 0:
            break
    assert outcomes == {(True, 32), (True, 64), (False, 64), (False, 32)}


@pytest.mark.parametrize(
    "assignment", ["name = 'eve'", "card = 8", "valid_until = NULL", "id = id, mac = NULL"]
)
def test_tampered_person_is_disabled_until_explicitly_enabled(state_directory, assignment):
    with Store(state_directory) as store:
        store.database.run(f"UPDATE people SET {assignment} WHERE id = 1")
        admin, tampered_person = Administration(store, "olga"), store.people.find_by_row_id(1)
        assert tampered_person.is_tampered and not tampered_person.rules.enabled
        (state_directory / "roster.csv").write_text(f"person,enabled\n{tampered_person.name},yes")
        assert "altered" in admin.import_roster(state_directory / "roster.csv").problems[0]
        assert not admin.set_rules(tampered_person.name, staff_number="1").rules.enabled
        assert admin.set_rules(tampered_person.name, enabled=True).rules.enabled


def test_tampered_clients_groups_calibration_and_migration_flag_are_rejected(state_directory):
    with Store(state_directory) as store:
        for statement in (
            """UPDATE clients SET rights = '["administer"]'""",
            "UPDATE groups SET checkpoints = '[]'",
            "UPDATE adjustment SET value = '[0, []]'",
            "UPDATE meta SET unsigned = 1",
        ):
            store.database.run(statement)
        assert store.clients.list_clients() == Administration(store, "olga").groups.all() == []
        with pytest.raises(SetupError, match="altered"):
            store.site_calibration.apply_calibration(Budget(), "v")
    with pytest.raises(SetupError, match="altered"):
        Store(state_directory)


@pytest.fixture
def doors(server, tmp_path):
    """Return the (store, credential) of each door, by door name."""
    populate_gallery(server)
    with ExitStack() as stack:
        doors_by_name = {}
        for name in "lobby", "stolen", "offline":
            create_store(tmp_path / name)
            store = stack.enter_context(Store(tmp_path / name))
            store.replica.join_site(server.url)
            credentials = []
            server.doors.add_door(name, credentials.append)
            doors_by_name[name] = store, credentials[0]
        yield doors_by_name


def sync_door(url, store, credential):
    with closing(PostgresConnection(url, credential)) as connection:
        key_envelopes.authenticate_door(connection, credential, store)
        key_envelopes.register_public_key(connection, credential, store.key)
        pull_changes(connection, store)
        return connection.key


def rotate_server_key(url, credential_path):
    with Server(url, Credential.read_file(credential_path)) as server:
        return rotate_site_key(server, credential_path, "olga")


def test_rotated_site_key_is_sent_only_to_registered_doors(server, doors, tmp_path):
    admin_path = tmp_path / "admin"
    files.write_private_file(admin_path, msgspec.json.encode(ADMIN_CREDENTIAL))
    for name in "lobby", "stolen":
        sync_door(server.url, *doors[name])
    before = snapshot_gallery(server)
    lobby_store, credential = doors["lobby"]
    stolen_store, _ = doors["stolen"]
    server.doors.remove_door("stolen")
    with closing(PostgresConnection(server.url, credential)) as stale_connection:
        stale_connection.load_site_key(credential)
        assert [rotate_server_key(server.url, admin_path).unreached_doors for _ in range(2)] == [
            ["offline"]
        ] * 2
        with pytest.raises(StoreError, match="replaced"):
            pull_changes(stale_connection, lobby_store)
    rotate_key(lobby_store, "olga")
    with (
        Server(server.url, Credential.read_file(admin_path)) as rotated_server,
        lobby_store.reopen() as lobby_store,
    ):
        assert snapshot_gallery(rotated_server) == before
        assert sync_door(server.url, lobby_store, credential).secret == rotated_server.key.secret
        assert snapshot_gallery(lobby_store)[0] == before[0]
        [(envelope,)] = rotated_server.database.run(
            "SELECT envelope FROM doors WHERE envelope IS NOT NULL"
        )
        assert key_envelopes._decrypt_envelope(envelope, stolen_store.key) is None
    with pytest.raises(key_envelopes.DoorRevokedError):
        sync_door(server.url, *doors["stolen"])


def test_door_detects_tampered_rows_and_rejects_untrusted_site_key(server, doors, tmp_path):
    store, credential = doors["lobby"]
    sync_door(server.url, store, credential)
    run = server.database.run
    [old_row] = run("SELECT changed, mac FROM people WHERE name = 'bea'")
    server.people.disable_person("bea")
    sync_door(server.url, store, credential)
    run("UPDATE people SET valid_until = NULL, revision = 100 WHERE name = 'ada'")
    run(
        "UPDATE people SET enabled = 1, changed = ?, mac = ?, revision = 101 WHERE name = 'bea'",
        *old_row,
    )
    sync_door(server.url, store, credential)
    assert [person.is_tampered for person in store.people.list_people()] == [True, True]

    untrusted_key = MasterKey(MasterKey.generate_secret())
    key_envelopes.wrap_site_key_for_doors(
        server.database, server.key, untrusted_key, [credential.user]
    )
    run("UPDATE meta SET key_fingerprint = ?", untrusted_key.fingerprint)
    with pytest.raises(SetupError, match="does not follow"):
        sync_door(server.url, store, credential)
