"""Reads Bosphorus `.bnt` range images, with color from the image file that the header names."""

import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np

from rangegate.drivers.formats.files import find_companion_file, find_referenced_file, read_textures
from rangegate.drivers.limits import check_grid_size
from rangegate.drivers.rendering.geometry import Geometry, sample_texture

_HEADER = struct.Struct("<HHdH")
_PLANE_COUNT = 5  # x, y, z, u, v


def read_bnt(path: Path) -> Geometry:
    with path.open("rb") as file:
        rows, columns, background, image_paths = _read_header(path, file)
        check_grid_size(rows, columns)
        (value_count,) = struct.unpack("<I", file.read(4))
        if value_count != _PLANE_COUNT * rows * columns:
            raise ValueError(f"{value_count:,} values do not fit a grid of {columns} x {rows}")
        values = np.fromfile(file, "<f8", value_count)
    if len(values) < value_count:
        raise ValueError(f"truncated: {len(values):,} values of {value_count:,}")
    table = values.reshape(_PLANE_COUNT, rows, columns)[:, ::-1].reshape(_PLANE_COUNT, -1).T
    valid = table[:, 2] != background
    points = np.where(valid[:, None], table[:, :3], np.nan).astype(np.float32)
    colors = None
    if image_paths and valid.any():
        uv = table[:, 3:].astype(np.float32)
        upper_v, lower_v = np.array_split(uv[valid, 1], 2)
        # The direction of v is unspecified, but the image has the same orientation as the grid.
        row_step = -1 if len(lower_v) and upper_v.mean() > lower_v.mean() else 1
        colors = sample_texture(read_textures(image_paths)[0][::row_step], uv)
    return Geometry(points, colors, grid_shape=(rows, columns))


def find_bnt_companions(path: Path) -> list[Path]:
    with path.open("rb") as file:
        return _read_header(path, file)[-1]


def _read_header(path: Path, file: BinaryIO) -> tuple[int, int, float, list[Path]]:
    """Return the rows, columns, background depth value and color image paths from `file`."""
    rows, columns, background, name_length = _HEADER.unpack(file.read(_HEADER.size))
    image_path = find_referenced_file(path.parent, file.read(name_length).rstrip(b"\0"))
    image_path = image_path or find_companion_file(path.parent, path.stem, ".png", ".jpg")
    return rows, columns, background, [image_path] if image_path else []
