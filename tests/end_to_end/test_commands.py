"""The basic commands, each run as a subprocess."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from rangegate.gallery.administration import Administration
from rangegate.gallery.errors import RefusedError
from rangegate.gallery.sqlite.store import Store
from tests.support.cli import run_cli
from tests.support.recognizers import BASELINE_RECOGNIZER


def get_view_counts(state_directory):
    with Store(state_directory) as store:
        return {person.name: person.views for person in store.people.list_people()}


def test_reenrollment_requires_same_face_or_replace(dataset, state_directory):
    mated_scan = dataset / "probe/p0000/neutral-front.depth.png"
    non_mated_scan = dataset / "enroll/p0001/view0.depth.png"
    run_cli("enroll", "p0000", mated_scan, "--state", state_directory)
    process = run_cli(
        "enroll", "p0000", non_mated_scan, "--state", state_directory, expected_status=1
    )
    assert "--replace" in process.stderr
    assert get_view_counts(state_directory)["p0000"] == 6
    replace_arguments = ["enroll", "p0000", non_mated_scan, "--replace", "--state", state_directory]
    assert "already enrolled as p0001" in run_cli(*replace_arguments, expected_status=1).stderr
    run_cli(*replace_arguments, "--twin")
    assert get_view_counts(state_directory)["p0000"] == 1


def test_duplicate_enrollment_is_refused(dataset, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/camera.json").symlink_to(dataset / "camera.json")
    for name, directory in (
        ("ada", "enroll/p0000"),
        ("bea", "enroll/p0001"),
        ("eve", "enroll/p0000"),
    ):
        (tmp_path / "in" / name).symlink_to(dataset / directory)
    state_directory = tmp_path / "state"
    process = run_cli(
        "enroll", "--from", tmp_path / "in", "--state", state_directory, expected_status=1
    )
    assert "eve was not enrolled: this face is already enrolled as ada" in process.stderr
    later_scans = [str(dataset / "probe/p0000/neutral-front.depth.png")]
    with Store(state_directory) as store:
        with pytest.raises(RefusedError, match=r"as ada.*--twin"):
            Administration(store, "olga").enrol("eve", later_scans, BASELINE_RECOGNIZER)
        Administration(store, "olga").enrol("ada", later_scans, BASELINE_RECOGNIZER, replace=True)
    assert get_view_counts(state_directory) == {"ada": 1, "bea": 5}


def test_batch_enrollment_continues_after_bad_directory(dataset, empty_scan, tmp_path):
    name = "[bold]Zoë 李'; --"
    (tmp_path / "in/a").mkdir(parents=True)
    (tmp_path / "in/camera.json").symlink_to(dataset / "camera.json")
    (tmp_path / "in/a/wall.depth.png").symlink_to(empty_scan)
    (tmp_path / "in" / name).symlink_to(dataset / "enroll/p0000")
    state_directory = tmp_path / "state"
    process = run_cli(
        "enroll", "--from", tmp_path / "in", "--state", state_directory, expected_status=1
    )
    assert str(state_directory) in process.stderr
    assert "a/wall.depth.png" in process.stderr
    assert name in run_cli("people", "--state", state_directory).stdout
    people = run_cli("people", "--state", state_directory, "--json").results
    assert [row["person"] for row in people] == [name]


def test_claim_accepts_only_claimed_subject(dataset, state_directory):
    directories = [dataset / "probe/p0000", dataset / "probe/p0001", dataset / "absent"]
    process = run_cli(
        "identify",
        *directories,
        "--claim",
        "p0000",
        "--state",
        state_directory,
        "--json",
        expected_status=1,
    )
    assert {result["person"] for result in process.results[:6]} - {None} == {"p0000"}
    assert {result["decision"] for result in process.results[6:]} == {"reject"}
    assert process.results[-1]["reason"] == "unreadable"


def test_outdated_index_features_are_rebuilt(state_directory, accepted_probes):
    scan, person = accepted_probes[0]
    with Store(state_directory) as store:
        store.database.run("UPDATE signatures SET version = 'old'")
        [result] = run_cli("identify", scan, "--state", state_directory, "--json").results
        assert result["person"] == result["candidates"][0]["person"] == person
        assert store.database.run("SELECT person FROM signatures WHERE version = 'old'") == []


def test_inspect_reports_landmarks_and_draws_sheet(dataset, empty_scan, tmp_path):
    scan, sheet_path = dataset / "enroll/p0000/view0.depth.png", tmp_path / "sheet.png"
    face_result, empty_result = run_cli(
        "inspect", scan, empty_scan, "-o", sheet_path, "--json"
    ).results
    assert (face_result["face"], empty_result["face"]) == (True, False)
    assert (
        face_result["anchors"]["right_eye_outer"][0] < face_result["anchors"]["left_eye_outer"][0]
    )
    assert (np.asarray(Image.open(sheet_path)) == (255, 59, 48)).all(axis=-1).any()  # the nose mark


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["people"], "no gallery"),
        (["remove", "ada"], "no gallery"),
        (["identify", "scan.abs"], "no gallery"),
        (["enroll", "ada"], "PERSON SCAN"),
        (["run"], "no scanner"),
        (["run", "--config", "absent.toml"], "absent.toml"),
    ],
)
def test_wrong_usage_exits_2_and_creates_nothing(tmp_path, arguments, message):
    assert message in run_cli(*arguments, "--state", tmp_path / "new", expected_status=2).stderr
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("modules", "forbidden_module"),
    [
        ("rangegate.cli.main, rangegate.gallery.sqlite.store, rangegate.daemon.client", "numpy"),
        ("rangegate.cli.main, rangegate.daemon.service", "rangegate.lab"),
    ],
)
def test_entry_modules_avoid_heavy_imports(modules, forbidden_module):
    program = f"import sys, {modules}; sys.exit({forbidden_module!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_demo_accepts_enrolled_people_and_leaves_no_state(tmp_path):
    output = run_cli("demo", "--state", tmp_path / "new").stdout
    assert "ACCEPT  ada" in output
    assert "0 of 12 scans of strangers. Mistaken identities: 0." in output
    assert not (tmp_path / "new").exists()
