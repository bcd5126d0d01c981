"""Files, disks, ports and caches that fail, through the real commands."""

import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest

from rangegate.daemon.client import Control, NoAnswerError
from rangegate.drivers.formats import read_scan
from tests.support.cli import run_cli
from tests.support.daemon_process import DaemonProcess

KERNEL_PROGRAM = (
    "from rangegate.drivers.formats.text_parsing import extract_keyword_lines;"
    "print(extract_keyword_lines(b'v', b'v 1'))"
)


def test_corrupt_template_affects_one_person_and_doctor_reports_it(state_directory, frontal_scans):
    with closing(sqlite3.connect(state_directory / "gallery.db")) as database, database:
        database.execute("UPDATE templates SET sealed = zeroblob(99) WHERE person = 1")
    results = run_cli("identify", *frontal_scans, "--state", state_directory, "--json").results
    assert [result["person"] or result["reason"] for result in results] == ["unknown", "p0002"]
    process = run_cli("doctor", "--state", state_directory, expected_status=1)
    assert "template: p0000\n" in process.stdout


def test_timed_out_requests_never_run(start_daemon, state_directory, frontal_scans, make_frames):
    daemon, (first, second) = (
        start_daemon("scanner.trigger = 'request'"),
        make_frames(frontal_scans[0], 2),
    )
    short_timeout_client = Control(f"ipc://{state_directory}/control.sock", timeout_s=0.2)
    daemon.control.trigger_scan()
    with closing(sqlite3.connect(state_directory / "gallery.db")) as database:
        database.execute("BEGIN IMMEDIATE")
        daemon.send_scan(first)  # its decision now waits for the lock
        time.sleep(0.5)
        for send_request in (
            short_timeout_client.trigger_scan,
            lambda: short_timeout_client.present(card=7),
            lambda: short_timeout_client.remove_person("p0000"),
        ):
            with pytest.raises(NoAnswerError):
                send_request()
    assert next(daemon.iter_decisions())["person"] == "p0000"
    time.sleep(0.3)
    daemon.send_scan(second)
    time.sleep(0.4)
    expected_status = daemon.control.status()
    assert (expected_status.seq, expected_status.people) == (1, 3)


def encode_padded_pcd(scan):
    """Encode `scan` in the padded layout of PCL's PointXYZRGB."""
    points = np.zeros((int(scan.valid.sum()), 8), "<f4")
    points[:, :3] = scan.points[scan.valid] / 1000
    points.view(np.uint8)[:, 16:19] = scan.color[scan.valid][:, ::-1]
    header = (
        "FIELDS x y z _ rgb _\nSIZE 4 4 4 1 4 1\nTYPE F F F U F U\nCOUNT 1 1 1 4 1 12\n"
        f"WIDTH {len(points)}\nHEIGHT 1\nPOINTS {len(points)}\nDATA binary\n"
    )
    return header.encode() + points.tobytes()


def test_directory_driver_survives_oversized_file_and_decoder_crash(
    exit_stack, state_directory, frontal_scans
):
    (inbox := state_directory / "inbox").mkdir()
    (state_directory / "door.toml").write_text(
        f"events.expiry_s = 10\nscanner = {{driver = 'folder', options.folder = '{inbox}'}}"
    )
    daemon = DaemonProcess.start_live(exit_stack, state_directory, state_directory / "door.toml")
    next(daemon.iter_events())

    def submit_file(name, content):
        (inbox / ".draft").write_bytes(content)
        (inbox / ".draft").replace(inbox / name)
        event = next(daemon.iter_decisions())
        return event["person"] or event["reason"]

    assert submit_file("a.pcd", encode_padded_pcd(read_scan(frontal_scans[0]))) == "p0000"
    with (inbox / "huge.xyz").open("wb") as huge_file:
        huge_file.truncate(200_000_000)
    pid = daemon.process.pid
    [reader_pid] = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    os.kill(int(reader_pid), signal.SIGABRT)  # simulates a decoder crash
    outcomes = {
        submit_file("b.pcd", encode_padded_pcd(read_scan(frontal_scans[1]))),
        next(daemon.iter_decisions())["reason"],
    }
    assert outcomes == {"p0002", "unreadable"}


