"""Replication between a door's store and a PostgreSQL server, without a daemon."""

import random
import shutil
from contextlib import closing

import pytest

from rangegate.common.errors import SetupError
from rangegate.common.timestamps import SECONDS_PER_DAY, get_current_timestamp
from rangegate.gallery.access.rules import Rules
from rangegate.gallery.administration import Administration
from rangegate.gallery.enrollment import PendingTemplate, get_template_version
from rangegate.gallery.errors import RefusedError
from rangegate.gallery.postgres import sync
from rangegate.gallery.postgres.connection import PostgresConnection
from rangegate.gallery.postgres.key_envelopes import register_public_key
from rangegate.gallery.postgres.server import Server
from rangegate.gallery.replication import site_join
from rangegate.gallery.replication.worker import ReplicationWorker
from rangegate.gallery.repositories.settings import Retention
from rangegate.gallery.repositories.templates import IndexFeatures
from rangegate.gallery.sqlite.backup import write_backup
from rangegate.gallery.sqlite.restore import restore_backup
from rangegate.gallery.sqlite.store import Store, create_store
from tests.support.postgres_cluster import ADMIN_CREDENTIAL


@pytest.fixture
def door_connection(server):
    credentials = []
    server.doors.add_door("lobby", credentials.append)
    with closing(PostgresConnection(server.url, *credentials)) as connection:
        connection.load_site_key(*credentials)
        register_public_key(connection, *credentials, ADMIN_CREDENTIAL.key)
        yield connection


@pytest.fixture
def store(tmp_path):
    create_store(tmp_path / "state")
    with Store(tmp_path / "state") as store:
        store.database.run("PRAGMA synchronous = OFF")
        yield store


def enroll_person(people, name, template=b"face", **options):
    index_features = IndexFeatures("v", template[::-1])
    return people.save_enrollment(
        name, template, index_features, 1, people.find_person(name), **options
    )


def snapshot_people(people):
    index_features = people.templates.read_index_features(0, 2**40)
    return [
        (
            person._replace(revision=0, template_revision=0),
            people.templates.read_template(person.row_id),
            index_features[person.row_id],
        )
        for person in people.list_people()
    ]


def pull_and_mark_synced(door_connection, store):
    sync.pull_changes(door_connection, store)
    store.replica.mark_synced(get_current_timestamp())


def test_replica_equals_server_after_random_changes(server, door_connection, store, monkeypatch):
    monkeypatch.setattr(sync, "PEOPLE_BATCH_SIZE", 2)
    store.replica.join_site(server.url)
    rng, people = random.Random(0), server.people
    for _ in range(150):
        name = rng.choice(["ada", "李明", "Zoë", "100%?", "eve"])
        person, sample = people.find_person(name), rng.random()
        if person is None or sample < 0.2:
            enroll_person(people, name, rng.randbytes(99))
        elif sample < 0.35:
            people.remove_person(name)
        else:  # transfer a card from its current holder
            holder = people.find_by_card(card := rng.choice([1, 2, 2**63 - 1]))
            changes = {holder: holder.rules._replace(card=None)} if holder else {}
            people.set_rules(changes | {person: person.rules._replace(card=card)})
        if rng.random() < 0.15:
            pull_and_mark_synced(door_connection, store)
            assert snapshot_people(store.people) == snapshot_people(people)


def test_replica_is_stale_without_recent_sync_or_after_clock_rollback(
    server, door_connection, store
):
    assert not store.replica.is_stale(60)  # a standalone store is never stale
    store.replica.join_site(server.url)
    assert store.replica.is_stale(60)
    pull_and_mark_synced(door_connection, store)
    assert not store.replica.is_stale(60)
    for offset_s in -61, 3600:
        store.replica.mark_synced(get_current_timestamp(offset_s))
        assert store.replica.is_stale(60)


def test_audit_record_is_not_purged_before_push(server, door_connection, store):
    store.replica.join_site(server.url)
    assert store.audit.purge_expired(get_current_timestamp(60), 99) == 0
    sync.push_audit_records(door_connection, store)
    assert store.audit.purge_expired(get_current_timestamp(60), 99) == 1
    assert server.doors.list_doors()[0].records == 1
    admin = Administration(server, "olga")
    assert admin.erase_expired(Retention(audit_days=-0.001)).audit_records == 4
    pull_and_mark_synced(door_connection, store)


