"""Reads the RealSense Viewer's snapshots and recordings.

A snapshot is `NAME_Depth.raw` with `NAME_Depth_metadata.csv`. Its color image is not used, because
the color camera's extrinsics are not saved.
"""

import re
from contextlib import closing
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np

from rangegate.drivers.formats.depth_png import MAX_CAMERA_FILE_BYTES, IntrinsicValue
from rangegate.drivers.formats.files import find_companion_file
from rangegate.drivers.limits import check_grid_size
from rangegate.drivers.protocol import ScannerError, UnreadableScanError
from rangegate.drivers.realsense import RealSenseDriver
from rangegate.matcher.detection.face_locator import locate_nearest_face
from rangegate.matcher.detection.quality import get_capture_hint, meets_quality_limits
from rangegate.matcher.model import DEFAULT_MODEL
from rangegate.matcher.scan import Intrinsics, Scan

SNAPSHOT_METADATA_SUFFIX = "_metadata.csv"
# The Viewer saves these with a snapshot. Its depth PNG is a false-color preview.
SNAPSHOT_COMPANION_SUFFIXES = (SNAPSHOT_METADATA_SUFFIX, "_depth.png", "_color.png", "_color.raw")

RECORDING_SUFFIXES = (".bag", ".db3")
MAX_RECORDING_FRAMES = 900  # 30 s at 30 fps
RECORDING_FRAME_STRIDE = 5  # six frames per second

_METADATA_FIELD = re.compile(r'(?m)^"?([a-z ]+?) *"?[,;\t] *"?([^,;\t"\s]+)[",;\t ]*$')


class _Metadata(msgspec.Struct, rename={"width": "resolution x", "height": "resolution y"}):
    width: int
    height: int
    fx: IntrinsicValue
    fy: IntrinsicValue
    ppx: IntrinsicValue
    ppy: IntrinsicValue

    def __post_init__(self) -> None:
        if min(self.width, self.height, self.fx, self.fy) < 1:
            raise ValueError("the resolution and the focal lengths must be in pixels")


def read_snapshot(path: Path) -> Scan:
    camera = _read_metadata(path)
    check_grid_size(camera.height, camera.width)
    if path.stat().st_size != 2 * camera.width * camera.height:
        raise UnreadableScanError(
            f"truncated, or not the {camera.width} x {camera.height} image that its metadata states"
        )
    depth = np.fromfile(path, "<u2").reshape(camera.height, camera.width)
    return Scan.from_depth(depth, Intrinsics(camera.fx, camera.fy, camera.ppx, camera.ppy))


def _read_metadata(path: Path) -> _Metadata:
    if (file := find_companion_file(path.parent, path.stem, SNAPSHOT_METADATA_SUFFIX)) is None:
        raise UnreadableScanError(
            f"{path.stem}{SNAPSHOT_METADATA_SUFFIX}, which describes the camera, is missing"
        )
    with file.open(encoding="utf-8-sig") as stream:
        fields = dict(_METADATA_FIELD.findall(stream.read(MAX_CAMERA_FILE_BYTES).lower()))
    try:
        return msgspec.convert(fields, _Metadata, strict=False)
    except ValueError as error:
        raise UnreadableScanError(f"{file.name}: {error}") from error


def _rank_scan(scan: Scan) -> tuple[int, float]:
    """Return a sort key for `scan`, lowest for the best face: by quality, then off-axis angle."""
    face = locate_nearest_face(scan, DEFAULT_MODEL)
    if face is None:
        return 3, 0.0
    if not meets_quality_limits(face):
        return 2, 0.0
    return int(get_capture_hint(face) is not None), face.off_axis_angle_deg


def read_recording(path: Path) -> Scan:
    """Return the frame of the recording at `path` that shows a face best."""
    try:
        with closing(RealSenseDriver({"recording": str(path), "delays": False})) as driver:
            frames = islice(
                iter(driver.capture, None), 0, MAX_RECORDING_FRAMES, RECORDING_FRAME_STRIDE
            )
            scans = (frame.scan for frame in frames if frame and isinstance(frame.scan, Scan))
            best_scan = min(scans, key=_rank_scan, default=None)
    except ScannerError as error:
        raise ValueError(f"truncated or corrupt: {error}") from error
    if best_scan is None:
        raise ValueError("the recording has no frames")
    return best_scan
