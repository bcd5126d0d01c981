"""Reads Wavefront `.obj` meshes, with vertex colors or the textures of an `.mtl` file.

trimesh accepts truncated files and loads only one material library, and Open3D opens any file that
an OBJ names, so neither is used.
"""

import re
from pathlib import Path

import numpy as np
import structlog
from numpy.typing import NDArray

from rangegate.drivers.formats.files import find_referenced_file, read_file_bytes, read_textures
from rangegate.drivers.formats.text_parsing import count_values, extract_keyword_lines
from rangegate.drivers.formats.xyz import check_last_line, read_table
from rangegate.drivers.limits import MAX_TRIANGLES, check_element_count, check_vertex_indices
from rangegate.drivers.rendering.geometry import (
    Geometry,
    Texture,
    convert_colors_to_uint8,
    triangulate_fan,
)
from rangegate.matcher.arrays import IndexArray
from rangegate.matcher.jit import jit_kernel

_HEAD_BYTES = 1 << 16
_MAX_MATERIAL_BYTES = 1 << 20
_MAX_LIBRARIES = 16
_LF, _SPACE, _MINUS, _SLASH, _ZERO, _NINE = b"\n -/09"
_COUNT_COMMENT = re.compile(rb"(?im)^#[ \t]*(?:number of )?(vertices|faces|triangles):[ \t]*(\d+)")
# A complete mesh references most of its vertices, and has about two triangles per vertex.
_MIN_REFERENCED_FRACTION = 0.8
_TRUNCATED_TRIANGLES_PER_VERTEX = (0.6, 1.3)

log = structlog.get_logger()


def read_obj(path: Path) -> Geometry:
    text = b"\n" + read_file_bytes(path)
    if b"\\" in text:  # a trailing backslash continues the line
        text = re.sub(rb"(?m)(?<=[ \t\d])\\\r?\n", b" ", text)
    table = read_table(extract_keyword_lines(b"v", text))
    if table.shape[1] < 3:
        raise ValueError("a vertex needs x, y and z")
    points = table[:, :3]
    colors = convert_colors_to_uint8(table[:, 3:6]) if table.shape[1] >= 6 else None
    face_lines = extract_keyword_lines(b"f", text)
    face_count = face_lines.count(b"\n")
    _check_declared_counts(text, len(points), face_count)
    if not face_lines:
        if not text.endswith(b"\n") or re.search(rb"\n(vt|mtllib)\s", text):
            raise ValueError("truncated: there are no faces")
        return Geometry(points, colors)
    vertex_indices, uv_indices, face_sizes = _parse_corners(face_lines, face_count)
    corner_indices = triangulate_fan(np.cumsum(face_sizes) - face_sizes, face_sizes)
    face_indices = np.repeat(
        np.arange(len(face_sizes), dtype=np.int32), np.maximum(face_sizes - 2, 0)
    )
    texture = None
    _, texture_paths = _find_materials(path, text[:_HEAD_BYTES])
    if texture_paths and uv_indices.any():
        uv = read_table(extract_keyword_lines(b"vt", text))[:, :2]
        if uv.shape[1] < 2:
            raise ValueError("a texture coordinate needs u and v")
        triangle_uv_indices = _resolve_indices(
            uv_indices[corner_indices], text, b"vt", len(uv), face_indices
        )
        triangle_uv_indices = np.maximum(triangle_uv_indices, 0)
        check_vertex_indices(triangle_uv_indices, len(uv))
        image_indices = _get_face_materials(text, list(texture_paths))[face_indices]
        texture = Texture(
            read_textures(list(texture_paths.values())), uv[triangle_uv_indices], image_indices
        )
    elif uv_indices.any() and b"mtllib" in text[:_HEAD_BYTES] and colors is None:
        log.warning("read without colour", scan=path.name, cause="its .mtl or texture is missing")
    triangles = _resolve_indices(
        vertex_indices[corner_indices], text, b"v", len(points), face_indices
    )
    geometry = Geometry(points, colors, triangles, texture)
    _check_mesh_complete(text, geometry)
    return geometry


def _parse_corners(face_lines: bytes, face_count: int) -> tuple[IndexArray, IndexArray, IndexArray]:
    """Return the vertex and texture index of each corner, and the corner count of each face."""
    check_element_count(face_count, "faces", MAX_TRIANGLES)
    corners = np.zeros((count_values(face_lines)[0], 3), np.int32)
    face_sizes = np.zeros(face_count, np.int32)
    if (
        not _parse_faces(np.frombuffer(face_lines, np.uint8), corners, face_sizes)
        or face_sizes[-1] < 3
    ):
        raise ValueError("truncated or corrupt: a face needs 3 vertices, as v, v/vt or v/vt/vn")
    return corners[: face_sizes.sum(), 0], corners[: face_sizes.sum(), 1], face_sizes


