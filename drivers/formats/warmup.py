"""Loads the readers' JIT kernels in advance, since the delay would make the first scan stale."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from rangegate.drivers.formats import read_frame
from rangegate.drivers.formats.pcd import decompress_lzf

_GRID_SIZE = 40
_PCD_HEADER = "FIELDS x y z\nSIZE 4 4 4\nTYPE F F F\nWIDTH {0}\nHEIGHT 1\nPOINTS {0}\nDATA binary\n"
_PLY_HEADER = (
    "ply\nformat {} 1.0\nelement vertex {}\nproperty float x\nproperty float y\nproperty float z\n"
    "element face 2\nproperty list uchar int vertex_indices\nend_header\n"
)


def warm_up_readers() -> None:
    """Read a small synthetic plane as a point cloud, and as binary and text meshes."""
    coordinates = np.linspace(-100, 100, _GRID_SIZE)
    points = np.stack(np.meshgrid(coordinates, coordinates, 1000), -1).reshape(-1, 3).astype("<f4")
    points[:, :2] *= 1 + (points[:, :1] / 400) ** 2  # off-grid, to exercise the renderer
    count = len(points)
    faces = [(0, 1, _GRID_SIZE), (1, 2, _GRID_SIZE + 2, _GRID_SIZE + 1)]
    rows = [*points.tolist(), *((len(face), *face) for face in faces)]
    text = "".join(" ".join(map(str, row)) + "\n" for row in rows)
    binary_faces = b"".join(bytes([len(face)]) + np.array(face, "<i4").tobytes() for face in faces)
    vertex_lines = "".join("v {} {} {} 1 1 1\n".format(*point) for point in points.tolist())
    face_lines = (
        f"f {i} {i + 1} {i + _GRID_SIZE + 1} {i + _GRID_SIZE}\n"
        for i in range(count - _GRID_SIZE)
        if i % _GRID_SIZE
    )
    samples = {
        "mesh.obj": (vertex_lines + "".join(face_lines)).encode(),
        "cloud.pcd": _PCD_HEADER.format(count).encode() + points.tobytes(),
        "text.ply": (_PLY_HEADER.format("ascii", count) + text).encode(),
        "mesh.ply": _PLY_HEADER.format("binary_little_endian", count).encode()
        + points.tobytes()
        + binary_faces,
    }
    decompress_lzf(b"\0\0", 1)
    with TemporaryDirectory() as directory:
        for name, content in samples.items():
            Path(directory, name).write_bytes(content)
            read_frame(f"{directory}/{name}")
