"""A removed door stays removed when the server is restored from an older dump."""

from contextlib import closing

import msgspec
import pytest

from rangegate.common.errors import SetupError
from rangegate.common.files import write_private_file
from rangegate.gallery.errors import StoreError
from rangegate.gallery.postgres import key_envelopes, sync
from rangegate.gallery.postgres.connection import PostgresConnection
from rangegate.gallery.postgres.credential import Credential
from rangegate.gallery.postgres.key_rotation import restore_site_key, rotate_site_key
from rangegate.gallery.postgres.server import Server
from rangegate.gallery.replication.worker import ReplicationWorker
from rangegate.gallery.repositories.templates import IndexFeatures
from rangegate.gallery.sqlite.store import Store, create_store
from tests.support.postgres_cluster import ADMIN_CREDENTIAL


class StolenDoorScenario:
    """A site whose door `yard` was stolen after `dump` was taken. `lobby` has synced since."""

    def __init__(self, cluster, server, directory, exit_stack, *, is_reported=True):
        self.cluster = cluster
        self.doors = {}
        self.admin_file = directory / "site.admin"
        write_private_file(self.admin_file, msgspec.json.encode(ADMIN_CREDENTIAL))
        server.people.save_enrollment("ada", b"face", IndexFeatures("v", b"s"), 1, None)
        for name in "lobby", "yard":
            create_store(directory / name)
            credentials = []
            server.doors.add_door(name, credentials.append)
            self.doors[name] = exit_stack.enter_context(Store(directory / name)), *credentials
            self.run_replication(name)
        self.dump = cluster.dump_database()
        server.doors.remove_door("yard", is_stolen=is_reported)
        self.retired_file = rotate_site_key(server, self.admin_file, "olga").retired_key_path
        assert self.run_replication("lobby") is None

    def run_replication(self, name):
        """Run one replication attempt for door `name`, and return its error message."""
        store, credential = self.doors[name]
        with closing(ReplicationWorker(store, self.cluster.url, credential, 3600)) as worker:
            worker.wait_for_first_attempt()
            worker._closing.set()
            with self.cluster.connect_as_superuser() as superuser:
                superuser.execute("NOTIFY rangegate")
        return worker.error_message

    def restore_dump(self, *, into_new_cluster):
        self.cluster.restore_dump(self.dump)
        if into_new_cluster:  # whose roles come from the dump too
            with self.cluster.connect_as_superuser() as superuser:
                superuser.execute(f"COMMENT ON ROLE {self.doors['yard'][1].user} IS NULL")

    def can_stolen_door_read(self):
        with closing(PostgresConnection(self.cluster.url, self.doors["yard"][1])) as connection:
            try:
                return bool(connection.run("SELECT 1 FROM people UNION SELECT 1 FROM templates"))
            except StoreError:
                return False

    def open_server(self, credential_file):
        return Server(self.cluster.url, Credential.read_file(credential_file))


@pytest.fixture
def scenario(cluster, server, tmp_path, exit_stack):
    return StolenDoorScenario(cluster, server, tmp_path, exit_stack)


def test_role_comment_revokes_stolen_door_before_first_connection(scenario):
    scenario.restore_dump(into_new_cluster=False)
    assert not scenario.can_stolen_door_read()
    assert "removed from the site" in scenario.run_replication("yard")


@pytest.mark.parametrize("revocation_source", ["door", "credential", "retired credential"])
def test_revocation_is_repeated_in_new_cluster(scenario, revocation_source):
    scenario.restore_dump(into_new_cluster=True)
    assert scenario.can_stolen_door_read()
    if revocation_source == "door":
        assert "lost changes" in scenario.run_replication("lobby")
    elif revocation_source == "credential":
        with pytest.raises(SetupError, match="restore-key"):
            scenario.open_server(scenario.admin_file)
    else:
        with scenario.open_server(scenario.retired_file) as server:
            assert server.is_rotation_pending()
    assert not scenario.can_stolen_door_read()
    assert restore_site_key(scenario.cluster.url, scenario.admin_file, "olga") == []
    with scenario.open_server(scenario.admin_file) as server:
        assert [door.name for door in server.doors.list_states()] == ["lobby"]
        assert not server.is_rotation_pending()
        assert (
            server.people.templates.read_template(server.people.get_person("ada").row_id) == b"face"
        )
        assert server.audit.verify_chain().fault is None


def test_door_that_erased_its_copy_does_not_download_it_again(scenario):
    assert "removed from the site" in scenario.run_replication("yard")
    scenario.restore_dump(into_new_cluster=True)
    assert "removed from the site" in scenario.run_replication("yard")
    assert scenario.doors["yard"][0].people.list_people() == []


def test_door_rejects_rows_authenticated_with_retired_key(scenario):
    store, credential = scenario.doors["lobby"]
    scenario.restore_dump(into_new_cluster=True)
    with scenario.open_server(scenario.retired_file) as outdated_server:
        outdated_server.people.save_enrollment("thief", b"face", IndexFeatures("v", b"s"), 1, None)
        outdated_server.database.run(
            "UPDATE meta SET audit_head = ?", store.replica.get_sync_position().audit_head
        )
        outdated_server.database.run("UPDATE people SET revision = 999 WHERE name = 'thief'")
    with closing(PostgresConnection(scenario.cluster.url, credential)) as connection:
        key_envelopes.authenticate_door(connection, credential, store)
        with pytest.raises(sync.DivergedError):
            sync.pull_changes(connection, store)


def test_door_cannot_revoke_another_without_its_token(site):
    site.server.doors.add_door("vault", lambda _: None)
    site.door_connection.run("SELECT revoke_door('guess', true, 'now')::text")
    assert site.door_connection.run("SELECT * FROM list_revocations()") == []
    with pytest.raises(StoreError, match="permission denied"):
        site.door_connection.run("SELECT revocation_token FROM doors")
    assert len(site.server.doors.list_states()) == 2
    assert not site.server.is_rotation_pending()


@pytest.mark.parametrize("has_door_roles", [False, True])
def test_restored_key_is_not_sent_to_door_removed_before_rotation(
    cluster, server, tmp_path, exit_stack, has_door_roles
):
    scenario = StolenDoorScenario(cluster, server, tmp_path, exit_stack, is_reported=False)
    if not has_door_roles:  # as release 0.3.0 wrote the credential
        credential = msgspec.structs.replace(
            Credential.read_file(scenario.admin_file), door_roles=None
        )
        scenario.admin_file.write_bytes(msgspec.json.encode(credential))
    scenario.restore_dump(into_new_cluster=True)
    unreached_doors = restore_site_key(cluster.url, scenario.admin_file, "olga")
    assert unreached_doors == ([] if has_door_roles else ["lobby", "yard"])
    assert ("removed from the site" if has_door_roles else "needs key") in scenario.run_replication(
        "yard"
    )
    assert "lost changes" in scenario.run_replication("lobby")
    assert not scenario.can_stolen_door_read()