def test_rolled_back_server_is_rejected_until_resync(server, door_connection, store):
    store.replica.join_site(server.url)
    enroll_person(server.people, "ada")
    # The door replicates a removal that the server then rolls back.
    with server.database.ensure_transaction():
        server.people.remove_person("ada")
        sync.pull_changes(UncommittedReader(server.database), store)
        server.database.run("ROLLBACK; BEGIN")
    for name in "bea", "cy":
        enroll_person(server.people, name)
    with pytest.raises(SetupError, match="lost changes"):
        pull_and_mark_synced(door_connection, store)
    assert store.people.list_people() == []
    server.people.remove_person("ada")
    site_join.resync_door(store, server, "lobby")
    pull_and_mark_synced(door_connection, store)
    assert snapshot_people(store.people) == snapshot_people(server.people)


class UncommittedReader:
    """A stand-in for a door's connection that reads inside the transaction of `connection`."""

    def __init__(self, connection):
        self.run, self.read_counters = connection.run, connection.read_counters
        self.snapshot = connection.transaction
        self.key, self.has_retired_key = connection.key, False


def test_move_to_server_is_atomic_and_idempotent(server, door_connection, store, tmp_path):
    for name in "ada", "bea":
        enroll_person(store.people, name, name.encode())
    store.database.truncate_wal()
    shutil.copytree(store.state_directory, tmp_path / "interrupted")
    enroll_person(server.people, "bea", b"another")
    with pytest.raises(RefusedError, match="another bea"):
        site_join.move_to_server(store, server, "lobby")
    assert (len(server.people.list_people()), len(store.people.list_people())) == (1, 2)
    server.people.remove_person("bea")
    with Store(tmp_path / "interrupted") as interrupted_store:
        for source_store in store, interrupted_store:
            assert site_join.move_to_server(source_store, server, "lobby") == (2, [])
            moved = [
                (
                    source_store.people.templates.read_template(person.row_id),
                    person.rules.checkpoints,
                )
                for person in source_store.people.list_people()
            ]
            assert moved == [(b"ada", '["lobby"]'), (b"bea", '["lobby"]')]


def test_door_restore_does_not_recreate_removed_person(server, door_connection, store, tmp_path):
    store.replica.join_site(server.url)
    enroll_person(server.people, "ada")
    pull_and_mark_synced(door_connection, store)
    write_backup(store, tmp_path / "backup")
    server.people.remove_person("ada")
    pull_and_mark_synced(door_connection, store)
    for state_directory in store.state_directory, tmp_path / "new":
        restore_backup(
            tmp_path / "backup", state_directory, given_key=store.state_directory / "key"
        )
        with Store(state_directory) as restored:
            pull_and_mark_synced(door_connection, restored)
            assert restored.people.list_people() == []


def test_restored_door_is_stale_until_synced(server, door_connection, store, tmp_path):
    store.replica.join_site(server.url)
    pull_and_mark_synced(door_connection, store)
    sync.push_audit_records(door_connection, store)
    # Empty the log, so that the record ids of the restored log restart at 1.
    store.audit.purge_expired(get_current_timestamp(60), 99)
    write_backup(store, tmp_path / "backup")
    restore_backup(tmp_path / "backup", tmp_path / "new", given_key=store.state_directory / "key")
    with Store(tmp_path / "new") as restored:
        sync.push_audit_records(door_connection, restored)
        kinds = [record.kind for record in server.doors.open_audit_log("lobby").iter_records()]
        assert (restored.replica.is_stale(3600), kinds) == (True, ["join", "restore"])


def test_door_backup_does_not_import_site_people_into_standalone_store(
    server, door_connection, store, tmp_path
):
    store.replica.join_site(server.url)
    enroll_person(server.people, "ada")
    pull_and_mark_synced(door_connection, store)
    write_backup(store, tmp_path / "backup")
    create_store(tmp_path / "new", store.state_directory / "key")
    restore_backup(tmp_path / "backup", tmp_path / "new", store.state_directory / "key")
    with Store(tmp_path / "new", store.state_directory / "key") as restored:
        assert restored.people.list_people() == []


