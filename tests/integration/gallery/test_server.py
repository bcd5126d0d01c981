"""Requirements on the PostgreSQL database, host selection and door roles."""

import pytest

from rangegate.common.errors import SetupError
from rangegate.gallery.errors import StoreError
from rangegate.gallery.postgres.server import Server, initialize_server
from rangegate.gallery.repositories.templates import IndexFeatures
from tests.support.postgres_cluster import ADMIN_CREDENTIAL, ADMIN_USER, PostgresCluster


def test_non_utf8_database_is_rejected(cluster):
    with cluster.connect_as_superuser() as superuser:
        superuser.execute(
            f"CREATE DATABASE latin OWNER {ADMIN_USER} ENCODING LATIN1 TEMPLATE template0"
        )
    with pytest.raises(SetupError, match="UTF8"):
        initialize_server(
            cluster.url.replace("/rangegate", "/latin"), ADMIN_CREDENTIAL, lambda _: None
        )


def test_door_is_revoked_even_if_role_cannot_be_dropped(cluster, server, site):
    """As after pg_upgrade to 16 or later, where the administrator has no right to old roles."""
    with cluster.connect_as_superuser() as superuser:
        superuser.execute(f"ALTER ROLE {ADMIN_USER} NOCREATEROLE")
        try:
            server.doors.remove_door("lobby")
            site.door_connection.run("SELECT confirm_erased()::text")
            [undropped_role] = server.doors.drop_removed_roles()
            assert undropped_role.startswith("rangegate_door_")
        finally:
            superuser.execute(f"ALTER ROLE {ADMIN_USER} CREATEROLE")
    with pytest.raises(StoreError):
        site.door_connection.run("SELECT 1 FROM rangegate.people")
    assert server.doors.list_doors() == server.doors.drop_removed_roles() == []


def test_standby_listed_first_in_url_is_skipped(cluster, server):
    with PostgresCluster(standby_of=cluster) as standby:
        url = f"postgresql://127.0.0.1:{standby.port},127.0.0.1:{cluster.port}/rangegate"
        with Server(url, ADMIN_CREDENTIAL) as primary:
            assert primary.people.save_enrollment("ada", b"face", IndexFeatures("v", b"s"), 1, None)
