"""Reads depth images, `NAME.depth.png` or `depth/NAME.png`, with their images and intrinsics."""

import json
import os
import re
from bisect import bisect
from functools import lru_cache
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np

from rangegate.drivers.formats.files import (
    find_companion_file,
    open_image,
    read_color_image,
    read_infrared_image,
)
from rangegate.drivers.protocol import UnreadableScanError
from rangegate.matcher.scan import Intrinsics, Scan

COLOR_SUFFIXES = (".color.png", ".color.jpg", ".color.jpeg")
INFRARED_SUFFIX = ".ir.png"
CAMERA_FILE_NAMES = ("camera.json", "camera_intrinsic.json", "intrinsic.json", "intrinsics.json")
MAX_COLOR_SKEW_S = 0.04  # between the timestamps in the depth and color file names
OPEN3D_DEPTH_SCALE = 1000
MAX_CAMERA_FILE_BYTES = 1 << 16

_DEPTH_SUFFIX = ".depth.png"

IntrinsicValue = Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)]  # bounded, so never NaN


class CameraParameters(msgspec.Struct, frozen=True):
    """Open3D's intrinsics file, plus the depth units per meter."""

    width: int
    height: int
    intrinsic_matrix: Annotated[list[IntrinsicValue], msgspec.Meta(min_length=9, max_length=9)]
    depth_scale: Annotated[float, msgspec.Meta(ge=100, le=1e6)]

    def __post_init__(self) -> None:
        fx, _, row_major_cx, _, fy, row_major_cy, *_ = self.intrinsic_matrix
        if row_major_cx or row_major_cy or min(fx, fy) < 1:
            raise ValueError("intrinsic_matrix must be [fx, 0, 0, 0, fy, 0, cx, cy, 1], in pixels")

    @property
    def intrinsics(self) -> Intrinsics:
        fx, _, _, _, fy, _, cx, cy, _ = self.intrinsic_matrix
        return Intrinsics(fx, fy, cx, cy)


def read_depth_png(path: Path) -> Scan:
    with open_image(path) as image:
        if image.mode != "I;16":
            raise UnreadableScanError(f"depth must be 16-bit grey, not image mode {image.mode}")
        raw_depth = np.asarray(image)
    camera = _load_nearest_camera(path)
    if raw_depth.shape != (camera.height, camera.width):
        raise UnreadableScanError(
            f"the image is {raw_depth.shape[1]} x {raw_depth.shape[0]}, "
            f"but camera.json describes {camera.width} x {camera.height}"
        )
    depth_mm = raw_depth * (1000 / camera.depth_scale)
    return Scan.from_depth(
        depth_mm,
        camera.intrinsics,
        read_color_image(_find_color_file(path), raw_depth.shape),
        read_infrared_image(_find_infrared_file(path), raw_depth.shape),
    )


def is_in_depth_directory(path: str) -> bool:
    directory, name = os.path.split(path.lower())
    is_companion = ".color." in name or name.endswith(INFRARED_SUFFIX)
    return os.path.basename(directory) == "depth" and name.endswith(".png") and not is_companion


def find_png_companions(path: Path) -> list[Path]:
    return [file for file in (_find_color_file(path), _find_infrared_file(path)) if file]


def _find_color_file(path: Path) -> Path | None:
    if path.name.lower().endswith(_DEPTH_SUFFIX):
        return find_companion_file(path.parent, path.name[: -len(_DEPTH_SUFFIX)], *COLOR_SUFFIXES)
    for name in "color", "rgb", "image", "Color", "RGB":
        directory = Path(os.path.abspath(path)).parents[1] / name
        if directory.is_dir():
            color_path = find_companion_file(directory, path.stem, ".png", ".jpg", ".jpeg")
            return color_path or _find_color_by_timestamp(path, directory)
    return None


def _find_infrared_file(path: Path) -> Path | None:
    has_suffix = path.name.lower().endswith(_DEPTH_SUFFIX)
    stem = path.name[: -len(_DEPTH_SUFFIX)] if has_suffix else path.stem
    return find_companion_file(path.parent, stem, INFRARED_SUFFIX)


def _find_color_by_timestamp(depth_path: Path, color_directory: Path) -> Path | None:
    """Return the image nearest in time to `depth_path`, if it is within `MAX_COLOR_SKEW_S`.

    TUM RGB-D files are named by timestamp, which differs slightly between the two cameras.
    """
    depth_time = _parse_timestamp(depth_path)
    if depth_time is None:
        return None
    images = _list_by_timestamp(color_directory, color_directory.stat().st_mtime_ns)
    index = bisect(images, depth_time, key=lambda image: image[0])
    neighbors = images[max(index - 1, 0) : index + 1]
    by_skew = sorted((abs(timestamp - depth_time), path) for timestamp, path in neighbors)
    return next((path for skew_s, path in by_skew if skew_s <= MAX_COLOR_SKEW_S), None)


@lru_cache(4)
def _list_by_timestamp(directory: Path, _mtime_ns: int) -> list[tuple[float, Path]]:
    """Return the sorted (timestamp, path) pairs in `directory`. `_mtime_ns` is a cache key."""
    return sorted(
        (timestamp, path) for path in directory.iterdir() if (timestamp := _parse_timestamp(path))
    )


def _parse_timestamp(path: Path) -> float | None:
    return float(path.stem) if re.fullmatch(r"\d+\.\d+", path.stem) else None


def _load_nearest_camera(path: Path) -> CameraParameters:
    for directory in Path(os.path.abspath(path)).parents:
        if file := find_companion_file(directory, "", *CAMERA_FILE_NAMES):
            return _read_camera(file)
    raise UnreadableScanError(
        "no camera.json in this directory or above; write one with width, height, "
        "intrinsic_matrix and depth_scale (counts per metre)"
    )


def _read_camera(file: Path) -> CameraParameters:
    if file.stat().st_size > MAX_CAMERA_FILE_BYTES:
        raise UnreadableScanError(f"{file} is larger than {MAX_CAMERA_FILE_BYTES:,} bytes")
    try:
        fields = json.loads(file.read_bytes())
        # Default only for Open3D's exact fields, so that a misspelled `depth_scale` is an error.
        if isinstance(fields, dict) and fields.keys() == {"width", "height", "intrinsic_matrix"}:
            fields["depth_scale"] = OPEN3D_DEPTH_SCALE
        return msgspec.convert(fields, CameraParameters, strict=False)
    except (ValueError, RecursionError) as error:
        raise UnreadableScanError(f"{file}: {error}") from error
