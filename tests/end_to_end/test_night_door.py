"""A live door with an infrared camera: recordings, template updates and the attack alarm."""

import io
import shutil
import sqlite3
import zipfile
from contextlib import closing

import msgspec
import numpy as np
import pytest
from PIL import Image

from rangegate.daemon.pipeline.recording import RecordedAttempt
from rangegate.drivers.formats import read_scan
from rangegate.gallery.location import Location
from rangegate.gallery.sqlite.store import Store
from tests.support.cli import run_cli
from tests.support.console_process import ConsoleProcess
from tests.support.presentation_attacks import simulate_printed_mask
from tests.support.recognizers import BASELINE_RECOGNIZER


@pytest.fixture(scope="module")
def night_scans(tmp_path_factory):
    """A simulated dataset with infrared and no color."""
    directory = tmp_path_factory.mktemp("night")
    run_cli("simulate", directory, "--people", 2, "--strangers", 3, "--infrared", "--seed", 3)
    for path in directory.rglob("*.color.jpg"):
        path.unlink()
    return directory


@pytest.fixture(scope="module")
def night_state(night_scans, models, tmp_path_factory):
    directory = tmp_path_factory.mktemp("enrolled")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RANGEGATE_MODELS", str(models))
        for name in "p0000", "p0001":
            run_cli(
                "enroll", name, night_scans / f"enroll/{name}/view0.depth.png", "--state", directory
            )
    return directory


@pytest.fixture
def state_directory(night_state, models, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("RANGEGATE_MODELS", str(models))
    return shutil.copytree(night_state, tmp_path_factory.mktemp("s"), dirs_exist_ok=True)


def read_audit_records(state_directory, kind):
    with Store(state_directory) as store:
        return list(store.audit.iter_records(kind=kind))


def count_stored_updates(state_directory):
    with closing(sqlite3.connect(state_directory / "gallery.db")) as database:
        return database.execute("SELECT count(sealed) FROM template_updates").fetchone()[0]


def present_view(daemon, night_scans, view):
    """Return the accepted name, once the daemon has also finished any template update."""
    decision = daemon.present_scan(night_scans / f"enroll/{view}.depth.png")
    daemon.control.status()
    return decision["person"]


def test_door_adds_a_view_which_can_be_reset_and_is_erased(
    start_daemon, night_scans, state_directory
):
    def get_score():
        scan_path = night_scans / "enroll/p0000/view3.depth.png"
        [result] = run_cli("identify", scan_path, "--state", state_directory, "--json").results
        return result["candidates"][0]["score"]

    daemon, original_score = start_daemon(), get_score()
    assert present_view(daemon, night_scans, "p0000/view1") == "p0000"
    assert present_view(daemon, night_scans, "p0000/view2") == "p0000"  # within the hour
    [record] = read_audit_records(state_directory, "template_update")
    assert '"pose"' in record.detail
    assert get_score() > original_score

    process = run_cli("reset-views", "p0000", "--state", state_directory, "--json")
    assert process.results == [{"reset": 1}]
    assert get_score() == original_score
    assert len(read_audit_records(state_directory, "template_reset")) == 1
    assert run_cli("reset-views", "--all", "--state", state_directory, "--json").results == [
        {"reset": 0}
    ]

    daemon.present_scan(night_scans / "probe/p0000/neutral-right.depth.png")
    present_view(daemon, night_scans, "p0001/view2")
    assert count_stored_updates(state_directory) == 2
    run_cli(
        "enroll", "p0001", night_scans / "enroll/p0001/view1.depth.png", "--state", state_directory
    )
    assert count_stored_updates(state_directory) == 1
    run_cli("remove", "p0000", "--state", state_directory)
    assert count_stored_updates(state_directory) == 0
    run_cli("audit", "--verify", "--state", state_directory)


def test_console_discloses_added_views_and_warns_of_excluded_ones(
    start_daemon, exit_stack, night_scans, state_directory
):
    daemon = start_daemon()
    console = ConsoleProcess(exit_stack, ["--state", state_directory], Location(state_directory))
    console.wait_for_doors()

    def list_disclosed_files(person):
        response = console.send_request("GET", "disclosure", params={"person": person})
        with zipfile.ZipFile(io.BytesIO(response.content)) as archive:
            assert b"MISSING" not in archive.read("README.txt")
            return set(archive.namelist())

    assert present_view(daemon, night_scans, "p0000/view1") == "p0000"
    added_files = {"added-views/lobby/face.ply", "added-views/lobby/infrared-2.jpg"}
    assert added_files < list_disclosed_files("p0000")
    assert not added_files & list_disclosed_files("p0001")

    paths = [*night_scans.glob("enroll/p0001/view1.*"), night_scans / "camera.json"]
    files = [("files", (path.name, path.read_bytes())) for path in paths]
    wall = io.BytesIO()
    Image.fromarray(np.full((240, 320), 12000, np.uint16)).save(wall, "PNG")
    files.append(("files", ("wall.depth.png", wall.getvalue())))
    form = {"person": "p0001", "consent": "form 1"}
    result = console.send_request("POST", "scans", data=form, files=files).json()
    assert result["person"]["views"] == 2
    assert result["warnings"][0].startswith("wall.depth.png was left out: ")


def test_updates_can_be_switched_off_and_infrared_is_recorded(
    start_daemon, night_scans, state_directory
):
    daemon = start_daemon("template_updates.enabled = false\nrecording.enabled = true")
    assert present_view(daemon, night_scans, "p0000/view1") == "p0000"
    assert count_stored_updates(state_directory) == 0
    with Store(state_directory) as store:
        [recording] = store.recordings.list_recordings()
        frame = store.recordings.read_last_frame(recording.id)
    recorded_scan = msgspec.msgpack.decode(frame, type=RecordedAttempt).to_frame().scan
    expected = read_scan(night_scans / "enroll/p0000/view1.depth.png").infrared
    assert np.array_equal(recorded_scan.infrared, expected)


def test_repeated_printed_masks_raise_the_alarm(
    start_daemon, night_scans, state_directory, tmp_path
):
    def locate_face(path):
        return BASELINE_RECOGNIZER.locate_faces(read_scan(path))[0]

    daemon = start_daemon()
    victim = locate_face(night_scans / "enroll/p0000/view0.depth.png")
    shutil.copy(night_scans / "camera.json", tmp_path)
    for index, path in enumerate(sorted(night_scans.glob("probe/p000[234]/*-front.depth.png"))):
        mask = simulate_printed_mask(locate_face(path), victim)
        Image.fromarray(mask.infrared).save(tmp_path / f"{index}.ir.png")
        assert (
            daemon.present_scan(shutil.copy(path, tmp_path / f"{index}.depth.png"))["person"]
            is None
        )
    status = daemon.control.status()
    assert status.problem_codes == ["suspected_attack"] and "p0000" not in status.problem
    assert read_audit_records(state_directory, "suspected_attack")[0].person == "p0000"


def test_inspect_reports_and_draws_infrared(night_scans, state_directory, tmp_path):
    scan_path = night_scans / "probe/p0000/neutral-front.depth.png"
    options = "--state", state_directory, "--json", "-o", tmp_path / "sheet.png"
    [result] = run_cli("inspect", scan_path, *options).results
    assert (result["images"], result["covered"], result["person"]) == (
        {"infrared": "good"},
        None,
        "p0000",
    )
    image_panel = np.asarray(Image.open(tmp_path / "sheet.png"))[200:430, 310:545]
    assert image_panel.std() > 40
