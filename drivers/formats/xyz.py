"""Reads text files with one point per line: `x y z [r g b]`."""

import io
import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from rangegate.drivers.formats.files import read_file_bytes
from rangegate.drivers.formats.text_parsing import count_values, parse_decimals
from rangegate.drivers.limits import MAX_POINTS, check_element_count
from rangegate.drivers.rendering.geometry import Geometry, convert_colors_to_uint8
from rangegate.matcher.arrays import DoubleArray, FloatArray

# The smallest usable face scan is longer than this, which excludes landmark lists.
_SNIFF_BYTES = 8192
_MAX_COLUMNS = 128
_WINDOWS_NAN = rb"-?(?:nan\([a-z]+\)|1\.#(?:qnan|snan|ind|inf)0*)"
_NUMBER = rb"(?:%b|[-+]?[\d.]++(?:e[-+]?\d+)?|-?nan)" % _WINDOWS_NAN
_POINT_LINE = re.compile(rb'(?im)^[ \t"]*%b(?:[ \t,;"]+%b){2,}[ \t,;"]*\r?$' % (_NUMBER, _NUMBER))
_SEPARATOR_TABLE = bytes.maketrans(b',;"\r', b"   \n")


def is_point_text_file(path: str) -> bool:
    """Check whether `path` holds points, unlike the notes and tables with the same suffix."""
    try:
        if not Path(path).is_file():
            return False
        with open(path, "rb") as file:
            head = file.read(_SNIFF_BYTES)
    except OSError:
        return False
    return len(head) == _SNIFF_BYTES and len(_POINT_LINE.findall(head)) > head.count(b"\n") / 3


def read_xyz(path: Path) -> Geometry:
    text = read_file_bytes(path)
    head = text[:_SNIFF_BYTES].replace(b"\r", b"\n")
    first_point = _POINT_LINE.search(head)
    if first_point is None:
        raise ValueError("expected UTF-8 lines of x y z, or of x y z r g b, and no other columns")
    line = first_point[0]
    if re.search(rb"\d,\d", line) and re.search(rb'[\d"](;|[ \t]+[-\d"])|",', line):
        raise ValueError("numbers have decimal commas; save them with decimal points")
    table = read_table(
        text[first_point.start() :].replace(b"\r\n", b"\n").translate(_SEPARATOR_TABLE)
    )
    header = head[: first_point.start()]
    # A .pts file begins with its point count, and has intensity before color.
    if (declared_count := header.strip()).isdigit() and int(declared_count) > len(table):
        raise ValueError(f"truncated: {len(table):,} points of {int(declared_count):,}")
    _check_header(header)
    column_count = table.shape[1]
    red_column = _find_red_column(header, column_count) or (4 if column_count == 7 else 3)
    rgb = table[:, red_column : red_column + 3]
    has_color = rgb.shape[1] == 3 and not (rgb < 0).any()  # negative values are normals
    return Geometry(table[:, :3], convert_colors_to_uint8(rgb) if has_color else None)


def read_table(text: bytes) -> FloatArray:
    """Parse `text` as rows of numbers of equal length."""
    row_count = text.count(b"\n")
    value_count, column_count = count_values(text)
    if (
        0 < row_count <= MAX_POINTS
        and 0 < column_count <= _MAX_COLUMNS
        and value_count == row_count * column_count
        and text.endswith(b"\n")
    ):
        with suppress(ValueError):  # the fast path; it rejects NaN
            return parse_decimals(text, value_count).reshape(row_count, column_count)
    return read_exact_table(text).astype(np.float32)


def read_exact_table(text: bytes) -> DoubleArray:
    """Parse `text` as float64, which preserves 32-bit integers. Accept NaN and empty lines."""
    check_element_count(max(text.count(b"\n") // 2, 1))  # every other line may be empty
    check_last_line(text)
    if (column_count := count_values(text)[1]) > _MAX_COLUMNS:
        raise ValueError(
            f"a line has {column_count:,} values; a point may have up to {_MAX_COLUMNS}"
        )
    if not column_count:
        raise ValueError("truncated: there are no points")
    if b"(" in text or b"#" in text:
        text = re.sub(_WINDOWS_NAN, b"nan", text, flags=re.IGNORECASE)
    try:
        table = np.loadtxt(io.BytesIO(text), ndmin=2)
    except ValueError as error:
        raise ValueError(f"truncated or corrupt: {str(error).partition(';')[0]}") from error
    check_element_count(len(table))
    return table


def check_last_line(text: bytes) -> None:
    """Raise ValueError if an unterminated last line has fewer values or decimals than the rest."""
    lines = [tokens for line in text[-4096:].splitlines()[1:] if (tokens := line.split())]
    if text.endswith((b"\n", b"\r")) or len(lines) < 10:
        return
    line_formats = [(len(tokens), len(tokens[-1].partition(b".")[2])) for tokens in lines]
    if line_formats[-1] < min(line_formats[:-1]) and len(set(line_formats[:-1])) == 1:
        raise ValueError("the last line is truncated")


def _find_red_column(header: bytes, column_count: int) -> int | None:
    """Return the index of the red column, if `header` names the columns."""
    for line in header.lower().splitlines():
        names = re.findall(rb"[a-z]\w*", re.sub(rb"\(.*?\)|\[.*?\]", b"", line))
        if names[:3] != [b"x", b"y", b"z"]:
            continue
        for index in range(3, column_count - 2):
            if names[index : index + 3] in ([b"r", b"g", b"b"], [b"red", b"green", b"blue"]):
                return index
    return None


def _check_header(header: bytes) -> None:
    for line in header.lower().splitlines():
        if line.lstrip().startswith((b"#", b"//")):
            continue
        if len(re.findall(rb"\d\.\d", line)) > 1:
            excerpt = line[:60].decode(errors="replace")
            raise ValueError(f"neither a header nor a point: {excerpt!r}")
        names = re.findall(rb"[a-z]+", re.sub(rb"\(.*?\)|\[.*?\]", b"", line))
        # Columns in another order could mirror the face.
        if {b"x", b"y", b"z"} <= set(names) and names[:3] != [b"x", b"y", b"z"]:
            raise ValueError("the first three columns must be x, y and z, in that order")
