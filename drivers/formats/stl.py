"""Reads binary and text `.stl` meshes, which have no color or shared vertices.

trimesh is not used, because it parses text and merges vertices about four times slower, and reports
an oversized triangle count as an empty mesh.
"""

import struct
from pathlib import Path

import numpy as np

from rangegate.drivers.formats.files import read_file_bytes
from rangegate.drivers.formats.text_parsing import extract_keyword_lines, parse_decimals
from rangegate.drivers.limits import MAX_TRIANGLES, check_element_count
from rangegate.drivers.rendering.geometry import Geometry
from rangegate.matcher.arrays import FloatArray

_HEADER = struct.Struct("<80xI")
_FACET = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])


def read_stl(path: Path) -> Geometry:
    content = read_file_bytes(path)
    # A binary header may begin with "solid" too, but its triangle count contains a zero byte.
    header = content[: _HEADER.size]
    is_text = header.lstrip()[:5].lower() == b"solid" and b"\0" not in header
    corners = _parse_text_corners(content) if is_text else _parse_binary_corners(content)
    # Merge equal corners by a hash of their bits, which sorts far faster than rows do.
    bits = (corners + np.float32(0)).view(np.uint32).astype(np.uint64)
    hashes = (bits[:, 0] << 32 | bits[:, 1]) * np.uint64(0x9E3779B97F4A7C15) + bits[:, 2]
    unique_hashes, vertex_indices = np.unique(hashes, return_inverse=True)
    points = np.empty((len(unique_hashes), 3), np.float32)
    points[vertex_indices] = corners
    return Geometry(points, triangles=vertex_indices.reshape(-1, 3).astype(np.int32))


def _parse_text_corners(text: bytes) -> FloatArray:
    if b"endsolid" not in text[-1024:].lower():
        raise ValueError("truncated: there is no endsolid")
    corners = extract_keyword_lines(b"vertex", text) or extract_keyword_lines(b"VERTEX", text)
    triangle_count = corners.count(b"\n") // 3
    check_element_count(triangle_count, "triangles", MAX_TRIANGLES)
    return parse_decimals(corners, 9 * triangle_count).reshape(-1, 3)


def _parse_binary_corners(content: bytes) -> FloatArray:
    (triangle_count,) = _HEADER.unpack_from(content)
    check_element_count(triangle_count, "triangles", MAX_TRIANGLES)
    if (available_count := (len(content) - _HEADER.size) // _FACET.itemsize) < triangle_count:
        raise ValueError(f"truncated: {available_count:,} triangles of {triangle_count:,}")
    return np.frombuffer(content, _FACET, triangle_count, _HEADER.size)["corners"].reshape(-1, 3)
