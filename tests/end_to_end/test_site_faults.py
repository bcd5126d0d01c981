"""A site's door and server through the real commands: moves, restored dumps, old formats."""

import json
import shutil
import time
from pathlib import Path

import pytest

from rangegate.gallery.postgres.credential import Credential
from tests.support.cli import run_cli
from tests.support.daemon_process import DaemonProcess
from tests.support.postgres_cluster import ADMIN_PASSWORD, ADMIN_USER, PostgresCluster
from tests.support.waiting import wait_until

FORMAT_2 = Path(__file__).parents[1] / "fixtures/format2"
FORMAT_3 = FORMAT_2.with_name("format3")


@pytest.fixture(scope="module")
def cluster():
    with PostgresCluster() as cluster:
        yield cluster


@pytest.fixture
def run_at_door(cluster, state_directory):
    cluster.drop_schema()
    (state_directory / "lobby.toml").write_text(
        f"checkpoint = 'lobby'\nserver.url = '{cluster.url}'\nscanner.driver = 'stdin'\n"
        "events.expiry_s = 10\nthrottle.failures = 99"
    )

    def run_at_door(*arguments, admin=True, **options):
        location_options = "--state", state_directory, "--config", state_directory / "lobby.toml"
        credential = ("--admin", state_directory / "site.admin") if admin else ()
        return run_cli(*arguments, *location_options, *credential, **options)

    return run_at_door


@pytest.fixture
def start_door(exit_stack, state_directory):
    def start_door():
        daemon = DaemonProcess.start_live(
            exit_stack, state_directory, state_directory / "lobby.toml"
        )
        next(daemon.iter_events())
        return daemon

    return start_door


def join_site(run_at_door, state_directory):
    init_arguments = "server", "init", state_directory / "site.admin", "--user", ADMIN_USER
    run_at_door(*init_arguments, admin=False, PGPASSWORD=ADMIN_PASSWORD)
    run_at_door("server", "add-door", "lobby", state_directory / "door")
    run_at_door("server", "move")


def test_restored_server_dump_does_not_restore_access(
    run_at_door, start_door, cluster, state_directory, dataset, make_frames, clock
):
    def identify_everyone():
        frames = (
            make_frames(dataset / f"enroll/p000{index}/view0.depth.png", 1)[0] for index in range(3)
        )
        return [event["person"] or event["reason"] for event in map(daemon.present_scan, frames)]

    join_site(run_at_door, state_directory)
    run_at_door("rules", "p0002", "--retain-until", "2090-01-01")
    assert len(run_at_door("people", "--json", **clock.set_time(year=2099)).results) == 3
    run_at_door("server", "tidy", expected_status=1, **clock.environment)
    daemon, dump = start_door(), cluster.dump_database()
    assert "lobby" not in run_at_door("remove", "p0000").stderr
    run_at_door("rules", "p0001", "--disable")
    assert identify_everyone() == ["unknown", "not_authorized", "p0002"]

    cluster.restore_dump(dump)
    daemon.wait_for_status(lambda problem: "lost changes" in problem)
    doors = run_at_door("server", "doors", "--json", expected_status=1).results
    assert [door["state"] for door in doors] == ["diverged"]
    assert "door lobby lacks" in run_at_door("rules", "p0002", "--disable").stderr
    time.sleep(0.2)
    assert identify_everyone() == ["unknown", "not_authorized", "out_of_sync"]
    run_at_door("rules", "p0001", "--card", 7)  # harmless, but made without the lost suspension

    daemon.process.terminate()
    assert daemon.process.wait(10) == 0
    output = run_at_door("server", "resync").stdout
    assert "p0000 had been removed" in output and "p0001 was changed both" in output
    people = run_at_door("people", "--json").results
    assert [(person["person"], person["enabled"]) for person in people] == [
        ("p0001", False),
        ("p0002", False),
    ]

    run_at_door("server", "add-door", "yard", state_directory / "yard")
    records = run_at_door("audit", "--door", "lobby", "--door", "yard", "--json").results
    assert {record["door"] for record in records} == {"lobby"}


def test_move_preserves_people_with_sparse_row_ids(run_at_door, state_directory):
    """The backup has the row ids 1 and 4, and the id 2 was never assigned."""
    for file in state_directory.glob("[gk]*"):
        file.unlink()
    key = FORMAT_2 / "state/key"
    run_cli("restore", FORMAT_2 / "backup", "--key", key, "--state", state_directory)
    run_at_door("clock", "--confirm")
    join_site(run_at_door, state_directory)
    scan = FORMAT_2 / "neutral-front.depth.png"
    assert run_at_door("identify", scan, "--json", admin=False).results[0]["person"] == "p0002"
    assert "lobby" in run_at_door("remove", "p0002").stderr  # whose daemon is not running


