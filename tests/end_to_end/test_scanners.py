"""Each driver, through the real daemon."""

import json
import re
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rangegate.drivers.formats import read_scan
from rangegate.gallery.sqlite.store import Store
from rangegate.lab.simulator import SENSORS
from rangegate.matcher.scan import Scan
from tests.support.cli import run_cli
from tests.support.daemon_process import DaemonProcess
from tests.support.face_scans import locate_face
from tests.support.waiting import wait_until

IMPOSTOR_SCAN = "probe/p0003/neutral-front.depth.png"
DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def start_door(exit_stack, state_directory):
    def start_with_settings(settings, **environment):
        (state_directory / "door.toml").write_text(
            f"checkpoint = 'lobby'\nevents.expiry_s = 10\n{settings}"
        )
        return DaemonProcess.start_live(
            exit_stack, state_directory, state_directory / "door.toml", **environment
        )

    return start_with_settings


def test_directory_driver_accepts_only_new_scans(
    start_door, dataset, frontal_scans, frame_directory
):
    def copy_scan(scan, name):
        for part in scan.parent.glob(scan.name.replace("depth.png", "*")):
            shutil.copyfile(part, frame_directory / f"{name}{''.join(part.suffixes)}")

    copy_scan(frontal_scans[1], "left-over")
    daemon = start_door(f"scanner.driver = 'folder'\nscanner.options.folder = '{frame_directory}'")
    next(daemon.iter_events())
    outcomes = []
    for name, scan in (
        ("a", frontal_scans[0]),
        ("b", dataset / IMPOSTOR_SCAN),
        ("c", frontal_scans[0]),
    ):
        copy_scan(scan, name)
        event = next(daemon.iter_decisions())
        outcomes.append((event["person"] or event["reason"], event["source"]))
    assert outcomes == [("p0000", "live"), ("unknown", "live"), ("repeated", "live")]


def test_documented_driver_installs_and_accepts(start_door, exit_stack, frontal_scans, tmp_path):
    page = (DOCS / "guides/scanners.md").read_text().partition("## Writing a driver")[2]
    (tmp_path / "driver").mkdir()
    for name, language in ("webcam3d.py", "python"), ("pyproject.toml", "toml"):
        (tmp_path / "driver" / name).write_text(re.search(f"(?s)```{language}\n(.*?)```", page)[1])
    pip_command = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-index"]
    subprocess.run([*pip_command, "--target", tmp_path / "site", tmp_path / "driver"], check=True)

    handler = partial(SimpleHTTPRequestHandler, directory=frontal_scans[0].parent)
    camera = exit_stack.enter_context(HTTPServer(("127.0.0.1", 0), handler))
    threading.Thread(target=camera.serve_forever, daemon=True).start()
    exit_stack.callback(camera.shutdown)
    daemon = start_door(
        "zone.far_mm = 1800\nscanner.driver = 'webcam3d'\n[scanner.options]\nmm_per_count = 0.1\n"
        f"url = 'http://127.0.0.1:{camera.server_port}/{frontal_scans[0].name}'\n"
        f"intrinsics = {json.dumps([*vars(SENSORS['vivid'].intrinsics).values()])}",
        PYTHONPATH=str(tmp_path / "site"),
        no_proxy="127.0.0.1",
    )
    assert next(daemon.iter_decisions())["person"] == "p0000"


