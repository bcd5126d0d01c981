"""The state machine of test_model.py, extended with a server, outages and revocation."""

import time
from contextlib import closing

import msgspec
from hypothesis import strategies as st
from hypothesis.stateful import (
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from rangegate.common.files import write_private_file
from rangegate.gallery.errors import (
    StoreError,
)
from rangegate.gallery.postgres import key_envelopes, sync
from rangegate.gallery.postgres.connection import PostgresConnection
from rangegate.gallery.postgres.credential import Credential
from rangegate.gallery.postgres.key_rotation import restore_site_key, rotate_site_key
from rangegate.gallery.postgres.server import Server, initialize_server
from rangegate.gallery.replication import site_join
from tests.integration.gallery.test_model import (
    NAMES,
    CheckpointMachine,
    make_settings,
    select_item,
)
from tests.support.postgres_cluster import ADMIN_CREDENTIAL


class SiteMachine(CheckpointMachine):
    """A door that joins a site, goes offline at times, and resyncs after server restores."""

    def __init__(self, set_clock, cluster):
        super().__init__(set_clock)
        self.cluster = cluster
        self.is_online = True
        self.dump = None
        self.admin_file = self.directory / "site.admin"
        self.is_yard_stolen = False
        self.synced_people, self.synced_anonymized_ids = self.enrolled, set()

    @initialize(names=st.lists(NAMES, min_size=2, max_size=3), removal_count=st.integers(0, 1))
    def add_first_people(self, names, removal_count):
        super().add_first_people(names)
        self.write_backup()
        for _ in range(removal_count):
            person_id = select_item(self.enrolled, 0)
            self.admin.remove(person_id)
            del self.enrolled[person_id]
            self.erased_ids.append(person_id)
        self.cluster.drop_schema()
        initialize_server(self.cluster.url, ADMIN_CREDENTIAL, lambda _: None)
        write_private_file(self.admin_file, msgspec.json.encode(ADMIN_CREDENTIAL))
        self.open_server()
        self.credentials = {}
        for name in "lobby", "yard":
            self.backend.doors.add_door(
                name, lambda credential: self.credentials.update({credential.door: credential})
            )
        site_join.move_to_server(self.store, self.backend, "lobby")
        self.connect_door()
        self.dump = self.cluster.dump_database()

    def open_server(self):
        credential = Credential.read_file(self.admin_file)
        self.backend = self.exit_stack.enter_context(Server(self.cluster.url, credential))

    def connect_door(self):
        credential = self.credentials["lobby"]
        self.connection = self.exit_stack.enter_context(
            closing(PostgresConnection(self.cluster.url, credential))
        )
        key_envelopes.authenticate_door(self.connection, credential, self.store)
        key_envelopes.register_public_key(self.connection, credential, self.store.key)
        key_envelopes.save_site_key(self.store, self.connection.key)

    def get_people_at_door(self):
        return self.synced_people

    @rule()
    def toggle_connection(self):
        self.is_online = not self.is_online

    @precondition(lambda self: not self.is_yard_stolen)
    @rule()
    def revoke_stolen_door(self):
        self.backend.doors.remove_door("yard", is_stolen=True)
        rotate_site_key(self.backend, self.admin_file, "olga")
        self.is_yard_stolen = True
        self.open_server()
        self.connect_door()

    @precondition(lambda self: self.is_online)
    @rule(dump_again=st.booleans())
    def restore_server_and_resync(self, dump_again):
        self.cluster.restore_dump(self.dump)
        self.check_stolen_door()
        restore_site_key(self.cluster.url, self.admin_file, "olga")
        self.open_server()
        site_join.resync_door(self.store, self.backend, "lobby")
        self.connect_door()
        if dump_again:
            self.dump = self.cluster.dump_database()

    def check_stolen_door(self):
        if self.is_yard_stolen:
            with closing(
                PostgresConnection(self.cluster.url, self.credentials["yard"])
            ) as revoked_connection:
                try:
                    assert (
                        revoked_connection.run(
                            "SELECT 1 FROM people UNION SELECT 1 FROM person_keys"
                        )
                        == []
                    )
                except StoreError as error:
                    assert "permission denied" in str(error)

    @invariant()
    def check_door(self):
        if self.is_online:
            sync.pull_changes(self.connection, self.store)
            sync.push_audit_records(self.connection, self.store)
            self.store.replica.synced_at = time.monotonic()
            self.synced_people = dict(self.enrolled)
            self.synced_anonymized_ids = set(self.anonymized_ids)
            self.check_history(self.backend, self.anonymized_ids)
        self.check_access()
        self.check_history(self.store, self.synced_anonymized_ids)
        if self.is_yard_stolen:
            assert [door.name for door in self.backend.doors.list_states()] == ["lobby"]
            assert self.backend.key.secret != self.credentials["yard"].site_key


def test_site_matches_model(set_clock, cluster):
    run_state_machine_as_test(lambda: SiteMachine(set_clock, cluster), settings=make_settings(10))
