"""Fetching the face embedding model, and loading a model that `train` wrote."""

import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import ClassVar

import pytest

from rangegate.matcher.comparators.embedding_model import EmbeddingModel
from rangegate.matcher.detection.image_detector import ImageDetector
from rangegate.matcher.model import DEFAULT_MODEL
from tests.support.cli import run_cli


@pytest.fixture
def root_directory(tmp_path, monkeypatch):
    """The root of the default model directories. No directory is configured explicitly."""
    monkeypatch.delenv("RANGEGATE_MODELS")
    monkeypatch.setenv("RANGEGATE_ROOT", str(tmp_path))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    return tmp_path


@pytest.fixture
def hub(exit_stack, monkeypatch):
    """A fake model hub on loopback. It serves `hub.files` by URL path, and 403 otherwise."""

    class HubHandler(BaseHTTPRequestHandler):
        files: ClassVar = {}

        def do_HEAD(self):
            self.send_response(200 if self.path in self.files else 403)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", '"1"')
            self.send_header("Content-Length", str(len(self.files.get(self.path, b""))))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.files.get(self.path, b""))

    server = exit_stack.enter_context(HTTPServer(("127.0.0.1", 0), HubHandler))
    threading.Thread(target=server.serve_forever).start()
    exit_stack.callback(server.shutdown)
    for name in [name for name in os.environ if name.startswith("HF_")]:
        monkeypatch.delenv(name)  # those are for the real hub
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    return HubHandler


def get_model_finding(state_directory):
    findings = run_cli("doctor", "--state", state_directory, "--json").results
    return next(finding for finding in findings if finding["check"] == "network")


def test_fetch_verifies_checksum_and_installs_model(models, root_directory, hub, state_directory):
    assert "--from FILE" in run_cli("models", "fetch", expected_status=1).stderr
    sface_url = f"/opencv/face_recognition_sface/resolve/main/{EmbeddingModel.filename}"
    yunet_url = f"/opencv/face_detection_yunet/resolve/main/{ImageDetector.filename}"
    hub.files[sface_url] = b"something else"
    assert "SHA-256" in run_cli("models", "fetch", expected_status=1).stderr
    assert list(root_directory.rglob(EmbeddingModel.filename)) == []
    assert "no face network" in get_model_finding(state_directory)["found"]

    hub.files[sface_url] = (models / EmbeddingModel.filename).read_bytes()
    assert ImageDetector.filename in run_cli("models", "fetch", expected_status=1).stderr
    [file] = root_directory.rglob(EmbeddingModel.filename)
    assert file.read_bytes() == hub.files[sface_url] and file.stat().st_mode & 0o777 == 0o644
    assert "no image detector" in get_model_finding(state_directory)["found"]

    hub.files = {yunet_url: (models / ImageDetector.filename).read_bytes()}
    run_cli("models", "fetch")
    assert "in place" in get_model_finding(state_directory)["found"]


def test_configured_directory_takes_precedence_and_corrupt_model_is_reported(
    models, root_directory, state_directory, monkeypatch
):
    monkeypatch.setenv("RANGEGATE_MODELS", str(models))
    (root_directory / "c.toml").write_text(f"embedding.folder = '{root_directory}/own'")
    options = "--state", state_directory, "--config", root_directory / "c.toml"
    assert "models fetch" in run_cli("identify", "a.abs", *options, expected_status=2).stderr
    process = run_cli(
        "models", "fetch", "--from", root_directory / "c.toml", *options, expected_status=1
    )
    assert "SHA-256" in process.stderr
    run_cli("models", "fetch", "--from", models / EmbeddingModel.filename, *options)
    (root_directory / "own" / EmbeddingModel.filename).write_bytes(b"cut short")
    cli_process = run_cli("identify", "a.abs", *options, expected_status=2)
    assert f"own/{EmbeddingModel.filename} cannot be used" in cli_process.stderr


def test_low_resolution_sensor_warns_of_missing_model(start_replay, state_directory, tmp_path):
    assert get_model_finding(state_directory)["level"] == "ok"
    run_cli("simulate", tmp_path / "set", "--people", 1, "--strangers", 0, "--sensor", "tof")
    tof_state = tmp_path / "state"
    run_cli("enroll", "ada", tmp_path / "set/enroll/p0000/view0.depth.png", "--state", tof_state)
    finding = get_model_finding(tof_state)
    assert (finding["level"], finding["remedy"]) == ("warning", "run `rangegate models fetch`")
    daemon = start_replay(tmp_path / "set/probe", state_directory=tof_state)
    list(daemon.iter_decisions())
    assert ["models fetch" in str(line) for line in daemon.log].count(True) == 1
    assert "models fetch" in str(daemon.log[:2])


@pytest.mark.long
def test_trained_model_loads_from_configured_directory(dataset, state_directory, tmp_path):
    model_directory, config_path = tmp_path / "model", tmp_path / "c.toml"
    run_cli("train", model_directory, "--scale", 0.05)
    assert {file.name for file in model_directory.iterdir()} == {
        file.name for file in DEFAULT_MODEL.directory.iterdir()
    }
    config_path.write_text(f"model.folder = '{model_directory}'")
    options = "--state", state_directory, "--config", config_path, "--json"
    frontal_scans = sorted(dataset.glob("probe/*/neutral-front.depth.png"))
    custom_results = run_cli("identify", *frontal_scans, *options).results
    assert [result["candidates"][0]["person"] for result in custom_results[:3]] == [
        "p0000",
        "p0001",
        "p0002",
    ]
    assert custom_results[3]["person"] is None
    default_results = run_cli(
        "identify", *frontal_scans, "--state", state_directory, "--json"
    ).results
    assert custom_results[0]["candidates"] != default_results[0]["candidates"]

    shutil.move(model_directory / "calibration.npz", tmp_path)
    assert "model.folder" in run_cli("identify", *frontal_scans, *options, expected_status=2).stderr
