"""`inspect -o` and `export`: the two ways in which an enrolled face leaves the store."""

import json
import sqlite3
from contextlib import closing

import numpy as np
import open3d
import pytest
from click.testing import CliRunner
from PIL import Image

from rangegate.cli.main import rangegate as cli
from rangegate.drivers.formats import read_scan
from rangegate.drivers.protocol import UnreadableScanError
from rangegate.gallery.errors import RefusedError, StoreError
from rangegate.gallery.sqlite.store import Store
from rangegate.matcher.geometry.cylindrical_map import radius_map_to_points
from rangegate.matcher.templates.template import Template


@pytest.fixture(autouse=True)
def disable_logging(monkeypatch):
    """Otherwise the logger keeps the runner's stderr, which is closed after each call."""
    monkeypatch.setattr("rangegate.daemon.system.logs.configure_logging", lambda: None)
    monkeypatch.setattr("rangegate.cli.scans.log_info", lambda *_, **__: None)


def invoke_json(*arguments):
    result = CliRunner().invoke(cli, [*map(str, arguments), "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout.splitlines()[-1])


def list_audited_people(state_directory, kind):
    with Store(state_directory) as store:
        assert store.audit.verify_chain().fault is None
        return [record.person for record in store.audit.iter_records(kind=kind)]


def test_inspect_sheet_matches_identify_and_is_audited(
    state_directory, frontal_scans, empty_scan, tmp_path
):
    sheet_path = tmp_path / "sheet.png"
    sheet_path.touch(0o644)
    invoke_json("rules", "p0002", "--disable", "--state", state_directory)
    cases = {
        "match": [frontal_scans[0]],
        "not_authorized": [frontal_scans[1]],
        "unknown": [frontal_scans[0], "--claim", "p0001"],
        "no_face": [empty_scan],
    }
    for reason, arguments in cases.items():
        inspected = invoke_json("inspect", *arguments, "-o", sheet_path, "--state", state_directory)
        identified = invoke_json("identify", *arguments, "--state", state_directory)
        del identified["elapsed_ms"]
        assert inspected["reason"] == reason
        assert identified.items() <= inspected.items()
        assert sheet_path.stat().st_mode & 0o777 == 0o600
    assert list_audited_people(state_directory, "inspect") == ["p0000", "p0002", "p0001"]


def test_inspect_sheet_needs_no_gallery(frontal_scans, tmp_path, monkeypatch):
    (tmp_path / "var/lib/rangegate/lobby").mkdir(parents=True)
    monkeypatch.setenv("RANGEGATE_ROOT", str(tmp_path))
    for options in [], ["--state", tmp_path / "none"]:
        inspected = invoke_json("inspect", frontal_scans[0], "-o", tmp_path / "sheet.jpg", *options)
        assert inspected.keys() == {
            "scan",
            "face",
            "anchors",
            "pose",
            "quality",
            "covered",
            "images",
        }
    assert Image.open(tmp_path / "sheet.jpg").format == "JPEG"
    result = CliRunner().invoke(
        cli, ["inspect", str(frontal_scans[0]), "-o", str(frontal_scans[0])]
    )
    assert "would overwrite" in result.output


def test_exported_mesh_is_oriented_and_marked_as_model(state_directory, tmp_path):
    model_path = tmp_path / "model.ply"
    result = invoke_json("export", "p0001", model_path, "--state", state_directory)
    assert "unencrypted" in result["warning"]
    assert model_path.stat().st_mode & 0o777 == 0o600
    mesh = open3d.io.read_triangle_mesh(str(model_path))
    points, stored_normals = np.array(mesh.vertices), np.array(mesh.vertex_normals)
    assert mesh.has_vertex_colors()
    mesh.vertex_normals = open3d.utility.Vector3dVector()
    winding_normals = np.array(mesh.compute_vertex_normals().vertex_normals)
    assert np.median((winding_normals * stored_normals).sum(axis=1)) > 0.99
    assert winding_normals[:, 2].mean() > 0.5
    with Store(state_directory) as store:
        template = Template.from_bytes(
            store.people.templates.read_template(store.people.find_person("p0001").row_id)
        )
    rotated_points = radius_map_to_points(template.radius_map).T * np.float32([1, -1, -1])
    assert set(map(tuple, points.tolist())) <= set(map(tuple, rotated_points.tolist()))
    result = invoke_json("identify", model_path, "--state", state_directory)
    assert result["candidates"][0]["person"] == "p0001"
    with pytest.raises(UnreadableScanError, match="is a model"):
        read_scan(model_path, sensor_only=True)

    with pytest.raises(RefusedError, match="--overwrite"):
        invoke_json("export", "p0000", model_path, "--state", state_directory)
    invoke_json("export", "p0000", model_path, "--overwrite", "--state", state_directory)
    assert list_audited_people(state_directory, "export") == ["p0001", "p0000"]


def test_failed_audit_write_prevents_export(state_directory, frontal_scans, tmp_path):
    with closing(sqlite3.connect(state_directory / "gallery.db")) as database:
        database.execute(
            "CREATE TRIGGER jam BEFORE INSERT ON audit BEGIN SELECT RAISE(ABORT, 'jammed'); END"
        )
    for arguments in (
        ["export", "p0000", tmp_path / "model.ply"],
        ["inspect", frontal_scans[0], "-o", tmp_path / "sheet.png"],
    ):
        with pytest.raises(StoreError):
            invoke_json(*arguments, "--state", state_directory)
    assert list(tmp_path.iterdir()) == []