def test_realsense_recording_sends_card_only_for_enrolled_subject(
    realsense, start_panel, dataset, state_directory, frontal_scans, tmp_path
):
    with Store(state_directory) as store:
        person = store.people.find_person("p0000")
        store.people.set_rules({person: person.rules._replace(card=45678)})
    (state_directory / "door.toml").write_text("checkpoint = 'lobby'\nzone.far_mm = 1800")
    panel = start_panel(f"ipc://{state_directory}/replay.sock", "--accept-replay")
    rng, intrinsics = np.random.default_rng(0), SENSORS["vivid"].intrinsics

    def replay_as_recording(name, path):
        static_scan = read_scan(path)
        depths = (
            static_scan.points[..., 2] + rng.normal(0, 0.1, (6, 240, 320))
        ) * static_scan.valid
        frames = [Scan.from_depth(depth, intrinsics, static_scan.color) for depth in depths]
        recording = realsense(intrinsics, static_scan.valid.shape).record(
            tmp_path / f"{name}.db3", frames
        )
        options = [
            "--state",
            state_directory,
            "--config",
            state_directory / "door.toml",
            "--wait-for-subscriber",
        ]
        run_cli("run", "--replay", recording, *options)
        return [read.data.hex() for read in panel.collect_card_reads(0.5)]

    assert replay_as_recording("ada", frontal_scans[0]) == ["bdd93740"]
    assert replay_as_recording("stranger", dataset / IMPOSTOR_SCAN) == []
    with Store(state_directory) as store:
        decisions = [
            json.loads(record.detail) for record in store.audit.iter_records(kind="decision")
        ]
    assert [event["reason"] for event in decisions] == ["match", "unknown"]


def test_wrong_rotation_and_scale_are_diagnosed(state_directory, frontal_scans, tmp_path):
    def save_xyz(name, scan, scale=1):
        (tmp_path / name).mkdir()
        np.savetxt(tmp_path / name / "scan.xyz", scale * scan.points[scan.valid], "%.3f")
        return tmp_path / name

    upright = read_scan(frontal_scans[0])
    rotated, large = (
        save_xyz("turned", upright.rotate_clockwise(270)),
        save_xyz("large", upright, 1.25),
    )
    new_state_options = ["--state", tmp_path / "new"]
    process = run_cli("enroll", "ada", rotated, *new_state_options, expected_status=1)
    assert "--rotate 90" in process.stderr
    assert "--rotate 90" in run_cli("inspect", rotated).stdout
    process = run_cli("identify", rotated, "--rotate", 90, "--state", state_directory)
    assert "p0000" in process.stdout
    assert "too large" in run_cli("enroll", "ada", large, *new_state_options).stderr
    (settings := tmp_path / "door.toml").write_text(
        f"scanner = {{driver = 'replay', options = {{folder = '{rotated}', delays = false}}}}"
    )
    process = run_cli("doctor", "--config", settings, "--state", state_directory)
    assert "turned by 90" in process.stdout


def test_doctor_reports_rotation_detected_by_daemon(
    start_daemon, state_directory, frontal_scans, save_depth
):
    daemon = start_daemon()
    upside_down = save_depth(np.asarray(Image.open(frontal_scans[0]))[::-1, ::-1])
    assert daemon.present_scan(upside_down)["decision"] == "reject"
    assert "--rotate 180" in run_cli("doctor", "--state", state_directory).stdout
    daemon.present_scan(frontal_scans[0])
    assert daemon.control.status().turn is None


def test_driver_is_told_where_to_meter_in_its_own_orientation(
    exit_stack, state_directory, frontal_scans, tmp_path
):
    sideways = read_scan(frontal_scans[0]).rotate_clockwise(270)
    np.savetxt(scan_path := tmp_path / "scan.xyz", sideways.points[sideways.valid], "%.3f")
    log_path, config_path = tmp_path / "targets", tmp_path / "door.toml"
    config_path.write_text(
        f"scanner = {{driver = 'metering', rotate = 90, options.log = '{log_path}'}}"
    )
    daemon = DaemonProcess.start_live(exit_stack, state_directory, config_path)
    next(daemon.iter_events())
    assert daemon.present_scan(scan_path)["person"] == "p0000"
    x, y, z = json.loads(wait_until(lambda: log_path.exists() and log_path.read_text()))
    upright_nose = locate_face(read_scan(frontal_scans[0])).anchors_in_camera_frame["nose_tip"]
    assert np.allclose([-y, x, z], upright_nose, atol=3)
