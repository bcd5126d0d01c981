"""Reads VRML `.wrl` meshes, as written by the Vivid's software and in the CASIA dataset."""

import re
from pathlib import Path

import numpy as np

from rangegate.drivers.formats.files import find_referenced_file, read_file_bytes, read_textures
from rangegate.drivers.formats.text_parsing import parse_all_decimals
from rangegate.drivers.limits import (
    MAX_POINTS,
    check_element_count,
    check_grid_size,
    check_vertex_indices,
)
from rangegate.drivers.rendering.geometry import (
    Geometry,
    Texture,
    convert_colors_to_uint8,
    triangulate_fan,
)
from rangegate.matcher.arrays import FloatArray, IndexArray, PixelArray

_MAX_ROTATIONS = 32
_MAX_LISTS = 1000
_COMMA_TO_SPACE = bytes.maketrans(b",", b" ")
_TEXTURE_URL = re.compile(rb'ImageTexture\s*\{[^}"]{0,200}"([^"]+)"')


def read_vrml(path: Path) -> Geometry:
    text = read_file_bytes(path)
    if text.lstrip()[:5].upper() != b"#VRML":
        raise ValueError("no #VRML header")
    if sum(map(text.count, (b"#", b"scale", b"rotation", b"{"))) > MAX_POINTS // 10:
        raise ValueError("it has too many comments or transforms to be one scan")
    text = re.sub(rb"#[^\r\n]*", b"", text)
    if text.count(b"{") != text.count(b"}") or text.count(b"[") != text.count(b"]"):
        raise ValueError("truncated: a bracket is never closed")
    fields = _extract_list_fields(text)
    if "Coordinate.point" not in fields:
        raise ValueError("truncated, or not a mesh: there is no Coordinate node")
    for scale in re.findall(rb"scale((?:\s+[-+.\deE]+){3})", text):
        if (parse_all_decimals(scale) != 1).any():
            raise ValueError("a Transform scales the mesh; export it with transforms applied")
    points = _parse_rows(fields["Coordinate.point"], 3)
    check_element_count(len(points))
    points = _apply_rotations(points, text)
    colors = (
        convert_colors_to_uint8(_parse_rows(fields["Color.color"], 3))
        if "Color.color" in fields
        else None
    )
    if "coordIndex" not in fields:
        return Geometry(points, colors)
    corners = _parse_rows(fields["coordIndex"], 1).ravel().astype(np.int32)
    ends = np.append(np.flatnonzero(corners == -1), len(corners))
    starts = np.append(0, ends[:-1] + 1)
    corner_indices = triangulate_fan(starts, ends - starts)
    triangles = corners[corner_indices]
    check_vertex_indices(triangles, len(points))

    def get_corner_indices(
        field: str, values: FloatArray | PixelArray, default: IndexArray
    ) -> IndexArray:
        """Return each triangle corner's index into `values`, from `field` or else `default`."""
        explicit_indices = _parse_rows(fields.get(field, b""), 1).ravel().astype(np.int32)
        indices = explicit_indices if len(explicit_indices) else default
        check_vertex_indices(corner_indices, len(indices))
        check_vertex_indices(indices[corner_indices], len(values))
        return indices[corner_indices]

    if colors is not None and re.search(rb"colorPerVertex\s+FALSE", text):
        colors = None  # per-face colors are a model's materials, not measured color
    if colors is not None:
        palette, colors = colors, np.zeros((len(points), 3), np.uint8)
        colors[triangles] = palette[get_corner_indices("colorIndex", palette, corners)]
    texture = None
    if "TextureCoordinate.point" in fields and (images := _read_texture_images(path, text)):
        uv = _parse_rows(fields["TextureCoordinate.point"], 2)
        uv = uv[get_corner_indices("texCoordIndex", uv, corners)]
        texture = Texture(images, uv, np.zeros(len(uv), np.int32))
    return Geometry(points, colors, triangles, texture)