def test_move_from_old_backup_preserves_later_server_changes(
    server, door_connection, store, tmp_path
):
    for name in "ada", "bea", "cy":
        enroll_person(store.people, name, name.encode())
    write_backup(store, tmp_path / "backup")
    site_join.move_to_server(store, server, "lobby")
    server.people.remove_person("ada")
    bea = server.people.find_person("bea")
    server.people.set_rules({bea: bea.rules._replace(enabled=False)})
    restore_backup(tmp_path / "backup", tmp_path / "new", given_key=store.state_directory / "key")
    with Store(tmp_path / "new") as restored:
        moved = site_join.move_to_server(restored, server, "lobby")
        assert [
            (person.name, person.rules.enabled) for person in restored.people.list_people()
        ] == [
            ("bea", False),
            ("cy", True),
        ]
    assert [note.split()[0] for note in moved.notes] == ["ada", "bea"]


def test_repeated_move_is_rejected_after_local_change(server, door_connection, store, tmp_path):
    ada = enroll_person(store.people, "ada")
    store.database.truncate_wal()
    shutil.copytree(store.state_directory, tmp_path / "interrupted")
    site_join.move_to_server(store, server, "lobby")
    with Store(tmp_path / "interrupted") as interrupted_store:
        interrupted_store.people.set_rules({ada: ada.rules._replace(enabled=False)})
        with pytest.raises(RefusedError, match="changed here"):
            site_join.move_to_server(interrupted_store, server, "lobby")
        interrupted_store.people.remove_person("ada")
        with pytest.raises(RefusedError, match="changed here"):
            site_join.move_to_server(interrupted_store, server, "lobby")
        server.people.remove_person("ada")
        assert site_join.move_to_server(interrupted_store, server, "lobby") == (0, [])


def test_audit_records_lost_by_server_are_pushed_again(server, store):
    credentials = []
    server.doors.add_door("lobby", credentials.append)
    store.replica.join_site(server.url)
    for _ in range(3):
        store.audit.record_change("reload", None)
    with closing(PostgresConnection(server.url, *credentials)) as door_connection:
        sync.push_audit_records(door_connection, store)
    server.database.run("DELETE FROM door_audit WHERE id > 1")
    worker = ReplicationWorker(store, server.url, *credentials, 3600)
    worker.wait_for_first_attempt()
    worker.close()
    assert list(server.doors.open_audit_log("lobby").iter_records()) == list(
        store.audit.iter_records()
    )


def test_replacement_door_appends_to_existing_audit_log(server, store, tmp_path):
    create_store(tmp_path / "new")
    expected_records = []
    with Store(tmp_path / "new") as new_store:
        for door_store in store, new_store:
            credentials = []
            server.doors.add_door("lobby", credentials.append)
            door_store.replica.join_site(server.url)
            door_store.audit.record_change("reload", None)
            with closing(PostgresConnection(server.url, *credentials)) as door_connection:
                sync.push_audit_records(door_connection, door_store)
            server.doors.remove_door("lobby")
            expected_records += door_store.audit.iter_records()
    assert list(server.doors.open_audit_log("lobby").iter_records()) == expected_records


def test_corrupt_door_keeps_site_membership_after_restore_of_old_backup(
    server, door_connection, store, tmp_path
):
    enroll_person(store.people, "ada")
    write_backup(store, tmp_path / "backup")
    site_join.move_to_server(store, server, "lobby")
    server.people.remove_person("ada")
    pull_and_mark_synced(door_connection, store)
    store.database.run("PRAGMA ignore_check_constraints = ON")
    store.database.run("INSERT INTO clients (name, rights) VALUES ('damage', '[]')")
    store.database.close()
    assert restore_backup(tmp_path / "backup", store.state_directory).new_epoch
    with Store(store.state_directory) as restored:
        assert restored.replica.get_server_url() == server.url
        assert restored.people.list_people() == []


