"""Reads PCL's `.pcd` point clouds, including LZF-compressed ones.

Open3D is not used, because PCL's own padding fields make it corrupt memory.
"""

import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rangegate.drivers.formats.files import read_file_bytes
from rangegate.drivers.formats.xyz import read_exact_table
from rangegate.drivers.limits import check_element_count
from rangegate.drivers.rendering.geometry import Geometry
from rangegate.matcher.arrays import FloatArray, PixelArray
from rangegate.matcher.jit import jit_kernel

_MAX_HEADER_BYTES = 1 << 14
_MAX_POINT_BYTES = 128


def decompress_lzf(compressed: bytes, size: int) -> NDArray[np.uint8]:
    """Decompress `compressed` to exactly `size` bytes, or raise ValueError."""
    output = np.empty(size, np.uint8)
    if not _decode_lzf(np.frombuffer(compressed, np.uint8), output):
        raise ValueError("the compressed data is corrupt")
    return output


@jit_kernel
def _decode_lzf(compressed: NDArray[np.uint8], output: NDArray[np.uint8]) -> bool:
    """Fill `output` from `compressed`. Return False if the data is corrupt.

    Each run is either a literal of up to 32 bytes, or a back-reference into `output`.
    """
    offset = output_size = 0
    while offset < len(compressed):
        control, offset = int(compressed[offset]), offset + 1
        if control < 32:
            source, start, length = compressed, offset, control + 1
            offset += length
        else:
            length = (control >> 5) + 2
            is_extended = length == 9  # the next byte extends the length
            offset += 1 + is_extended
            if offset > len(compressed):
                return False
            length += int(compressed[offset - 2]) * is_extended
            source = compressed[:0]  # empty: copy from `output`
            start = output_size - ((control & 31) << 8) - int(compressed[offset - 1]) - 1
        if offset > len(compressed) or start < 0 or output_size + length > len(output):
            return False
        for i in range(length):  # byte by byte, since a copy may overlap itself
            output[output_size + i] = source[start + i] if len(source) else output[start + i]
        output_size += length
    return output_size == len(output)


class _Field(NamedTuple):
    name: str  # `_` is padding, and may repeat
    type_code: str
    size: int
    value_count: int


def read_pcd(path: Path) -> Geometry:
    content = read_file_bytes(path)
    header_end = re.search(rb"(?im)^DATA[ \t]+(\w+)[ \t]*\r?\n", content[:_MAX_HEADER_BYTES])
    if header_end is None:
        raise ValueError("no PCD header, or it is truncated")
    header_text = content[: header_end.start()].decode(errors="replace").lower()
    lines = map(str.split, header_text.splitlines())
    header = {words[0]: words[1:] for words in lines if len(words) > 1}
    if missing := {"fields", "size", "type", "width", "height"} - set(header):
        raise ValueError(f"the PCD header has no {min(missing).upper()}")
    rows, columns = int(header["height"][0]), int(header["width"][0])
    point_count = int(header.get("points", [rows * columns])[0])
    check_element_count(point_count)
    if point_count != rows * columns or rows < 0:
        raise ValueError(f"POINTS is {point_count:,}, but WIDTH x HEIGHT is {columns} x {rows}")
    if not {"x", "y", "z"} <= set(header["fields"]):
        raise ValueError("FIELDS must include x, y and z")
    value_counts = [int(word) for word in header.get("count", ["1"] * len(header["fields"]))]
    if len({len(value_counts), *(len(header[line]) for line in ("fields", "size", "type"))}) > 1:
        raise ValueError("FIELDS, SIZE, TYPE and COUNT must each have one entry per field")
    point_bytes = sum(
        int(size) * value_count
        for size, value_count in zip(header["size"], value_counts, strict=True)
    )
    if (
        min(value_counts) < 1
        or not set(header["size"]) <= set("1248")
        or point_bytes > _MAX_POINT_BYTES
    ):
        raise ValueError(f"SIZE and COUNT must describe points of up to {_MAX_POINT_BYTES} bytes")
    body, encoding = content[header_end.end() :], header_end[1].lower()
    if encoding == b"ascii":
        points, colors = _parse_text_body(body, header["fields"], value_counts, point_count)
    else:
        descriptions = zip(
            header["fields"], header["type"], map(int, header["size"]), value_counts, strict=True
        )
        fields = [_Field(*description) for description in descriptions]
        points, colors = _parse_binary_body(body, encoding, fields, point_count)
    return Geometry(points, colors, grid_shape=(rows, columns) if min(rows, columns) > 1 else None)


