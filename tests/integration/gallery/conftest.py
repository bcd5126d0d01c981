"""Fixtures that provide a gallery on SQLite, on PostgreSQL, or on each in turn."""

import io
import time
from contextlib import ExitStack, closing

import pytest

from rangegate.common import timestamps
from rangegate.gallery.administration import Administration
from rangegate.gallery.enrollment import PendingTemplate, get_template_version
from rangegate.gallery.postgres.connection import PostgresConnection
from rangegate.gallery.postgres.key_envelopes import authenticate_door, register_public_key
from rangegate.gallery.postgres.server import Server, initialize_server
from rangegate.gallery.postgres.sync import pull_changes, push_audit_records
from rangegate.gallery.repositories.history import HistoryQuery
from rangegate.gallery.roster.csv_file import ColumnMapping, read_roster
from rangegate.gallery.roster.planner import ImportOptions
from rangegate.gallery.sqlite.store import Store, create_store
from tests.support.postgres_cluster import ADMIN_CREDENTIAL, PostgresCluster


class GalleryHarness:
    """A standalone checkpoint, or a door of a site if `server` is set."""

    def __init__(self, store, server=None, door_connection=None):
        self.store = store
        self.server = server
        self.door_connection = door_connection
        self.backend = server or store
        self.admin = Administration(self.backend, "olga")

    def sync_door(self):
        if self.server:
            pull_changes(self.door_connection, self.store)
            push_audit_records(self.door_connection, self.store)

    def enroll_person(self, name, template=b"face", **options):
        enrollment = self.admin.begin_enrollment(name, checkpoints="all", **options)
        base_version = get_template_version(self.backend.people, enrollment.existing_person)
        pending_template = PendingTemplate(
            template=template,
            index_version="v",
            index_features=b"s",
            view_count=1,
            base_template_version=base_version,
        )
        return self.admin.finish_enrollment(enrollment, pending_template)

    def record_decision(self, reference, reason="match", age_s=0, card=None):
        """Log a decision about the person `reference` (None if unidentified), and sync it."""
        person = self.admin.person(reference) if reference else None
        is_accepted = person is not None and reason == "match"
        event = {
            "checkpoint": "lobby",
            "person": person.name if is_accepted else None,
            "person_id": person.id if is_accepted else None,
            "card": card,
            "reason": reason,
            "scan": f"scans/{person.name if person else None}.ply",
        }
        with self.store.database.transaction():
            seq = self.store.database.read_counters().seq + 1
            self.store.audit.record_decision(
                timestamps.get_current_timestamp(-age_s), seq, person, event
            )
        self.sync_door()

    def list_history(self, **query):
        return [
            (entry.person, entry.result)
            for entry in self.admin.history.iter_entries(HistoryQuery(**query))
        ]

    def plan_import(self, csv_text, columns=(), values=(), **options):
        roster = read_roster(
            io.BytesIO(csv_text.encode()), column_mapping=ColumnMapping(columns, values)
        )
        return self.admin.plan_roster(roster, ImportOptions(**{"add": True} | options))

    def import_csv(self, csv_text, **options):
        return self.admin.apply_roster(self.plan_import(csv_text, **options))


@pytest.fixture(scope="session")
def cluster():
    with PostgresCluster() as cluster:
        yield cluster


@pytest.fixture
def server(cluster):
    cluster.drop_schema()
    initialize_server(cluster.url, ADMIN_CREDENTIAL, lambda _: None)
    with Server(cluster.url, ADMIN_CREDENTIAL) as server:
        yield server


@pytest.fixture(scope="session")
def make_gallery():
    return GalleryHarness


@pytest.fixture
def exit_stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def standalone(tmp_path):
    create_store(tmp_path / "state")
    with Store(tmp_path / "state") as store:
        yield GalleryHarness(store)


@pytest.fixture
def site(standalone, server):
    credentials = []
    server.doors.add_door("lobby", credentials.append)
    standalone.store.replica.join_site(server.url)
    with closing(PostgresConnection(server.url, *credentials)) as door_connection:
        authenticate_door(door_connection, *credentials, standalone.store)
        register_public_key(door_connection, *credentials, standalone.store.key)
        yield GalleryHarness(standalone.store, server, door_connection)


@pytest.fixture(params=["standalone", "site"])
def gallery(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def set_clock(monkeypatch):
    """Return a function that offsets this process's clock from the system time by `days`."""

    def set_offset(days):
        monkeypatch.setattr(
            timestamps, "time", lambda: time.time() + days * timestamps.SECONDS_PER_DAY
        )

    return set_offset