@jit_kernel
def _parse_faces(text: NDArray[np.uint8], corners: IndexArray, face_sizes: IndexArray) -> bool:
    """Fill `corners` and `face_sizes` from `text`. Return False on a syntax error."""
    face = corner = field = value = 0
    sign, has_digits = 1, False
    for byte in text:
        if _ZERO <= byte <= _NINE and value < 10**8:
            value, has_digits = 10 * value + (int(byte) - _ZERO), True
        elif byte == _MINUS:
            sign = -1
        elif byte == _SLASH and has_digits and field < 2:
            corners[corner, field] = sign * value
            field, value, sign = field + 1, 0, 1
        elif byte > _SPACE:
            return False
        else:
            if has_digits:
                corners[corner, field] = sign * value
                corner += 1
                face_sizes[face] += 1
            field, value, sign, has_digits = 0, 0, 1, False
            face += byte == _LF
    return True


def _resolve_indices(
    indices: IndexArray, text: bytes, keyword: bytes, count: int, face_indices: IndexArray
) -> IndexArray:
    """Convert one-based or negative OBJ `indices` to zero-based.

    They refer to the `count` lines of `text` that start with `keyword`. A negative index is
    relative to the last such line before its face. `face_indices` gives the face of each triangle.
    """
    if indices.min() >= 0:
        return indices - 1
    if text.rfind(keyword + b" ") < text.find(b"\nf ") and keyword + b"\t" not in text:
        return np.where(indices < 0, indices + count, indices - 1)
    is_face = np.array(re.findall(rb"[\r\n][ \t]*+(f|%b)\s" % keyword, text)) == b"f"
    preceding_counts = np.cumsum(~is_face, dtype=np.int32)[is_face][face_indices, None]
    return np.where(indices < 0, preceding_counts + indices, indices - 1)


def _get_face_materials(text: bytes, names: list[bytes]) -> IndexArray:
    """Return the index in `names` of each face's material, or -1 if it is not listed."""
    index_by_name = {name: index for index, name in enumerate(names)}
    sections = re.split(rb"usemtl[ \t]([^\r\n]*)", text)
    material_indices = [0, *(index_by_name.get(name.strip(), -1) for name in sections[1::2])]
    face_counts = [extract_keyword_lines(b"f", section).count(b"\n") for section in sections[::2]]
    return np.repeat(np.array(material_indices, np.int32), face_counts)


def find_obj_companions(path: Path) -> list[Path]:
    with path.open("rb") as file:
        libraries, textures = _find_materials(path, file.read(_HEAD_BYTES))
    return [*libraries, *textures.values()]


def _find_materials(path: Path, head: bytes) -> tuple[list[Path], dict[bytes, Path]]:
    """Return the existing `.mtl` files that `head` names, and the texture path by material."""
    libraries = []
    for line in re.findall(rb"mtllib[ \t]+([^\r\n]+)", head)[:_MAX_LIBRARIES]:
        # A space may be part of one file name, or separate several.
        names = [line] if find_referenced_file(path.parent, line) else line.split()[:_MAX_LIBRARIES]
        libraries += [
            library for name in names if (library := find_referenced_file(path.parent, name))
        ]
    libraries = list(dict.fromkeys(libraries))
    texture_paths: dict[bytes, Path] = {}
    for library in libraries:
        texture_paths |= _find_textures(library)
    return libraries, texture_paths


def _find_textures(library: Path) -> dict[bytes, Path]:
    if library.stat().st_size > _MAX_MATERIAL_BYTES:
        raise ValueError(f"{library.name} is larger than {_MAX_MATERIAL_BYTES >> 20} MB")
    textures = {}
    for material in re.split(rb"(?i)newmtl[ \t]+(?=\S)", library.read_bytes())[1:]:
        if line := re.search(rb"(?im)^[ \t]*map_Kd[ \t]+(\S[^\r\n]*)", material):
            name = line[1].split()[-1] if line[1].startswith(b"-") else line[1]  # skip options
            if image_path := find_referenced_file(library.parent, name):
                textures[material.splitlines()[0].strip()] = image_path
    return textures


def _check_declared_counts(text: bytes, vertex_count: int, face_count: int) -> None:
    """Detect truncation from the element counts that many exporters write in a comment."""
    for name, digits in _COUNT_COMMENT.findall(text[:2048]):
        element_name, declared_count = name.decode().lower(), int(digits)
        actual_count = vertex_count if element_name == "vertices" else face_count
        if actual_count < declared_count:
            raise ValueError(f"truncated: {actual_count:,} {element_name} of {declared_count:,}")


def _check_mesh_complete(text: bytes, geometry: Geometry) -> None:
    """Detect a truncated face list from the vertices that `geometry` leaves unreferenced."""
    assert geometry.triangles is not None
    referenced = np.bincount(geometry.triangles.ravel(), minlength=len(geometry.points)) > 0
    valid = np.asarray(np.nan_to_num(geometry.points).any(axis=1))
    min_ratio, max_ratio = _TRUNCATED_TRIANGLES_PER_VERTEX
    vertex_count = referenced.sum()
    if (
        referenced[valid].sum() < _MIN_REFERENCED_FRACTION * valid.sum()
        or (vertex_count > 1000 and min_ratio < len(geometry.triangles) / vertex_count < max_ratio)
        or (not text.endswith(b"\n") and valid[-1] and not referenced[-1])
    ):
        raise ValueError("truncated: the faces cover only part of the surface")
    check_last_line(text)