def _parse_text_body(
    body: bytes, fields: list[str], value_counts: list[int], point_count: int
) -> tuple[FloatArray, PixelArray | None]:
    table = read_exact_table(body)
    if table.shape != (point_count, sum(value_counts)):
        raise ValueError(f"truncated or corrupt: {len(table):,} points of {point_count:,}")
    columns = dict(zip(fields, table.T[np.cumsum(value_counts) - value_counts], strict=True))
    points = np.column_stack([columns[axis] for axis in "xyz"]).astype(np.float32)
    if (packed_colors := columns.get("rgb", columns.get("rgba"))) is None:
        return points, None
    # Regardless of TYPE, exporters write either the integer or the float with the same bits.
    is_integer = ((packed_colors >= 0) & (packed_colors < 2**32) & (packed_colors % 1 == 0)).all()
    bits = packed_colors.astype("<u4" if is_integer else "<f4")
    return points, bits.view(np.uint8).reshape(-1, 4)[:, 2::-1]


def _parse_binary_body(
    body: bytes, encoding: bytes, fields: list[_Field], point_count: int
) -> tuple[FloatArray, PixelArray | None]:
    field_sizes = [field.size * field.value_count for field in fields]
    expected_size = point_count * sum(field_sizes)
    if encoding == b"binary":  # interleaved: one record per point
        _check_length(body, expected_size)
        records = np.frombuffer(body, np.uint8, expected_size).reshape(point_count, -1)
        columns = np.split(records, np.cumsum(field_sizes)[:-1], axis=1)
    elif encoding == b"binary_compressed":  # planar: one array per field
        compressed_size, decompressed_size = struct.unpack_from("<II", body)
        if decompressed_size != expected_size:
            raise ValueError(
                f"the data has {decompressed_size:,} bytes, but the header needs {expected_size:,}"
            )
        _check_length(body, 8 + compressed_size)
        planes = np.split(
            decompress_lzf(body[8 : 8 + compressed_size], expected_size),
            point_count * np.cumsum(field_sizes)[:-1],
        )
        columns = [plane.reshape(point_count, -1) for plane in planes]
    else:
        raise ValueError("DATA must be ascii, binary or binary_compressed")
    columns_by_name = {field.name: (field, raw) for field, raw in zip(fields, columns, strict=True)}
    coordinates = [_decode_field(*columns_by_name[axis]) for axis in "xyz"]
    points = np.column_stack(coordinates).astype(np.float32)
    color_field, raw = columns_by_name.get("rgb") or columns_by_name.get("rgba") or (None, None)
    if color_field is None or raw is None or color_field.size != 4:
        return points, None
    return points, raw[:, 2::-1].copy()


def _decode_field(field: _Field, raw: NDArray[np.uint8]) -> NDArray[Any]:
    if field.type_code not in ("f", "i", "u") or (field.type_code, field.size) == ("f", 1):
        raise ValueError(f"the TYPE of {field.name} must be F, I or U, with a SIZE to fit")
    return raw[:, : field.size].copy().view(f"<{field.type_code}{field.size}")[:, 0]


def _check_length(body: bytes, expected_size: int) -> None:
    if len(body) < expected_size:
        raise ValueError(f"truncated: {len(body):,} bytes of {expected_size:,}")
