"""Reads `.ply` point clouds and meshes.

trimesh accepts truncated text files and rejects the Windows spellings of NaN, and Open3D crashes on
an invalid vertex index, so neither is used.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rangegate.drivers.formats.files import read_file_bytes
from rangegate.drivers.formats.text_parsing import parse_all_decimals
from rangegate.drivers.formats.xyz import read_table
from rangegate.drivers.limits import MAX_TRIANGLES, check_element_count
from rangegate.drivers.rendering.geometry import Geometry, convert_colors_to_uint8, triangulate_fan
from rangegate.matcher.arrays import IndexArray
from rangegate.matcher.jit import jit_kernel

_MAX_HEADER_BYTES = 1 << 16
_BYTE_ORDERS = {"ascii": "", "binary_little_endian": "<", "binary_big_endian": ">"}
_TYPE_CODES = {
    "char": "i1",
    "uchar": "u1",
    "short": "i2",
    "ushort": "u2",
    "int": "i4",
    "uint": "u4",
    "float": "f4",
    "double": "f8",
}
_TYPE_CODES |= {np.dtype(code).name: code for code in _TYPE_CODES.values()}  # int8, float32, ...

# A scalar property is (values,). A list property is (items, row starts, row lengths).
PropertyColumn = tuple[NDArray[Any], ...]


@dataclass
class _Element:
    name: str
    count: int
    properties: dict[str, list[np.dtype[Any]]] = field(default_factory=dict)  # [length,] item


def read_ply(path: Path) -> Geometry:
    content = read_file_bytes(path)
    header_end = re.search(rb"end_header[ \t]*\r?\n", content[:_MAX_HEADER_BYTES])
    if header_end is None or content.lstrip()[:3].lower() != b"ply":
        raise ValueError("no PLY header, or it is truncated")
    byte_order, elements = _parse_header(
        content[: header_end.start()].decode(errors="replace").lower()
    )
    read_element = _read_binary_element if byte_order else _read_text_element
    body, columns_by_element = content[header_end.end() :], {}
    for element in elements:
        if element.count and element.properties:
            columns_by_element[element.name], body = read_element(element, body)
    if body.strip(b" \t\r\n\0\x1a"):
        raise ValueError("there is more data than the PLY header states")
    vertex_columns = {
        name: column[0] for name, column in columns_by_element.get("vertex", {}).items()
    }
    if not {"x", "y", "z"} <= set(vertex_columns):
        raise ValueError("the PLY has no vertices with x, y and z")
    colors = triangles = None
    for names in ("red", "green", "blue"), ("diffuse_red", "diffuse_green", "diffuse_blue"), "rgb":
        if set(names) <= set(vertex_columns):
            colors = convert_colors_to_uint8(
                np.column_stack([vertex_columns[name] for name in names])
            )
    face_columns = columns_by_element.get("face", {})
    polygons = face_columns.get("vertex_indices", face_columns.get("vertex_index", ()))
    if len(polygons) == 3:  # a list property
        corners, starts, sizes = polygons
        triangles = corners[triangulate_fan(starts, sizes)].astype(np.int32)
    points = np.column_stack([vertex_columns[axis] for axis in "xyz"]).astype(np.float32)
    return Geometry(points, colors, triangles)


def _parse_header(text: str) -> tuple[str, list[_Element]]:
    """Return the byte order ("" for ASCII) and the elements that `text` declares."""
    byte_order, elements = "", list[_Element]()
    for line in text.splitlines():
        try:
            match line.split():
                case ["format", name, _]:
                    byte_order = _BYTE_ORDERS[name]
                case ["element", name, count]:
                    elements.append(_Element(name, int(count)))
                case ["property", "list", length, item, name]:
                    types = [
                        np.dtype(byte_order + _TYPE_CODES[type_name])
                        for type_name in (length, item)
                    ]
                    elements[-1].properties[name] = types
                case ["property", item, name]:
                    elements[-1].properties[name] = [np.dtype(byte_order + _TYPE_CODES[item])]
        except LookupError, ValueError:
            raise ValueError(f"invalid line in the PLY header: {line[:60]!r}") from None
    for element in elements:
        if element.name == "vertex":
            check_element_count(element.count)
        elif element.count:
            check_element_count(element.count, f"{element.name[:20]} elements", MAX_TRIANGLES)
    return byte_order, elements


def _read_text_element(element: _Element, body: bytes) -> tuple[dict[str, PropertyColumn], bytes]:
    """Parse `element` from the start of `body`. Return its columns and the rest of `body`."""
    end = _skip_lines(np.frombuffer(body, np.uint8), element.count)
    if end < 0:
        raise ValueError(f"truncated: fewer than {element.count:,} {element.name} lines")
    columns: dict[str, PropertyColumn] = {}
    if all(len(types) == 1 for types in element.properties.values()):
        table = read_table(body[:end])
        if table.shape != (element.count, len(element.properties)):
            raise ValueError(f"truncated or corrupt: the {element.name} lines lack values")
        for index, name in enumerate(element.properties):
            columns[name] = (table[:, index],)
        return columns, body[end:]
    values = parse_all_decimals(body[:end])
    layout = np.array([(len(types) - 1, 1) for types in element.properties.values()])
    starts, sizes, _ = _locate_properties(element, values, layout, is_big_endian=False)
    for index, name in enumerate(element.properties):
        if layout[index, 0]:  # a list property
            columns[name] = values, starts[index], sizes[index]
        else:
            columns[name] = (values[starts[index]],)
    return columns, body[end:]


def _read_binary_element(element: _Element, body: bytes) -> tuple[dict[str, PropertyColumn], bytes]:
    """Decode `element` from the start of `body`. Return its columns and the rest of `body`."""
    property_types = list(element.properties.values())
    layout = np.array(
        [((len(types) - 1) * types[0].itemsize, types[-1].itemsize) for types in property_types]
    )
    is_big_endian = any(dtype.byteorder == ">" for types in property_types for dtype in types)
    starts, sizes, end = _locate_properties(
        element, np.frombuffer(body, np.uint8), layout, is_big_endian
    )
    columns: dict[str, PropertyColumn] = {}
    for index, (name, (*length_type, item_type)) in enumerate(element.properties.items()):
        # A view with an item at every byte offset, since variable-length rows are unaligned.
        items = np.ndarray(max(end - item_type.itemsize + 1, 0), item_type, body, strides=1)
        if length_type:
            if sizes[index].sum() > 4 * MAX_TRIANGLES:
                raise ValueError(f"the {name[:20]} lists have over {4 * MAX_TRIANGLES:,} items")
            row_starts = np.cumsum(sizes[index]) - sizes[index]
            item_indices = np.arange(sizes[index].sum()) - np.repeat(row_starts, sizes[index])
            offsets = np.repeat(starts[index], sizes[index]) + item_indices * item_type.itemsize
            columns[name] = items[offsets], row_starts, sizes[index]
        else:
            columns[name] = (items[starts[index]],)
    return columns, body[end:]


def _locate_properties(
    element: _Element, data: NDArray[Any], layout: NDArray[np.int64], is_big_endian: bool
) -> tuple[IndexArray, IndexArray, int]:
    """Return the offset and item count of each property in each row of `data`, and the end offset.

    `layout` has one row per property: the size of its length prefix (0 for a scalar), and of one
    item.
    """
    if element.count * len(layout) <= len(data):
        starts, sizes = np.empty((2, len(layout), element.count), np.int32)
        if (end := _fill_property_offsets(data, layout, is_big_endian, starts, sizes)) >= 0:
            return starts, sizes, end
    raise ValueError(f"truncated: fewer than {element.count:,} {element.name} elements")


@jit_kernel
def _fill_property_offsets(
    data: NDArray[Any],
    layout: NDArray[np.int64],
    is_big_endian: bool,
    starts: IndexArray,
    sizes: IndexArray,
) -> int:
    """Fill `starts` and `sizes`. Return the end offset, or -1 if `data` is too short."""
    offset = 0
    for row in range(starts.shape[1]):
        for column in range(len(layout)):
            prefix_size, item_size = layout[column, 0], layout[column, 1]
            if offset + prefix_size > len(data):
                return -1
            item_count = 0.0 if prefix_size else 1.0
            for digit in range(prefix_size):
                item_count = (
                    256 * item_count
                    + data[offset + (digit if is_big_endian else prefix_size - 1 - digit)]
                )
            offset += prefix_size
            if not 0 <= item_count * item_size <= len(data) - offset:
                return -1
            starts[column, row], sizes[column, row] = offset, int(item_count)
            offset += int(item_count) * item_size
    return offset


@jit_kernel
def _skip_lines(text: NDArray[np.uint8], line_count: int) -> int:
    """Return the offset after `line_count` non-empty lines of `text`, or -1 if it has fewer."""
    has_content = False
    for offset in range(len(text)):
        has_content |= text[offset] > 32
        if has_content and (text[offset] == 10 or offset == len(text) - 1):
            line_count, has_content = line_count - 1, False
            if line_count == 0:
                return offset + 1
    return -1