def _apply_rotations(points: FloatArray, text: bytes) -> FloatArray:
    """Apply the rotations of the Transform nodes that enclose the mesh, innermost first."""
    mesh_match = re.search(rb"Coordinate3?\s*\{", text)
    assert mesh_match
    open_nodes: list[list[bytes]] = [[]]  # the rotations of each open node
    rotations: list[bytes] = []
    enclosing_count = 0  # the number of open nodes that enclose the mesh
    for token in re.finditer(rb"[{}]|\brotation((?:\s+[-+.\deE]+){4})", text):
        if token[0] == b"{":
            open_nodes.append([])
            enclosing_count = (
                len(open_nodes) if token.end() == mesh_match.end() else enclosing_count
            )
        elif token[0] != b"}":
            open_nodes[-1].append(token[1])
        elif len(open_nodes) > 1:
            if len(open_nodes) == enclosing_count:
                rotations, enclosing_count = rotations + open_nodes[-1], enclosing_count - 1
            open_nodes.pop()
    if len(rotations) > _MAX_ROTATIONS:
        raise ValueError(
            f"{len(rotations)} rotations, maximum {_MAX_ROTATIONS}; export the face as one mesh"
        )
    for *axis, angle in map(parse_all_decimals, rotations):
        if length := np.linalg.norm(axis):
            from scipy.spatial.transform import Rotation  # slow to import, and seldom needed

            rotation = Rotation.from_rotvec(np.array(axis) * angle / length)
            points = points @ rotation.as_matrix().T.astype(np.float32)
    return points


def find_vrml_companions(path: Path) -> list[Path] | None:
    url = _TEXTURE_URL.search(read_file_bytes(path))
    return None if url is None else list(filter(None, [find_referenced_file(path.parent, url[1])]))


def _extract_list_fields(text: bytes) -> dict[str, bytes]:
    """Return the contents of the bracketed fields in `text` that the reader uses, by name.

    `point` and `color` are prefixed with their node type, since several nodes have them.
    """
    fields: dict[str, bytes] = {}
    field_pattern = (
        rb"(?:\b(\w+?)3?\s*\{\s*(point|color)|(coordIndex|colorIndex|texCoordIndex))\s*\Z"
    )
    for index, bracket in enumerate(re.finditer(rb"\[", text)):
        if index > _MAX_LISTS:
            raise ValueError(f"more than {_MAX_LISTS:,} lists; export the face as one mesh")
        if field := re.search(field_pattern, text[max(bracket.start() - 200, 0) : bracket.start()]):
            name = b".".join(filter(None, field.groups())).decode()
            if name in fields:
                raise ValueError("more than one mesh; merge them, or export the face alone")
            fields[name] = text[bracket.end() : text.index(b"]", bracket.end())]
    return fields


def _parse_rows(text: bytes, width: int) -> FloatArray:
    values = parse_all_decimals(text.translate(_COMMA_TO_SPACE))
    if len(values) % width:
        raise ValueError(f"a list of {len(values):,} numbers is not in groups of {width}")
    return values.reshape(-1, width)


def _read_texture_images(path: Path, text: bytes) -> list[PixelArray]:
    """Return the PixelTexture embedded in `text`, or the ImageTexture that it references."""
    if embedded := re.search(rb"PixelTexture\s*\{[^}]{0,200}?image\s+(\d+)\s+(\d+)\s+3\s", text):
        columns, rows = int(embedded[1]), int(embedded[2])
        check_grid_size(rows, columns)
        words = (
            text[embedded.end() : text.index(b"}", embedded.end())]
            .translate(_COMMA_TO_SPACE)
            .split()
        )
        packed = np.array([int(word, 0) & 0xFFFFFF for word in words[: rows * columns]], "<u4")
        return [packed.view(np.uint8).reshape(rows, columns, 4)[::-1, :, 2::-1]]
    url = _TEXTURE_URL.search(text)
    image_path = find_referenced_file(path.parent, url[1]) if url else None
    return read_textures([image_path] if image_path else [])
