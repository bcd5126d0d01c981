"""The daemon on the replay driver."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from rangegate.gallery.sqlite.store import Store
from tests.support.cli import CLI_COMMAND, run_cli


def get_decision_fields(results):
    keys = ("scan", "decision", "person", "reason", "stage", "hint")
    return [[result[key] for key in keys] for result in results]


def assert_error_rates(events, enrolled_names):
    """Require no false accept, and the acceptance of at least half of the mated scans."""
    truth = [(Path(event["scan"]).parent.name, event["person"]) for event in events]
    assert all(person in (None, name) for name, person in truth)
    genuine = [person == name for name, person in truth if name in enrolled_names]
    assert sum(genuine) >= len(genuine) / 2


def test_replay_events_match_identify_and_audit_log(
    start_replay, dataset, state_directory, identify_results
):
    daemon = start_replay(dataset / "probe")
    events = list(daemon.iter_decisions())
    assert daemon.process.wait(10) == 0
    assert get_decision_fields(events) == get_decision_fields(identify_results)
    assert [event["seq"] for event in events] == list(range(1, 25))
    assert_error_rates(events, {"p0000", "p0001", "p0002"})
    assert {event["source"] for event in events} == {"replay"}
    assert not {"candidates", "score"} & events[0].keys()
    assert daemon.statuses[-1]["seq"] == 24
    with Store(state_directory) as store:
        audit_rows = store.database.run("SELECT detail FROM audit WHERE seq ORDER BY id")
    assert [json.loads(detail) for (detail,) in audit_rows] == events


def test_replay_survives_bad_files_and_scanner_faults(
    start_replay, dataset, accepted_probes, tmp_path
):
    scan, person = accepted_probes[0]
    shutil.copy(dataset / "camera.json", tmp_path)
    (tmp_path / "1.depth.png").write_bytes(Path(scan).read_bytes()[:2000])
    for part in Path(scan).parent.glob(Path(scan).name.replace("depth.png", "*")):
        shutil.copy(part, tmp_path / f"2{''.join(part.suffixes)}")
    # The live endpoint is set, to show that replay does not bind it.
    (tmp_path / "c.toml").write_text(
        f"events.publish = 'ipc://{tmp_path}/live'\n"
        "[scanner]\ndriver = 'replay'\noptions.faults = {2 = 'unplugged'}"
    )
    daemon = start_replay(tmp_path, "--config", tmp_path / "c.toml")
    outcomes = [(event["reason"], event["person"]) for event in daemon.iter_decisions()]
    assert outcomes == [("unreadable", None), ("match", person)]
    assert daemon.process.wait(10) == 1
    assert "scanner: device not found" in [status["problem"] for status in daemon.statuses]
    [line] = [line for line in daemon.log if line["event"] == "unreadable scan"]
    assert line["scan"].endswith("1.depth.png")
    assert "truncated" in line["cause"]
    assert not (tmp_path / "live").exists()


def test_watch_prints_decisions(exit_stack, dataset, state_directory, identify_results):
    command = [*CLI_COMMAND, "run", "--replay", dataset / "probe/p0000"]
    command += ["--state", state_directory, "--fast", "--wait-for-subscriber"]
    exit_stack.callback(exit_stack.enter_context(subprocess.Popen(command)).kill)
    watch_process = run_cli("watch", "--replay", "--count", 6, "--state", state_directory, "--json")
    assert get_decision_fields(watch_process.results) == get_decision_fields(identify_results[:6])


@pytest.mark.long
def test_replay_matches_identify_on_900_simulated_probes(start_replay, data, tmp_path_factory):
    directory, state_directory = data / "sets/vivid-sim", tmp_path_factory.mktemp("vivid")
    people = run_cli(
        "enroll", "--from", directory / "enroll", "--state", state_directory, "--json"
    ).results
    daemon = start_replay(directory / "probe", state_directory=state_directory)
    identify_results = run_cli(
        "identify", directory / "probe", "--state", state_directory, "--json"
    ).results
    events = list(daemon.iter_decisions())
    assert [event["seq"] for event in events] == list(range(1, 901))
    assert get_decision_fields(events) == get_decision_fields(identify_results)
    assert_error_rates(events, {person["person"] for person in people})
