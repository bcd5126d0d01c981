"""A streaming camera that fails while it keeps running, with a real daemon and `doctor`."""

import time

import pytest

from tests.support.cli import run_cli
from tests.support.daemon_process import STDIN_PLUGIN_DIRECTORY, DaemonProcess

pytestmark = pytest.mark.long

FAULTS = {
    "frozen": ("scanner_failed", "repeats one frame"),
    "no depth": ("scanner_failed", "no depth"),
    "black color": ("color_failed", "black"),
    "stalled color": ("color_failed", "stalled"),
    "hung": ("scanner_failed", "hung"),
}


@pytest.fixture
def fault_file(tmp_path):
    (path := tmp_path / "fault").write_text("")
    return path


@pytest.fixture
def config_path(fault_file):
    path = fault_file.with_name("door.toml")
    path.write_text(f"scanner = {{driver = 'faulty', options.fault_file = '{fault_file}'}}")
    return path


def test_each_fault_is_reported_reopens_the_camera_and_clears(
    exit_stack, state_directory, fault_file, config_path
):
    daemon = DaemonProcess.start_live(exit_stack, state_directory, config_path)
    assert next(daemon.iter_events())["state"] == "ready"
    for fault, (expected_code, expected_text) in FAULTS.items():
        open_count = fault_file.with_suffix(".opened").stat().st_size
        time.sleep(1)
        fault_file.write_text(fault)
        started_at = time.monotonic()
        status = daemon.wait_for_status(bool)
        assert time.monotonic() - started_at < 15
        assert status["problem_codes"] == [expected_code] and expected_text in status["problem"]
        fault_file.write_text("")
        daemon.wait_for_status(lambda problem: not problem)
        assert fault_file.with_suffix(".opened").stat().st_size == open_count + 1, fault


@pytest.mark.parametrize(("fault", "expected_level"), [("", "ok"), ("frozen", "problem")])
def test_doctor_checks_a_stream_without_a_daemon(
    state_directory, fault_file, config_path, monkeypatch, fault, expected_level
):
    fault_file.write_text(fault)
    monkeypatch.setenv("PYTHONPATH", str(STDIN_PLUGIN_DIRECTORY), prepend=":")
    options = "--config", config_path, "--state", state_directory, "--json"
    results = run_cli("doctor", *options, expected_status=int(bool(fault))).results
    assert [item["level"] for item in results if item["check"] == "scanner"] == [expected_level]
