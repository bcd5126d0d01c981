"""Reads FRGC range images: `.abs` or `.abs.gz`, with color in a `.ppm`."""

import gzip
import re
from pathlib import Path

import numpy as np

from rangegate.drivers.formats.files import find_companion_file, read_color_image
from rangegate.drivers.formats.text_parsing import parse_decimals
from rangegate.drivers.limits import check_grid_size
from rangegate.drivers.protocol import UnreadableScanError
from rangegate.matcher.scan import Scan

MAX_TEXT_BYTES = 96 << 20
MAX_HEADER_BYTES = 256
MISSING_VALUE = -999999

_HEADER = re.compile(
    rb"(?:\xef\xbb\xbf)?\s*(\d+)\s+rows\s+(\d+)\s+columns\s+pixels[^\r\n]*", re.IGNORECASE
)
# The scanner's y points up and its z backwards. Negating only z would mirror the face.
_TO_CAMERA_AXES = np.array([1, -1, -1], np.float32)


def read_abs(path: Path) -> Scan:
    with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
        header = _HEADER.match(file.read(MAX_HEADER_BYTES))
        if header is None:
            raise UnreadableScanError(
                "no FRGC header: expected the lines 'N rows', 'N columns', 'pixels (flag X Y Z):'"
            )
        rows, columns = int(header[1]), int(header[2])
        check_grid_size(rows, columns)
        file.seek(header.end())
        text = file.read(MAX_TEXT_BYTES + 1)
    if len(text) > MAX_TEXT_BYTES:
        raise UnreadableScanError(f"more than {MAX_TEXT_BYTES >> 20} MB of text")
    try:
        planes = parse_decimals(text, 4 * rows * columns).reshape(4, rows, columns)
    except ValueError as error:
        raise UnreadableScanError(str(error)) from error
    if not np.isfinite(planes).all():
        raise UnreadableScanError("a value is too large to be a position in mm")
    flags, points = planes[0], np.moveaxis(planes[1:], 0, -1) * _TO_CAMERA_AXES
    if not ((flags == 0) | (flags == 1)).all():
        raise UnreadableScanError("a flag is not 0 or 1: expected all flags, then all X, Y and Z")
    valid = (flags == 1) & (planes[3] != MISSING_VALUE)
    scan = Scan.from_points(points, valid, read_color_image(_find_ppm(path), valid.shape))
    if valid.any() and not scan.valid.any():
        raise UnreadableScanError("every point is behind the scanner: FRGC's Z is negative")
    return scan


def find_abs_companions(path: Path) -> list[Path]:
    return [image_path] if (image_path := _find_ppm(path)) else []


def _find_ppm(path: Path) -> Path | None:
    """Find the image with the stem of `path`, or the next number: 02463d562.abs, 02463d563.ppm."""
    stem = path.name[: path.name.lower().rindex(".abs")]
    if image_path := find_companion_file(path.parent, stem, ".ppm"):
        return image_path
    if match := re.fullmatch(r"(\d+d)(\d+)", stem, re.IGNORECASE):
        subject, number = match.groups()
        return find_companion_file(
            path.parent, f"{subject}{int(number) + 1:0{len(number)}}", ".ppm"
        )
    return None
