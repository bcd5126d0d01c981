"""Three real daemons and a real PostgreSQL. The tests share the site, and run in order."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from rangegate.common.errors import SetupError
from rangegate.daemon.config import load_config
from rangegate.gallery.errors import RefusedError, StoreError
from rangegate.gallery.postgres.connection import PostgresConnection, build_connection_parameters
from rangegate.gallery.postgres.credential import Credential
from rangegate.gallery.repositories.templates import IndexFeatures
from rangegate.gallery.sqlite.store import Store
from tests.support.cli import run_cli
from tests.support.postgres_cluster import ADMIN_PASSWORD, ADMIN_USER
from tests.support.site import DOORS, Site
from tests.support.waiting import wait_until

MANUAL = (Path(__file__).parents[2] / "docs/guides/multi-door-sites.md").read_text()
BLOCKED_COUNT_QUERY = "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with ExitStack() as stack:
        site = Site(stack, tmp_path_factory.mktemp("site"))
        with site.cluster.connect_as_superuser() as server:
            server.execute("ALTER DATABASE rangegate SET log_statement = 'all'")
        yield site


@pytest.fixture
def make_frame(dataset, make_frames):
    """A function that returns a new frame of the person with the given index."""
    return lambda index: make_frames(dataset / f"enroll/p000{index}/view0.depth.png", 1)[0]


def test_documented_setup_creates_site_and_migrates_checkpoint(
    site, dataset, enrolled_state, monkeypatch
):
    monkeypatch.chdir(site.directory)
    monkeypatch.setenv("RANGEGATE_STATE", "nowhere")
    monkeypatch.setenv("PGPASSWORD", ADMIN_PASSWORD)
    shutil.copytree(dataset / "enroll/p0000", "scans/ada")
    shutil.copy(dataset / "camera.json", "scans")
    state_directory = shutil.copytree(enrolled_state, site.directory / "var/lib/rangegate/lobby")
    (site.directory / "etc/rangegate").mkdir(parents=True)
    with Store(state_directory) as store:
        for name in "p0000", "p0002":
            store.people.remove_person(name)
    (site.directory / "etc/rangegate/lobby.toml").write_text(site.server_setting)
    lines = re.findall(r"(?m)^rangegate (.*)", MANUAL.partition("## Administering")[0])
    *admin_commands, door_command = map(shlex.split, lines)
    for arguments in admin_commands:
        run_cli(*arguments)
    monkeypatch.setenv("RANGEGATE_ROOT", str(site.directory))
    for options, remedy in (
        ("--checkpoint lobby", "server move"),
        ("--config site.toml", "say which"),
    ):
        assert remedy in run_cli("remove", "p0001", *options.split(), expected_status=2).stderr
    run_cli(*door_command)
    monkeypatch.delenv("PGPASSWORD")
    monkeypatch.setenv("RANGEGATE_ROOT", "/nonexistent")
    state_directory.rename("lobby")
    os.rename("lobby.door", "lobby/door")

    for door in DOORS:
        site.configure_door(door, "recording.enabled = true")
    for door in DOORS[1:]:
        site.run_as_admin("server", "add-door", door, f"{door}/door")
    people = site.run_as_admin("people", "--json").results
    assert {person["person"]: person["checkpoints"] for person in people} == {
        "ada": "lobby",
        "p0001": "lobby",
    }
    assert "already" in site.run_at_door("lobby", "server", "move", expected_status=1).stderr
    site.start_doors(*DOORS)


def test_change_replicates_to_every_door_within_one_second(site, dataset, make_frame):
    assert site.present_scan(make_frame(1)) == ["p0001", "not_authorized", "not_authorized"]
    enroll_arguments = "enroll", "bea", dataset / "enroll/p0002"
    assert "--checkpoints" in site.run_as_admin(*enroll_arguments, expected_status=1).stderr
    process = site.run_as_admin(*enroll_arguments, "--checkpoints", "vualt", expected_status=1)
    assert "no door vualt" in process.stderr
    process = site.run_at_door("yard", *enroll_arguments, admin=False, expected_status=2)
    assert "--admin" in process.stderr
    site.run_at_door("yard", *enroll_arguments, "--checkpoints", "all")
    site.wait_for_sync(1)
    assert site.present_scan(make_frame(2)) == ["bea"] * 3
    site.run_at_door("vault", "rules", "bea", "--checkpoints", "vault, yard", "--card", 7)
    site.wait_for_sync(1)
    assert site.present_scan(make_frame(2)) == ["not_authorized", "bea", "bea"]


def test_replica_cannot_be_modified_locally(site):
    state_only_options = "--state", site.directory / "vault"  # and no --config
    assert "--admin" in run_cli("remove", "bea", *state_only_options, expected_status=2).stderr
    assert len(run_cli("people", *state_only_options, "--json").results) == 3
    with pytest.raises(RefusedError, match="on the server"):
        site.daemons["vault"].control.remove_person("bea")


def test_removal_erases_every_replica_including_offline_door(site, make_frame):
    byte_patterns = {}
    for door in DOORS:
        with site.open_store(door) as store:
            row_id = store.people.find_person("bea").row_id
            [byte_patterns[door]] = store.database.run(
                "SELECT sealed_key, substr(sealed, 9000, 32) FROM person_keys"
                " JOIN templates USING (person) WHERE person = ?",
                row_id,
            )
            assert store.database.run("SELECT 1 FROM recorded_people WHERE person = ?", row_id)

    def is_erased(door):
        on_disk = b"".join(
            file.read_bytes() for file in (site.directory / door).glob("gallery.db*")
        )
        return not any(pattern in on_disk for pattern in byte_patterns[door])

    site.stop_door("yard")
    site.run_as_admin("remove", "bea")
    site.wait_for_sync(1, DOORS[:2])
    assert not is_erased("yard")
    site.configure_door("yard", "server.max_staleness_h = 1")
    site.start_doors("yard")
    assert site.present_scan(make_frame(2)) == ["unknown"] * 3
    for door in DOORS:
        wait_until(lambda door=door: is_erased(door))
        with site.open_store(door) as store:
            assert not store.database.run("SELECT 1 FROM recorded_people WHERE person = ?", row_id)


def test_live_enrollment_requires_admin_credential(site, list_enrollment_scans, make_frame):
    enroll_arguments = "enroll-live", "cy", "--pause", 0, "--checkpoints", "all"
    process = site.run_at_door("vault", *enroll_arguments, admin=False, expected_status=2)
    assert "--admin" in process.stderr
    with ThreadPoolExecutor() as pool:
        future = pool.submit(site.run_at_door, "vault", *enroll_arguments)
        wait_until(lambda: future.done() or "enrolling" in site.get_problem("vault"))
        time.sleep(0.5)
        for view in list_enrollment_scans("p0002"):
            site.daemons["vault"].send_scan(view)
        future.result()
    site.wait_for_sync(1)
    assert site.present_scan(make_frame(2)) == ["cy"] * 3


def test_server_stores_no_plaintext_and_door_role_is_restricted(site):
    with site.open_server() as server:
        template = server.people.templates.read_template(server.people.find_person("ada").row_id)
    with site.cluster.connect_as_superuser() as superuser:
        superuser.execute("CHECKPOINT")
        [(database_oid,)] = superuser.execute(
            "SELECT oid FROM pg_database WHERE datname = 'rangegate'"
        )
    files = [
        *(site.cluster.data_directory / f"base/{database_oid}").iterdir(),
        site.cluster.log_path,
    ]
    stored_bytes = b"".join(file.read_bytes() for file in files)
    credential = Credential.read_file(site.directory / "vault/door")
    assert b"p0001" in stored_bytes
    for secret in template[200:232], credential.site_key, credential.password.encode():
        assert secret not in stored_bytes and secret.hex().encode() not in stored_bytes

    connection = PostgresConnection(site.cluster.url, credential)
    for statement in (
        "INSERT INTO people (revision, name) VALUES (999, 'eve')",
        "UPDATE people SET checkpoints = NULL",
        "UPDATE templates SET sealed = ''",
        "UPDATE meta SET revision = 0",
        "UPDATE door_audit SET person = NULL",
        "DELETE FROM door_audit",
        "TRUNCATE door_audit",
        "SELECT * FROM door_audit",
        "DELETE FROM audit",
        "INSERT INTO door_audit (role) VALUES ('another')",
    ):
        with pytest.raises(StoreError, match="permission denied"):
            connection.run(statement)
    connection.close()


def test_suspended_server_does_not_block_decisions(site, make_frame):
    site.cluster.send_signal(signal.SIGSTOP)
    try:
        assert site.present_scan(make_frame(2)) == ["cy"] * 3
        wait_until(lambda: "local copy" in site.get_problem("lobby"))
    finally:
        site.cluster.send_signal(signal.SIGCONT)
    wait_until(lambda: not any(map(site.get_problem, DOORS)))


def test_server_crash_during_writes_loses_nothing(site, make_frame):
    def enroll_eve():
        with site.open_server() as server:
            server.people.save_enrollment("eve", b"face", IndexFeatures("v", b"s"), 1, None)

    # The enrolment has written its person, and each door has begun to send a record.
    lock_connection = site.cluster.connect_as_superuser()
    lock_connection.execute("BEGIN; LOCK door_audit, signatures IN SHARE MODE")
    with ThreadPoolExecutor() as pool, site.cluster.connect_as_superuser() as monitor_connection:
        enrollment_future = pool.submit(enroll_eve)
        assert site.present_scan(make_frame(2)) == ["cy"] * 3
        wait_until(lambda: monitor_connection.execute(BLOCKED_COUNT_QUERY).fetchone() == (4,))
        site.cluster.kill()
        with pytest.raises(StoreError, match="lost the server"):
            enrollment_future.result()
    lock_connection.close()

    wait_until(lambda: all("local copy" in site.get_problem(door) for door in DOORS))
    assert site.present_scan(make_frame(2)) == ["cy"] * 3
    assert "nothing was changed" in site.run_as_admin("remove", "cy", expected_status=1).stderr

    # Two hours pass while two doors are off. One of them allows an hour.
    for door in "vault", "yard":
        site.daemons[door].process.kill()
        site.daemons[door].process.wait()
        with site.open_store(door) as store:
            backdated_sql = "strftime('%Y-%m-%dT%H:%M:%fZ', synced, '-2 hours')"
            store.database.run(f"UPDATE replica SET synced = {backdated_sql}")
            # Simulate a lost acknowledgment of records that the server has stored.
            store.database.run("UPDATE replica SET shipped = shipped - 2")
    site.start_doors("vault", "yard")
    assert site.present_scan(make_frame(2)) == ["cy", "cy", "out_of_sync"]
    assert "rejecting everybody" in site.get_problem("yard")

    site.cluster.start()
    wait_until(lambda: not any(map(site.get_problem, DOORS)))
    assert site.present_scan(make_frame(2)) == ["cy"] * 3
    with site.open_server() as server:
        assert [person.name for person in server.people.list_people()] == ["ada", "cy", "p0001"]
        assert server.audit.verify_chain().fault is None
        for door in DOORS:
            with site.open_store(door) as store:
                door_records = [
                    record._replace(salt=None, person_mac=None)
                    for record in store.audit.iter_records()
                ]
                assert store.audit.verify_chain().fault is None
            wait_until(
                lambda door=door, door_records=door_records: (
                    list(server.doors.open_audit_log(door).iter_records()) == door_records
                )
            )
    records = site.run_as_admin("audit", "--door", "yard", "--decision", "reject", "--json").results
    assert records[-1]["reason"] == "out_of_sync"


def test_stolen_door_erases_replica_and_site_key_rotates(site, make_frame):
    old_key = Credential.read_file(site.directory / "site.admin").site_key
    assert not site.run_as_admin("server", "remove-door", "yard", "--stolen").stderr
    assert Credential.read_file(site.directory / "site.admin").site_key != old_key
    wait_until(lambda: "removed from the site" in site.get_problem("yard"))
    with site.open_store("yard") as store:
        assert not store.people.list_people() and not store.database.run("SELECT 1 FROM templates")
    site.run_as_admin("rules", "cy", "--checkpoints", "lobby")
    site.wait_for_sync(10, DOORS[:2])
    assert site.present_scan(make_frame(2)) == ["cy", "not_authorized", "unknown"]
    site.run_as_admin("server", "tidy")
    with site.cluster.connect_as_superuser() as superuser:
        assert superuser.execute(
            "SELECT count(*) FROM pg_roles JOIN doors ON role = rolname"
        ).fetchone() == (2,)


def test_removed_door_is_refused_and_logs_contain_no_password(site):
    assert [door["name"] for door in site.run_as_admin("server", "doors", "--json").results] == [
        *DOORS[:2]
    ]
    findings = site.run_at_door("yard", "doctor", "--json", admin=False, expected_status=1).results
    assert [finding["level"] for finding in findings if finding["check"] == "server"] == ["problem"]
    for door in DOORS:
        site.stop_door(door)
        password = json.loads((site.directory / door / "door").read_text())["password"]
        assert password not in "".join(site.logs)


def test_replacement_door_inherits_name_and_people(site, make_frame):
    shutil.rmtree(site.directory / "lobby")
    site.configure_door("lobby")
    site.run_as_admin("server", "replace-door", "lobby", site.directory / "lobby/door")
    site.start_doors("lobby")
    site.wait_for_sync(10, ["lobby"])
    assert site.present_scan(make_frame(2), ["lobby"]) == ["cy"]
    assert site.run_as_admin("audit", "--door", "lobby", "--decision", "accept", "--json").results
    site.stop_door("lobby")


def test_remove_at_stopped_door_erases_replica_and_lists_leftovers(site):
    (site.directory / "lobby/damaged-gallery-1").touch()
    assert "damaged-gallery-1" in site.run_at_door("lobby", "remove", "cy").stdout
    process = site.run_at_door("lobby", "people", admin=False)
    assert "ada" in process.stdout and "cy" not in process.stdout
    assert "out of date" in process.stderr


def test_doctor_reports_credential_of_another_door(site):
    shutil.copy(site.directory / "vault/door", site.directory / "lobby/door")
    process = site.run_at_door("lobby", "doctor", admin=False, expected_status=1)
    assert "door vault's" in process.stdout


def test_remote_server_requires_verified_tls(site, tmp_path):
    """A loopback server that is addressed by host name counts as remote."""
    admin = Credential(ADMIN_USER, ADMIN_PASSWORD, bytes(32))
    for name in "server", "other":
        openssl_command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=db.test"
        files = "-keyout", tmp_path / f"{name}.key", "-out", tmp_path / f"{name}.crt"
        subprocess.run([*openssl_command.split(), *files], check=True, capture_output=True)

    def connect(host="db.test", authority="server"):
        query = f"hostaddr=127.0.0.1&sslrootcert={tmp_path / authority}.crt"
        PostgresConnection(
            f"postgresql://{host}:{site.cluster.port}/rangegate?{query}", admin
        ).close()

    with pytest.raises(StoreError, match="SSL"):
        connect()
    for name in "server.key", "server.crt":
        site.cluster.chown_to_server_user(shutil.copy(tmp_path / name, site.cluster.data_directory))
    with site.cluster.connect_as_superuser() as superuser:
        superuser.execute("ALTER SYSTEM SET ssl = on")
    site.cluster.kill()
    site.cluster.start()
    connect()
    for overrides, cause in (
        ({"host": "evil.test"}, "does not match"),
        ({"authority": "other"}, "verif"),
    ):
        with pytest.raises(StoreError, match=cause):
            connect(**overrides)
    with pytest.raises(SetupError, match="verify-full"):
        build_connection_parameters("postgresql://db.test/rangegate?sslmode=require", admin)


@pytest.mark.parametrize("url", ["postgresql://u:hush@h/d", "postgresql://h/d?password=hush"])
def test_password_in_url_is_refused_and_not_echoed(url, tmp_path):
    (tmp_path / "c.toml").write_text(f"server.url = '{url}'")
    with pytest.raises(SetupError, match="no password") as error_info:
        load_config(tmp_path / "c.toml")
    assert "hush" not in str(error_info.value)
