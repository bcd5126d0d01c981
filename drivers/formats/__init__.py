"""Finds and reads scan files, selecting the format by file name."""

import os
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rangegate.drivers.file_settings import DEFAULT_FILE_SETTINGS, FileSettings
from rangegate.drivers.formats import realsense_files
from rangegate.drivers.formats.bosphorus import find_bnt_companions, read_bnt
from rangegate.drivers.formats.depth_png import (
    CAMERA_FILE_NAMES,
    COLOR_SUFFIXES,
    INFRARED_SUFFIX,
    find_png_companions,
    is_in_depth_directory,
    read_depth_png,
)
from rangegate.drivers.formats.frgc import find_abs_companions, read_abs
from rangegate.drivers.formats.gltf import read_gltf
from rangegate.drivers.formats.obj import find_obj_companions, read_obj
from rangegate.drivers.formats.pcd import read_pcd
from rangegate.drivers.formats.ply import read_ply
from rangegate.drivers.formats.realsense_files import SNAPSHOT_COMPANION_SUFFIXES, read_snapshot
from rangegate.drivers.formats.stl import read_stl
from rangegate.drivers.formats.vrml import find_vrml_companions, read_vrml
from rangegate.drivers.formats.xyz import is_point_text_file, read_xyz
from rangegate.drivers.protocol import Frame, UnreadableScanError
from rangegate.drivers.rendering.geometry import Geometry
from rangegate.drivers.rendering.views import ScanView, select_view
from rangegate.matcher.scan import Scan


class ScanFormat(NamedTuple):
    reader: Callable[[Path], Scan | Geometry]
    companion_finder: Callable[[Path], list[Path] | None] = lambda _: None


FORMATS = {
    ".abs": ScanFormat(read_abs, find_abs_companions),
    ".abs.gz": ScanFormat(read_abs, find_abs_companions),
    ".depth.png": ScanFormat(read_depth_png, find_png_companions),
    "_depth.raw": ScanFormat(read_snapshot),
    ".pcd": ScanFormat(read_pcd),
    ".ply": ScanFormat(read_ply),
    ".obj": ScanFormat(read_obj, find_obj_companions),
    ".glb": ScanFormat(read_gltf),
    ".gltf": ScanFormat(read_gltf),
    ".stl": ScanFormat(read_stl),
    ".wrl": ScanFormat(read_vrml, find_vrml_companions),
    ".bnt": ScanFormat(read_bnt, find_bnt_companions),
    ".xyz": ScanFormat(read_xyz),
    ".xyzrgb": ScanFormat(read_xyz),
    ".pts": ScanFormat(read_xyz),
}
# Notes, tables and signature files have these suffixes too, so the content must be checked.
AMBIGUOUS_TEXT_SUFFIXES = (".txt", ".csv", ".asc")
VIVID_NATIVE_SUFFIXES = (".vvd", ".cdm", ".cam", ".cdk")
_COMPANION_SUFFIXES = (
    *COLOR_SUFFIXES,
    INFRARED_SUFFIX,
    ".ppm",
    ".mtl",
    *CAMERA_FILE_NAMES,
    *SNAPSHOT_COMPANION_SUFFIXES,
)
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff")
_SUFFIX_HINT = f"scan files end in {', '.join(FORMATS)}"


def is_scan_file(name: str) -> bool:
    """Check `name` alone. False for hidden files and for `AMBIGUOUS_TEXT_SUFFIXES`."""
    has_known_format = name.lower().endswith(tuple(FORMATS)) or is_in_depth_directory(name)
    return has_known_format and not os.path.basename(name).startswith(".")


def find_image_files(path: Path) -> list[Path] | None:
    """Return the existing image files of the scan at `path`, or None if it never uses any."""
    try:
        return detect_format(path).companion_finder(path) if path.is_file() else []
    except OSError, ValueError, struct.error, UnreadableScanError:
        return []  # `read_scan` reports the error


def find_scans(path: str) -> list[str]:
    """Return `path` if it is a file, or the non-hidden scans below it in sorted order."""
    if os.path.isdir(path):
        return list(_walk_directory(path, ancestors=frozenset()))
    return [path] if os.path.exists(path) else []


def expand_scan_paths(paths: Sequence[str]) -> list[str]:
    """Expand `paths` to scan files. A path without scans is kept, so that reading it fails."""
    # A shell glob such as `ada/*` also matches color files and notes.
    texture_directories = {
        os.path.dirname(path) for path in paths if path.lower().endswith((".obj", ".wrl", ".bnt"))
    }

    def is_auxiliary_file(path: str) -> bool:
        name = path.lower()
        if name.endswith(AMBIGUOUS_TEXT_SUFFIXES):
            return os.path.isfile(path) and not is_point_text_file(path)
        is_image = name.endswith(_IMAGE_SUFFIXES) and not is_scan_file(name)
        is_companion = name.endswith(_COMPANION_SUFFIXES) and not is_scan_file(name)
        return is_companion or (is_image and os.path.dirname(path) in texture_directories)

    scan_paths = [path for path in paths if not is_auxiliary_file(path)] or paths
    return [scan_path for path in scan_paths for scan_path in find_scans(path) or [path]]