def test_pending_template_from_stale_replica_is_rejected(server, door_connection, store):
    store.replica.join_site(server.url)
    enroll_person(server.people, "ada", b"old face")
    pull_and_mark_synced(door_connection, store)
    enroll_person(server.people, "ada", b"new face")
    admin = Administration(server, "olga")

    def add_view_at_door():
        base_version = get_template_version(store.people, store.people.find_person("ada"))
        enrollment = admin.begin_enrollment("ada")
        admin.set_rules("ada", card=7)  # a rule change is not a conflict
        return admin.finish_enrollment(
            enrollment, PendingTemplate(b"more", "v", b"s", 2, base_version)
        )

    with pytest.raises(RefusedError, match="out of date"):
        add_view_at_door()
    pull_and_mark_synced(door_connection, store)
    added = add_view_at_door()
    assert (added.views, added.rules) == (2, Rules(card=7))


def test_person_expired_by_wrong_clock_is_replicated_again(
    server, door_connection, store, set_clock
):
    store.replica.join_site(server.url)
    enroll_person(
        server.people, "ada", rules=Rules(retain_until=get_current_timestamp(SECONDS_PER_DAY))
    )
    pull_and_mark_synced(door_connection, store)
    set_clock(days=30)
    store.clock.confirm_system_time()
    assert store.erase_expired().people == 1
    pull_and_mark_synced(door_connection, store)
    assert store.people.list_people() == []
    set_clock(days=0)
    store.clock.confirm_system_time()
    pull_and_mark_synced(door_connection, store)
    assert snapshot_people(store.people) == snapshot_people(server.people)


def test_door_checks_server_clock_and_misdated_records_are_retained(server, store, set_clock):
    credentials = []
    server.doors.add_door("lobby", credentials.append)
    with closing(ReplicationWorker(store, server.url, *credentials, 3600)) as worker:
        worker.wait_for_first_attempt()
        store.database.run("UPDATE meta SET believed_time = '2021-01-01T00:00:00.000Z'")
        assert store.clock.read_time().doubt is None  # regardless of the downtime
        for days in -20_000, -400, 30:
            set_clock(days=days)
            assert "the server's says" in store.clock.read_time().doubt
            assert not store.replica.is_stale(3600)
            with store.database.transaction():
                store.audit.record_change("reload", None)
        with pytest.raises(RefusedError, match="nothing was erased"):
            server.erase_expired()
        set_clock(days=0)
    assert server.erase_expired() == (0, 0)
    assert len(list(server.doors.open_audit_log("lobby").iter_records(kind="reload"))) == 3


def test_replication_works_through_pgbouncer_in_transaction_mode(cluster, server, store):
    credentials = []
    server.doors.add_door("lobby", credentials.append)
    with (
        cluster.start_pooler([ADMIN_CREDENTIAL, *credentials]) as url,
        Server(url, ADMIN_CREDENTIAL) as pooled,
        closing(ReplicationWorker(store, url, *credentials, 3600)) as worker,
    ):
        worker.wait_for_first_attempt()
        for index in range(8):  # psycopg would prepare a statement at its sixth use
            enroll_person(pooled.people, f"p{index}")
        assert (pooled.get_unsynced_doors(), worker.error_message) == ({}, None)
        assert snapshot_people(store.people) == snapshot_people(pooled.people)


def test_resync_disables_person_whose_erasure_has_implausible_time(
    cluster, server, door_connection, store, set_clock
):
    store.replica.join_site(server.url)
    tomorrow = get_current_timestamp(SECONDS_PER_DAY)
    set_clock(days=26_000)  # must not order an enrollment after its removal
    for name in "ada", "bea", "cy":
        enroll_person(server.people, name, rules=Rules(retain_until=tomorrow))
    set_clock(days=0)
    pull_and_mark_synced(door_connection, store)
    dump = cluster.dump_database()
    with server.database.transaction():  # as release 0.2.0 did in 2099
        server.people.erase_person(server.people.get_person("ada"), "2099-01-01T00:00:00.000Z")
    server.people.remove_person("bea")
    enroll_person(server.people, "dee", b"lost")
    pull_and_mark_synced(door_connection, store)
    cluster.restore_dump(dump)
    assert len(site_join.resync_door(store, server, "lobby")) == 3
    people = [(person.name, person.rules.enabled) for person in server.people.list_people()]
    assert people == [("ada", False), ("cy", True), ("dee", True)]
    assert store.people.templates.read_template(store.people.get_person("dee").row_id) == b"lost"