def test_transient_errors_exit_1_and_configuration_errors_exit_2(
    state_directory, empty_scan, tmp_path
):
    def run_replay(settings, expected_status, *extra_arguments, state_directory=state_directory):
        (tmp_path / "door.toml").write_text(settings)
        options = "--state", state_directory, "--config", tmp_path / "door.toml"
        return run_cli(
            "run",
            "--replay",
            empty_scan,
            *options,
            *extra_arguments,
            expected_status=expected_status,
        ).stderr

    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        address = f"127.0.0.1:{occupied_socket.getsockname()[1]}"
        assert "in use" in run_replay("", 1, "--publish", f"tcp://{address}")
        assert "in use" in run_replay(f"metrics.listen = '{address}'", 1)
    (tmp_path / "unmounted").symlink_to(tmp_path / "disk")
    assert "cannot create" in run_replay("", 1, state_directory=tmp_path / "unmounted")
    assert "not allowed" in run_replay("", 2, "--publish", "tcp://0.0.0.0:1")


def test_truncated_or_unwritable_kernel_cache_recompiles(state_directory, tmp_path):
    def run_kernel(**environment):
        command = [sys.executable, "-c", KERNEL_PROGRAM]
        return subprocess.check_output(command, env=os.environ | environment, text=True)

    writable_cache = {"NUMBA_CACHE_DIR": str(tmp_path)}
    expected_output = run_kernel(**writable_cache)
    for file in (files := list(tmp_path.rglob("*.nb?"))):
        file.write_bytes(b"")
    assert run_kernel(**writable_cache) == expected_output
    assert files and all(file.stat().st_size for file in files)
    unwritable_cache = {
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "NUMBA_CACHE_DIR": "/proc/x",
    }
    assert run_kernel(**unwritable_cache) == expected_output
    findings = run_cli("doctor", "--state", state_directory, "--json", **unwritable_cache).results
    assert [finding["level"] for finding in findings if finding["check"] == "cache"] == ["warning"]


@pytest.fixture
def small_disk(tmp_path, exit_stack):
    """An empty file system of 2 MB."""
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m,mode=700", "x", disk]).returncode:
        pytest.skip("no tmpfs can be mounted")
    exit_stack.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
    return disk


@pytest.mark.parametrize("crashed", [False, True])
@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_backup_reads_from_unwritable_disk(state_directory, small_disk, tmp_path, fault, crashed):
    with closing(sqlite3.connect(state_directory / "gallery.db")) as database:
        database.execute("SELECT 1 FROM people").fetchall()  # an open reader keeps the WAL
        run_cli("rules", "p0000", "--card", 7, "--state", state_directory)
        assert (state_directory / "gallery.db-wal").stat().st_size
        if not crashed:  # otherwise the commit is only in the WAL
            database.close()
        for file in state_directory.iterdir():
            if file.name != "gallery.db-shm":
                shutil.copy(file, small_disk)
    if fault == "full":
        with suppress(OSError):
            (small_disk / "filler").write_bytes(bytes(2 << 20))
    else:
        subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    run_cli("backup", tmp_path / "backup", "--state", small_disk)
    run_cli(
        "restore",
        tmp_path / "backup",
        "--state",
        tmp_path / "new",
        "--key",
        state_directory / "key",
    )
    restored = run_cli("people", "--json", "--state", tmp_path / "new").results
    assert [person["card"] for person in restored] == [7, None, None]
    if crashed:
        findings = run_cli("doctor", "--json", "--state", small_disk, expected_status=1).results
        assert [finding["check"] for finding in findings if finding["level"] == "problem"] == [
            "disk"
        ]


def test_output_survives_a_latin_1_locale(state_directory):
    run_cli("rules", "p0000", "--rename", "李明", "--state", state_directory)
    latin_1_environment = {"PYTHONIOENCODING": "latin-1"}
    process = run_cli("roster", "export", "--state", state_directory, **latin_1_environment)
    assert "李明" in process.stdout
    process = run_cli("people", "--json", "--state", state_directory, **latin_1_environment)
    assert process.results[-1]["person"] == "李明"
    process = run_cli("people", "--state", state_directory, **latin_1_environment)
    assert "\\u674e\\u660e" in process.stdout


def test_rules_reports_missing_consent(state_directory):
    output = run_cli("rules", "p0000", "--state", state_directory).stdout
    assert "consent       none given" in output and "recorded" not in output


def test_repeated_or_conflicting_option_is_refused(state_directory):
    for arguments in (
        ["audit", "--person", "p0000", "--person", "p0001"],
        ["rules", "p0000", "--disable", "--enable"],
    ):
        process = run_cli(*arguments, "--state", state_directory, expected_status=2)
        assert "only once" in process.stderr