def read_scan(
    path: str | Path, settings: FileSettings = DEFAULT_FILE_SETTINGS, sensor_only: bool = False
) -> Scan:
    """Read the scan at `path`. With `sensor_only`, reject anything but a single sensor view.

    Raises UnreadableScanError for any defect in the file or its companion files.
    """
    return read_view(path, settings, sensor_only).scan


def read_view(
    path: str | Path, settings: FileSettings = DEFAULT_FILE_SETTINGS, sensor_only: bool = False
) -> ScanView:
    """Read `path` like `read_scan`, keeping its coordinate frame and any 3D model."""
    file = Path(path)
    try:
        if file.is_dir():
            os.listdir(file)  # raises, so that an unreadable directory is not reported as empty
            raise UnreadableScanError(f"no scans in this directory; {_SUFFIX_HINT}")
        if not file.is_file():
            raise UnreadableScanError("no such file")
        if not file.stat().st_size:
            raise UnreadableScanError("the file is empty")
        with np.errstate(all="ignore"):  # missing points may hold anything
            content = detect_format(file).reader(file)
            view = (
                ScanView(content)
                if isinstance(content, Scan)
                else select_view(content, settings, sensor_only)
            )
            return view.rotate_view(settings.rotate)
    except struct.error as error:
        raise UnreadableScanError("the header is truncated") from error
    except MemoryError:
        raise UnreadableScanError("there is too little memory to read this file") from None
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UnreadableScanError(str(error)) from error


def read_frame(
    path: str, settings: FileSettings = DEFAULT_FILE_SETTINGS, sensor_only: bool = False
) -> Frame:
    """Read `path` like `read_scan`, but return any error in `Frame.scan` instead of raising."""
    try:
        return Frame(make_scan_label(path), read_scan(path, settings, sensor_only))
    except UnreadableScanError as error:
        return Frame(make_scan_label(path), error)


def make_scan_label(path: str) -> str:
    """Return `path` with the bytes that are not valid UTF-8 escaped."""
    return os.fsencode(path).decode(errors="backslashreplace")


def detect_format(file: Path) -> ScanFormat:
    name = file.name.lower()
    for suffix, scan_format in FORMATS.items():
        if name.endswith(suffix):
            return scan_format
    if is_in_depth_directory(str(file.absolute())):
        return FORMATS[".depth.png"]
    if name.endswith(realsense_files.RECORDING_SUFFIXES):
        return ScanFormat(realsense_files.read_recording)
    if name.endswith(AMBIGUOUS_TEXT_SUFFIXES):
        return ScanFormat(read_xyz)
    if name.endswith(VIVID_NATIVE_SUFFIXES):
        raise UnreadableScanError(
            "only Konica Minolta's software reads the Vivid's own files; open this in the Polygon "
            "Editing Tool and export it as VRML 2.0 (.wrl), OBJ, STL or ASCII points"
        )
    if name.endswith(".png"):
        raise UnreadableScanError(
            "a PNG states no depth scale or intrinsics; name a depth image NAME.depth.png "
            "or put it in a directory named depth, and "
            "write a camera.json with width, height, intrinsic_matrix and depth_scale beside it"
        )
    raise UnreadableScanError(f"unknown format; {_SUFFIX_HINT}")


def _walk_directory(directory: str, ancestors: frozenset[str]) -> Iterator[str]:
    real_path = os.path.realpath(directory)
    if real_path in ancestors:  # a symbolic link that loops
        return
    if not os.access(directory, os.R_OK):
        yield directory  # reading it reports the error; skipping it would hide its scans
        return
    paths = [
        os.path.join(directory, name)
        for name in sorted(os.listdir(directory))
        if not name.startswith(".")
    ]
    has_scans = False
    for path in paths:
        if os.path.isdir(path):
            scan_paths = list(_walk_directory(path, ancestors | {real_path}))
        else:
            is_point_text = path.lower().endswith(AMBIGUOUS_TEXT_SUFFIXES) and is_point_text_file(
                path
            )
            scan_paths = [path] if is_point_text or is_scan_file(path) else []
        has_scans |= bool(scan_paths)
        yield from scan_paths
    if not has_scans:  # the error for a native Vivid file explains how to export it
        yield from (path for path in paths if path.lower().endswith(VIVID_NATIVE_SUFFIXES))
