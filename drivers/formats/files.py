"""File access shared by the readers: size-limited reads, image decoding and companion files."""

import codecs
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path, PureWindowsPath

import numpy as np
from PIL import Image

from rangegate.drivers.limits import (
    MAX_COLOR_PIXELS,
    MAX_PIXELS,
    check_file_size,
    check_grid_size,
)
from rangegate.drivers.protocol import UnreadableScanError
from rangegate.matcher.arrays import IntensityArray, PixelArray


@contextmanager
def open_image(path: Path, max_pixels: int = MAX_PIXELS) -> Iterator[Image.Image]:
    """Open an image of up to `max_pixels`. A decoding error inside the block names the file."""
    try:
        # `max_pixels` is below Pillow's warning threshold.
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(path, formats=["PNG", "JPEG", "PPM", "BMP", "TIFF"])
        with image:
            check_grid_size(image.height, image.width, max_pixels)
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UnreadableScanError(f"cannot decode {path.name}: {error}") from error


def read_color_image(path: Path | None, grid_shape: tuple[int, ...]) -> PixelArray | None:
    """Read `path`, resized to `grid_shape`. Its aspect ratio must match to within 1%."""
    if path is None:
        return None
    with _open_registered_image(path, grid_shape, "colour") as image:
        return np.asarray(
            image.convert("RGB").resize(list(grid_shape[::-1]), Image.Resampling.BILINEAR)
        )


def read_infrared_image(path: Path | None, grid_shape: tuple[int, ...]) -> IntensityArray | None:
    """Read the 8-bit or 16-bit image at `path`, under the same rules as `read_color_image`."""
    if path is None:
        return None
    with _open_registered_image(path, grid_shape, "infrared") as image:
        intensity = image.convert("F").resize(list(grid_shape[::-1]), Image.Resampling.BILINEAR)
        return np.rint(np.asarray(intensity)).astype(np.uint16)


@contextmanager
def _open_registered_image(
    path: Path, grid_shape: tuple[int, ...], channel_name: str
) -> Iterator[Image.Image]:
    rows, columns = grid_shape
    with open_image(path, MAX_COLOR_PIXELS) as image:
        if abs(image.width * rows / (image.height * columns) - 1) > 0.01:
            raise UnreadableScanError(
                f"{path.name} is {image.width} x {image.height}, but the range image is {columns} "
                f"x {rows}; {channel_name} must be registered to it, with the same aspect ratio"
            )
        yield image


def read_textures(paths: list[Path]) -> list[PixelArray]:
    """Read the images at `paths`, which together may have up to `MAX_COLOR_PIXELS`."""
    images: dict[Path, PixelArray] = {}
    remaining_pixels = MAX_COLOR_PIXELS
    for path in dict.fromkeys(paths):
        with open_image(path, remaining_pixels) as image:
            remaining_pixels -= image.width * image.height
            images[path] = np.asarray(image.convert("RGB"))
    return [images[path] for path in paths]


def find_referenced_file(directory: Path, name: bytes) -> Path | None:
    """Resolve the `name` in a scan file to a regular file in or below `directory`."""
    reference = PureWindowsPath(os.fsdecode(name.strip().strip(b'"')))  # accepts either slash
    if not reference.name:
        return None
    candidates = [directory / reference.name]
    if not reference.anchor and ".." not in reference.parts:
        candidates.insert(0, directory.joinpath(*reference.parts))
    with suppress(OSError, ValueError):  # not a valid file name
        for path in candidates:
            if path.is_file():
                return path
            suffixes = [path.suffix.lower()] if path.suffix.count(".") == 1 else []
            if case_variant := find_companion_file(path.parent, path.stem, *suffixes):
                return case_variant
    return None


def find_companion_file(directory: Path, stem: str, *suffixes: str) -> Path | None:
    """Return the first existing `stem + suffix`, trying lower, upper and title case suffixes."""
    # Probing is linear in the number of scans, where listing the directory would be quadratic.
    prefix = os.path.join(directory, stem)
    for suffix in suffixes:
        case_variants = [
            dict.fromkeys((word, word.upper(), word.title())) for word in suffix.split(".")
        ]
        for words in product(*case_variants):
            if os.path.isfile(path := prefix + ".".join(words)):
                return Path(path)
    return None


def read_file_bytes(path: Path) -> bytes:
    """Read `path` without its UTF-8 byte order mark, after checking its size."""
    check_file_size(path)
    return path.read_bytes().removeprefix(codecs.BOM_UTF8)
