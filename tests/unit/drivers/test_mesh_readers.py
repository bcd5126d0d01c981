"""Tests the format-specific features of the PLY, OBJ, VRML, glTF and XYZ readers."""

import numpy as np
import pytest
import trimesh
from PIL import Image

from rangegate.drivers.formats import read_scan
from rangegate.drivers.formats.gltf import read_gltf
from rangegate.drivers.formats.obj import read_obj
from rangegate.drivers.formats.ply import read_ply
from rangegate.drivers.formats.vrml import read_vrml
from rangegate.drivers.formats.xyz import read_xyz
from rangegate.drivers.protocol import UnreadableScanError
from tests.support.face_scans import assert_same_face, build_face_mesh, locate_face

PLY_HEADER = "ply\nformat ascii 1.0\nelement vertex 2\n{}end_header\n"
XYZ_PROPERTIES = "".join(f"property float {axis}\n" for axis in "xyz")


def write_text_file(directory, name, text):
    (directory / name).write_text(text)
    return directory / name


@pytest.mark.parametrize("nan", ["-nan(ind)", "1.#QNAN", "-1.#IND00"])
def test_windows_nan_spellings_are_parsed(tmp_path, nan):
    rows = f"{nan} {nan} {nan}\n1 2 3\n"
    for reader, name, text in (
        (read_ply, "a.ply", PLY_HEADER.format(XYZ_PROPERTIES) + rows),
        (read_xyz, "a.xyz", rows),
    ):
        points = reader(write_text_file(tmp_path, name, text)).points
        assert np.isnan(points[0]).all() and points[1].tolist() == [1, 2, 3]


def test_ply_with_more_rows_than_declared_is_rejected(tmp_path):
    with pytest.raises(UnreadableScanError, match="header"):
        read_scan(
            write_text_file(tmp_path, "a.ply", PLY_HEADER.format(XYZ_PROPERTIES) + "1 2 3\n" * 3)
        )


def test_ply_16_bit_colors_are_scaled(tmp_path):
    properties = XYZ_PROPERTIES + "".join(
        f"property ushort {name}\n" for name in ("red", "green", "blue")
    )
    text = PLY_HEADER.format(properties) + "1 2 3 51400 257 0\n" * 2
    assert read_ply(write_text_file(tmp_path, "a.ply", text)).colors[0].tolist() == [200, 1, 0]


def test_four_point_cloud_has_no_face(tmp_path):
    path = write_text_file(tmp_path, "a.xyz", "0 0 900\n200 0 900\n0 200 900\n200 200 950\n")
    assert locate_face(read_scan(path)) is None


def test_xyz_header_selects_color_columns(tmp_path):
    path = write_text_file(tmp_path, "a.txt", "//X Y Z R G B Scalar\n1 2 3 200 150 120 9\n")
    assert read_xyz(path).colors[0].tolist() == [200, 150, 120]


def test_obj_supports_line_continuation_two_libraries_and_texture_wrap(tmp_path):
    Image.fromarray(np.uint8([[[255, 0, 0], [0, 0, 255]]])).save(tmp_path / "skin.png")
    write_text_file(tmp_path, "a.mtl", "newmtl eyes\n")
    write_text_file(tmp_path, "b.mtl", "newmtl skin\nmap_Kd skin.png\n")
    text = "mtllib a.mtl\nmtllib b.mtl\nv 0 0 \\\n1\nv 1 0 1\nv 0 1 1\nvt 1.25 0.5\nusemtl skin\n"
    geometry = read_obj(write_text_file(tmp_path, "a.obj", text + "f 1/1 2/1 \\\r\n3/1\n"))
    assert geometry.points[0].tolist() == [0, 0, 1]
    assert geometry.compute_point_colors().tolist() == [[255, 0, 0]] * 3


def test_obj_supports_multiple_materials_and_relative_indices(tmp_path):
    text = "mtllib a.mtl\n"
    for name in "red", "blue":
        Image.new("RGB", (2, 2), name).save(tmp_path / f"{name}.png")
        text += f"v 0 0 1\nv 1 0 1\nv 0 1 1\nvt 0 0\nusemtl {name}\nf -3/-1 -2/-1 -1/-1\n"
    (tmp_path / "a.mtl").write_text("newmtl blue\nmap_Kd blue.png\nnewmtl red\nmap_Kd red.png\n")
    (tmp_path / "a.obj").write_text(text)
    geometry = read_obj(tmp_path / "a.obj")
    assert geometry.triangles.tolist() == [[0, 1, 2], [3, 4, 5]]
    assert geometry.compute_point_colors().tolist() == [[255, 0, 0]] * 3 + [[0, 0, 255]] * 3


def test_vrml_applies_only_enclosing_rotations(tmp_path):
    mesh = "Shape { geometry IndexedFaceSet { coord Coordinate { point [ 1 0 0 ] } } }"
    inner_transform = f"Transform {{ children [ {mesh} ] rotation 0 0 1 1.5707963 }}"
    text = "#VRML V2.0\nTransform { rotation 0 1 0 1 }\nTransform { rotation 1 0 0 1.5707963 "
    geometry = read_vrml(
        write_text_file(tmp_path, "a.wrl", f"{text} children [ {inner_transform} ] }}")
    )
    assert np.allclose(geometry.points, [[0, 0, 1]], atol=1e-6)


def test_gltf_applies_transform_and_texture_and_confines_references(tmp_path):
    mesh, directory = build_face_mesh(), tmp_path / "head"
    image = Image.new("RGB", (4, 4), (200, 150, 120))
    material = trimesh.visual.material.PBRMaterial(baseColorTexture=image)
    mesh.visual = trimesh.visual.TextureVisuals(np.full((len(mesh.vertices), 2), 0.5), material)
    scene = trimesh.Scene()
    scene.add_geometry(mesh, transform=np.diag([0.001, 0.001, 0.001, 1]))
    directory.mkdir()
    for name in "head.glb", "head.gltf":
        scene.export(directory / name)
        assert np.allclose(read_gltf(directory / name).points, mesh.vertices / 1000, atol=1e-6)
    scan = read_scan(directory / "head.glb")
    assert_same_face(scan)
    assert (scan.color[scan.valid] == (200, 150, 120)).all()
    for buffer_path in directory.glob("*.bin"):
        buffer_path.rename(tmp_path / buffer_path.name)
    text = (directory / "head.gltf").read_text().replace("gltf_buffer", "../gltf_buffer")
    (directory / "head.gltf").write_text(text)
    (directory / "head.glb").write_bytes((directory / "head.glb").read_bytes()[:5000])
    for name, expected_message in (
        ("head.gltf", "missing from its directory"),
        ("head.glb", "corrupt"),
    ):
        with pytest.raises(UnreadableScanError, match=expected_message):
            read_scan(directory / name)
