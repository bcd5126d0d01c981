"""Data stored by release 0.3.0 is migrated, and its records are attributed to person ids."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from rangegate.common.errors import SetupError
from rangegate.gallery.administration import Administration
from rangegate.gallery.errors import RefusedError
from rangegate.gallery.postgres import key_envelopes, sync
from rangegate.gallery.postgres.connection import PostgresConnection
from rangegate.gallery.postgres.credential import Credential
from rangegate.gallery.postgres.server import Server
from rangegate.gallery.replication import site_join
from rangegate.gallery.repositories.audit import REPLICATED_COLUMNS
from rangegate.gallery.repositories.history import HistoryQuery
from rangegate.gallery.repositories.settings import Retention
from rangegate.gallery.repositories.templates import IndexFeatures
from rangegate.gallery.sqlite.restore import restore_backup
from rangegate.gallery.sqlite.store import Store

FIXTURES = Path(__file__).parents[2] / "fixtures"
FORMAT_3 = FIXTURES / "format3"
OLD_COLUMNS = "id, time, kind, epoch, seq, person, detail, previous, mac, salt, erasure"
DOOR_DECISIONS = [
    ["ada", "Ada King", "Ada King", "Ada Lovelace"],
    ["John Smith"],
    ["John Smith"],
    ["Guest One", "Guest"],
    ["Guest"],
]


def group_names_by_person(records):
    """Return the names in `records` for each person, in order of first appearance."""
    names = {}
    for record in records:
        if record.person:
            assert record.person_id
            names.setdefault(record.person_id, []).append(record.person)
    return list(names.values())


def list_people(backend):
    return [
        (person.name, person.rules.enabled, person.views) for person in backend.people.list_people()
    ]


@pytest.fixture
def state_directory(tmp_path):
    return shutil.copytree(FORMAT_3 / "state", tmp_path / "state")


def test_migration_preserves_all_data(state_directory):
    with closing(sqlite3.connect(state_directory / "gallery.db")) as database:
        old_records = database.execute(f"SELECT {OLD_COLUMNS} FROM audit").fetchall()
        digests = [b"b" * 16, b"a" * 16]
        timestamps = ["2027-01-01T00:00:00.000Z", "2027-01-02T00:00:00.000Z"]
        database.executemany(
            "INSERT INTO frames VALUES (?, ?)", zip(digests, timestamps, strict=True)
        )
        database.commit()
    with Store(state_directory) as store:
        assert list(store.frame_digests.iter_chunks()) == [b"".join(digests)]
        admin = Administration(store, "olga")
        assert store.database.run(f"SELECT {OLD_COLUMNS} FROM audit") == old_records
        assert store.audit.verify_chain().fault is None
        assert store.database.run("PRAGMA foreign_key_check") == []
        assert list_people(store) == [
            ("Ada King", True, 5),
            ("Cy", False, 0),
            ("John Smith", True, 5),
        ]
        assert not any(person.is_tampered for person in admin.people())
        assert list(admin.groups.get_groups_by_name()) == ["staff"]
        assert len(admin.operators.list_operators()) == 1
        assert group_names_by_person(store.audit.iter_records()) == [
            ["ada"] * 3 + ["Ada King"] * 3,
            ["John Smith"] * 4,
            ["John Smith"] * 2,
            ["Zoë Alt", "Zoë Gast", "Zoë Gast"],
            ["Bea Old", "Bea New", "Bea New"],
            ["Cy", "Cy"],
        ]
        [recording] = store.recordings.list_for_person(admin.person("Ada King").id)
        assert len(list(store.recordings.iter_frames(recording.id))) == 1
        assert admin.get_settings().retention == Retention(None, None)


def test_migrated_people_are_anonymized_one_by_one(state_directory):
    with Store(state_directory) as store:
        admin = Administration(store, "olga")
        admin.remove("John Smith", anonymise=True)
        admin.remove("zoe gast", anonymise=True)
        assert [
            entry.person for entry in admin.history.iter_entries(HistoryQuery(search="john"))
        ] == ["John Smith"]
        assert "Zoë" not in str(list(store.audit.iter_records()))
        assert store.audit.verify_chain().fault is None


def test_removed_person_of_format_1_is_found(tmp_path):
    with Store(shutil.copytree(FIXTURES / "format1/state", tmp_path / "state")) as store:
        assert group_names_by_person(store.audit.iter_records()) == [["p0000"] * 2, ["p0001"] * 3]
        assert len(list(store.history.iter_entries(HistoryQuery(person="p0001")))) == 1


def test_old_backup_yields_same_ids_and_preserves_later_changes(state_directory, tmp_path):
    restore_backup(FORMAT_3 / "backup", tmp_path / "new", given_key=state_directory / "key")
    with Store(state_directory) as store, Store(tmp_path / "new") as restored_store:
        assert [person.name for person in restored_store.people.list_people()] == [
            "Ada King",
            "Bea Old",
            "Cy",
            "John Smith",
        ]
        assert {person.id for person in store.people.list_people()} < {
            person.id for person in restored_store.people.list_people()
        }
        assert restored_store.audit.verify_chain().fault is None
        admin = Administration(store, "olga")
        admin.set_rules("Ada King", rename="Ada L")
        admin.remove("John Smith", anonymise=True)
        restore_backup(FORMAT_3 / "backup", state_directory)
        assert list_people(store) == [("Ada L", True, 5), ("Cy", False, 0)]
        assert list(admin.groups.get_groups_by_name()) == ["staff"]
        assert store.audit.verify_chain().fault is None


def test_migration_cannot_be_repeated_to_sign_other_attributions(state_directory, make_gallery):
    with Store(state_directory) as store:
        make_gallery(store).record_decision("Ada King")
        store.database.run("UPDATE meta SET needs_person_ids = 1")
    with pytest.raises(SetupError, match="altered"):
        Store(state_directory)


class LegacySite:
    def __init__(self, cluster, directory, exit_stack):
        self._cluster, self._exit_stack = cluster, exit_stack
        self.state_directory = shutil.copytree(FORMAT_3 / "door", directory / "door")
        shutil.copy(FORMAT_3 / "site.admin", self.state_directory)
        for name in "door", "site.admin":
            (self.state_directory / name).chmod(0o600)
        self.credential = credential = Credential.read_file(self.state_directory / "door")
        cluster.drop_schema()
        with cluster.connect_as_superuser() as superuser:
            superuser.execute(f"DROP ROLE IF EXISTS {credential.user}")
            superuser.execute(
                f"CREATE ROLE {credential.user} LOGIN PASSWORD '{credential.password}'"
            )
        self.load_dump()

    def load_dump(self):
        self._cluster.restore_dump((FORMAT_3 / "server.sql").read_text())

    def open_server(self):
        credential = Credential.read_file(self.state_directory / "site.admin")
        return self._exit_stack.enter_context(Server(self._cluster.url, credential))

    def open_store(self):
        return self._exit_stack.enter_context(Store(self.state_directory))

    def connect_door(self):
        return self._exit_stack.enter_context(
            closing(PostgresConnection(self._cluster.url, self.credential))
        )

    def send_outdated_records(self, kinds_and_names, timestamp="2090-01-01T00:00:00.000Z"):
        """Start a new audit chain, as a door of release 0.3.0 would send it."""
        columns = REPLICATED_COLUMNS[:-1]
        self.connect_door().run_many(
            f"INSERT INTO door_audit ({', '.join(columns)}) VALUES (?{', ?' * (len(columns) - 1)})",
            [
                (index, timestamp, kind, "new epoch", index, name, "{}", b"", b"mac %d" % index)
                for index, (kind, name) in enumerate(kinds_and_names, start=1)
            ],
        )

    def sync_door(self, store):
        connection = self.connect_door()
        key_envelopes.authenticate_door(connection, self.credential, store)
        key_envelopes.register_public_key(connection, self.credential, store.key)
        sync.pull_changes(connection, store)
        sync.push_audit_records(connection, store)


@pytest.fixture
def legacy_site(cluster, tmp_path, exit_stack):
    return LegacySite(cluster, tmp_path, exit_stack)


def test_server_and_door_agree_on_every_record(legacy_site):
    store = legacy_site.open_store()
    ids_before_sync = [person.id for person in store.people.list_people()]
    with pytest.raises(SetupError, match="server's format is 2"):
        legacy_site.sync_door(store)
    server = legacy_site.open_server()
    legacy_site.sync_door(store)
    assert [person.id for person in server.people.list_people()] == ids_before_sync
    assert list_people(store) == list_people(server)
    assert not any(person.is_tampered for person in store.people.list_people())
    assert store.audit.verify_chain().fault is server.audit.verify_chain().fault is None
    assert group_names_by_person(store.audit.iter_records(kind="decision")) == DOOR_DECISIONS
    server_records = server.doors.open_audit_log("lobby").iter_records()
    assert [record.person_id for record in server_records] == [
        record.person_id for record in store.audit.iter_records()
    ]

    admin = Administration(server, "olga")
    for name in "Guest One", "Zoë Alt":
        admin.remove(name, anonymise=True)
    legacy_site.sync_door(store)
    for log in store.audit, server.doors.open_audit_log("lobby"):
        assert group_names_by_person(log.iter_records(kind="decision")) == [
            *DOOR_DECISIONS[:3],
            ["Guest"],
        ]
        assert "Zoë" not in str(list(log.iter_records()))


def test_old_dump_does_not_revert_removal_or_disable(legacy_site):
    store, server = legacy_site.open_store(), legacy_site.open_server()
    legacy_site.sync_door(store)
    admin = Administration(server, "olga")
    admin.remove("Guest", anonymise=True)
    admin.set_rules("Ada Lovelace", rename="Ada L", enabled=False)
    legacy_site.sync_door(store)
    expected = list_people(store)
    legacy_site.load_dump()
    server = legacy_site.open_server()
    site_join.resync_door(store, server, "lobby")
    assert list_people(server) == list_people(store) == expected
    decisions = server.doors.open_audit_log("lobby").iter_records(kind="decision")
    assert group_names_by_person(decisions) == DOOR_DECISIONS[:4]


def test_change_that_outdated_door_cannot_read_is_rejected(legacy_site):
    server = legacy_site.open_server()
    admin = Administration(server, "olga")
    admin.add("Newcomer")
    for change in lambda: admin.add("Guest"), lambda: admin.set_rules("Cy", rename="Guest"):
        with pytest.raises(RefusedError, match=r"door lobby .* second person called Guest"):
            change()
    with pytest.raises(RefusedError, match=r"door lobby .* template with infrared"):
        server.people.save_enrollment("Ira", b"\3face", IndexFeatures("v", b"s"), 1, None)
    server.database.run("UPDATE doors SET public_key = NULL")  # as release 0.2.0 leaves it
    for change in (
        lambda: admin.begin_enrollment("Cy"),
        lambda: admin.set_rules("Cy", rename="Cyrus"),
    ):
        with pytest.raises(RefusedError, match="door lobby"):
            change()
    admin.set_rules("Guest", enabled=False)
    admin.remove("Newcomer")
    legacy_site.sync_door(legacy_site.open_store())
    admin.add("Guest")


def test_record_from_outdated_door_is_attributed(legacy_site):
    server = legacy_site.open_server()
    legacy_site.send_outdated_records([("decision", "Guest")])
    latest = next(server.history.iter_entries(HistoryQuery()))
    assert latest.person_id == server.people.get_person("Guest").id


def test_outdated_program_cannot_change_migrated_server(legacy_site, cluster):
    legacy_site.open_server()
    with (
        cluster.connect_as_superuser() as connection,
        pytest.raises(Exception, match="upgrade rangegate"),
    ):
        connection.execute("INSERT INTO audit (time) VALUES ('')")


def test_outdated_door_blocks_name_reuse_and_anonymizing_a_namesake(legacy_site):
    admin = Administration(legacy_site.open_server(), "olga")
    admin.remove("Cy")
    for name in "Cy", "Ada King":  # of an erased person, and a former name
        with pytest.raises(RefusedError, match=f"door lobby .* second person called {name}"):
            admin.add(name)
    with pytest.raises(RefusedError, match=r"door lobby .* would also anonymise"):
        admin.remove("Guest", anonymise=True)
    admin.remove("Guest")


def test_late_record_of_anonymized_person_is_anonymized(legacy_site):
    server = legacy_site.open_server()
    admin = Administration(server, "olga")
    admin.remove("Cy", anonymise=True)
    legacy_site.send_outdated_records([("remove", "Cy")])
    admin.erase_expired()
    assert server.database.run("SELECT id FROM door_audit WHERE person = 'Cy'") == []


def test_person_erased_before_joining_is_distinct_from_site_namesake(legacy_site):
    kinds = "enroll", "decision", "remove", "join", "decision"
    records = [(kind, None if kind == "join" else "Cy") for kind in kinds]
    legacy_site.send_outdated_records(records)
    server = legacy_site.open_server()
    *erased, _, current = server.doors.open_audit_log("lobby").iter_records(epoch="new epoch")
    assert current.person_id == server.people.get_person("Cy").id
    [erased_id] = {record.person_id for record in erased}
    assert server.people.find_tombstone(erased_id)


def test_revocation_by_old_release_persists_after_dump_restore(legacy_site, cluster):
    with cluster.connect_as_superuser() as superuser:
        superuser.execute("UPDATE rangegate.doors SET removed = '2027-01-01T00:00:00.000Z'")
    revocations = legacy_site.open_server().database.run("SELECT * FROM list_revocations()")
    legacy_site.load_dump()
    assert legacy_site.open_server().doors.list_states() == []  # by the comment on its role

    with cluster.connect_as_superuser() as superuser:  # as in a new cluster
        superuser.execute(f"COMMENT ON ROLE {legacy_site.credential.user} IS NULL")
    legacy_site.load_dump()
    server = legacy_site.open_server()
    assert len(server.doors.list_states()) == 1
    server.database.run("SELECT revoke_door(?, ?, 'now')::text", *revocations[0])  # as a door does
    assert server.doors.list_states() == []