@pytest.mark.parametrize("first_client", ["door", "administrator"])
def test_format_2_server_upgrades_and_corrupt_replica_recovers(
    run_at_door, start_door, cluster, state_directory, first_client
):
    for file in *(FORMAT_2 / "door").iterdir(), FORMAT_2 / "site.admin":
        shutil.copyfile(file, state_directory / file.name)
        (state_directory / file.name).chmod(0o600)
    credential = json.loads((state_directory / "door").read_text())
    with cluster.connect_as_superuser() as superuser:
        superuser.execute(f"DROP ROLE IF EXISTS {credential['user']}")
        superuser.execute(
            f"CREATE ROLE {credential['user']} LOGIN PASSWORD '{credential['password']}'"
        )
    cluster.restore_dump((FORMAT_2 / "server.sql").read_text())
    if first_client == "administrator":
        run_at_door("server", "doors", expected_status=1)  # the door is offline
    run_at_door("clock", "--confirm")  # however long ago the fixture was written
    daemon = start_door()
    if first_client == "door":
        daemon.wait_for_status(lambda problem: "server's format is 1" in problem)
        run_at_door("people")
        daemon.wait_for_status(lambda problem: not problem)
    event = daemon.present_scan(FORMAT_2 / "neutral-front.depth.png")
    assert (event["person"], event["card"]) == ("p0002", 45678)

    people = run_at_door("people", "--json").results
    assert [(person["person"], person["views"]) for person in people] == [
        ("p0000", 5),
        ("p0002", 5),
    ]
    run_at_door("audit", "--server", "--verify")
    assert len(run_at_door("audit", "--door", "lobby", "--kind", "decision", "--json").results) >= 4
    run_at_door("rules", "p0002", "--disable")
    wait_until(lambda: run_at_door("server", "doors", "--json").results[0]["state"] == "in step")


def test_format_2_state_and_backup_upgrade(tmp_path):
    def list_people(state_directory):
        rows = run_cli("people", "--json", "--state", state_directory).results
        return [
            (row["person"], row["enabled"], row["card"], row["consent"]["reference"])
            for row in rows
        ]

    old_state = shutil.copytree(FORMAT_2 / "state", tmp_path / "old")
    expected_people = [("p0000", True, None, "form 7"), ("p0002", True, 45678, None)]
    assert list_people(old_state) == expected_people[:1]
    process = run_cli("restore", FORMAT_2 / "backup", "--state", old_state)
    assert "wrong clock, and is back" in process.stdout
    run_cli("restore", FORMAT_2 / "backup", "--state", tmp_path / "new", "--key", old_state / "key")
    for state_directory in old_state, tmp_path / "new":
        assert list_people(state_directory) == expected_people
        run_cli("audit", "--verify", "--state", state_directory)
        assert "guard" in run_cli("clients", "list", "--state", state_directory).stdout
    run_cli("clock", "--confirm", "--state", old_state)
    scan_paths = (
        FORMAT_2.parent / "format1/neutral-left.depth.png",
        FORMAT_2 / "neutral-front.depth.png",
    )
    results = run_cli("identify", *scan_paths, "--json", "--state", old_state).results
    assert [result["person"] for result in results] == ["p0000", "p0002"]


def test_stolen_door_stays_revoked_after_interruption_and_restore(
    run_at_door, cluster, state_directory
):
    def get_site_key():
        return json.loads((state_directory / "site.admin").read_text())["site_key"]

    join_site(run_at_door, state_directory)
    run_at_door("server", "add-door", "yard", state_directory / "yard")
    dump, stolen_key = cluster.dump_database(), get_site_key()
    # A directory at the path of the retired key's file stops the command after the removal.
    fingerprint = Credential.read_file(state_directory / "site.admin").key.fingerprint
    (obstacle := state_directory / f"site.admin.retired-{fingerprint}").mkdir()
    run_at_door("server", "remove-door", "yard", "--stolen", expected_status=1)
    process = run_at_door("server", "doors", expected_status=1)
    assert "stolen door has the site's key" in process.stderr
    obstacle.rmdir()
    run_at_door("server", "remove-door", "yard", "--stolen")
    assert (current_key := get_site_key()) != stolen_key

    cluster.restore_dump(dump)
    assert "restore-key" in run_at_door("add", "Newcomer", expected_status=2).stderr
    assert "current key again" in run_at_door("server", "resync").stdout
    doors = run_at_door("server", "doors", "--json", expected_status=1)
    assert ([door["name"] for door in doors.results], doors.stderr) == (["lobby"], "")
    assert get_site_key() == current_key
    assert len(run_at_door("people", "--json").results) == 3
    assert "already" in run_at_door("server", "restore-key").stdout


def test_upgraded_gallery_erases_no_record_until_its_retention_is_known(tmp_path, clock):
    options = "--state", shutil.copytree(FORMAT_3 / "state", tmp_path / "state")
    future_environment = clock.set_time(year=2050)
    run_cli("clock", "--confirm", *options, **future_environment)
    process = run_cli("tidy", *options, **future_environment)
    assert "audit records erased: 0" in process.stdout and "--audit-days" in process.stderr
    assert "as recorded" in run_cli("recordings", "--replay", *options).stdout
    scan = FORMAT_3 / "neutral-front.depth.png"
    assert run_cli("identify", scan, "--json", *options).results[0]["person"] == "Ada King"
    decisions = run_cli("audit", "--person", "ada", "--decision", "accept", "--json", *options)
    assert [record["person"] for record in decisions.results] == ["ada", "Ada King", "Ada King"]
    run_cli("settings", "--audit-days", 365, *options, **future_environment)
    assert "audit records erased: 0" not in run_cli("tidy", *options, **future_environment).stdout
