"""Replays scan files with the timing and faults of a Konica Minolta Vivid 910."""

import os
import time
from collections.abc import Mapping
from typing import Annotated, Literal, NamedTuple

import msgspec

from rangegate.common.sleep import sleep
from rangegate.drivers.file_settings import DEFAULT_FILE_SETTINGS, FileSettings
from rangegate.drivers.formats import find_scans, read_frame
from rangegate.drivers.formats.text_parsing import parse_decimals
from rangegate.drivers.protocol import Frame, FrameMode, ScannerError
from rangegate.matcher.scan import Scan

InjectedFault = Literal["busy", "out_of_distance", "transfer_error", "unplugged"]


class CycleTiming(NamedTuple):
    """The duration of each phase of a capture cycle."""

    sweep_s: float
    color_s: float
    transfer_s: float


# Approximate: not checked against the datasheet or a device.
CYCLE_TIMINGS = {"fine": CycleTiming(2.5, 0.5, 1.5), "fast": CycleTiming(0.3, 0.5, 1.0)}
NO_DELAY = CycleTiming(0, 0, 0)
UNPLUGGED_FAILURE_COUNT = 3


class ReplayOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    folder: str
    mode: Literal["fine", "fast"] = "fast"
    delays: bool = True
    range_mm: tuple[float, float] = (500, 2500)
    faults: dict[int, InjectedFault] = {}  # by scan number, from 1
    approach: Annotated[int, msgspec.Meta(ge=1)] = 1  # scans per multi-frame attempt
    files: FileSettings = DEFAULT_FILE_SETTINGS

    def __post_init__(self) -> None:
        if not 0 <= self.range_mm[0] < self.range_mm[1]:
            raise ValueError(f"range_mm must be [near, far], not {list(self.range_mm)}")


class ReplayDriver:
    """Runs one trigger-sweep-transfer cycle per file. A failed cycle retries the same file."""

    live = False

    def __init__(self, options: Mapping[str, object]) -> None:
        self._options = msgspec.convert(options, ReplayOptions, str_keys=True)
        self._timing = CYCLE_TIMINGS[self._options.mode] if self._options.delays else NO_DELAY
        self._paths = find_scans(self._options.folder)
        if not self._paths:
            raise ValueError(f"no scans in {self._options.folder}")
        # Warm up each format's reader, whose load time would make its first frame stale.
        path_by_suffix = {os.path.splitext(path)[1].lower(): path for path in self._paths}
        for path in path_by_suffix.values():
            read_frame(path, self._options.files)
        parse_decimals(b"0", 1)
        self._delivered_count = 0
        self._failure_count = 0

    def capture(self) -> Frame | None:
        if self._delivered_count >= len(self._paths):
            return None
        self._simulate_trigger()
        frame = self._transfer_frame(captured_at=self._simulate_sweep())
        self._delivered_count += 1
        self._failure_count = 0
        return frame

    def close(self) -> None:
        self._paths = []

    def _simulate_trigger(self) -> None:
        self._inject_fault("unplugged", "device not found", repeat_count=UNPLUGGED_FAILURE_COUNT)
        self._inject_fault("busy", "scanner is busy")

    def _simulate_sweep(self) -> float:
        """Wait for the range and color exposures, and return the time at which they ended."""
        sleep(self._timing.sweep_s)
        self._inject_fault("out_of_distance", "subject is out of distance")
        sleep(self._timing.color_s)
        return time.monotonic()

    def _transfer_frame(self, captured_at: float) -> Frame:
        sleep(self._timing.transfer_s)
        self._inject_fault("transfer_error", "SCSI transfer error")
        frame = read_frame(self._paths[self._delivered_count], self._options.files)
        scan = self._clip_to_range(frame.scan) if isinstance(frame.scan, Scan) else frame.scan
        return Frame(frame.label, scan, captured_at, self._get_frame_mode())

    def _get_frame_mode(self) -> FrameMode:
        scan_number, attempt_length = self._delivered_count + 1, self._options.approach
        if attempt_length == 1:
            return "alone"
        return "more" if scan_number % attempt_length and scan_number < len(self._paths) else "last"

    def _clip_to_range(self, scan: Scan) -> Scan:
        near_mm, far_mm = self._options.range_mm
        depth = scan.points[..., 2]
        range_mask = (near_mm <= depth) & (depth <= far_mm)
        return Scan.from_points(scan.points, range_mask, scan.color, scan.infrared)

    def _inject_fault(self, fault: InjectedFault, message: str, repeat_count: int = 1) -> None:
        """Raise ScannerError up to `repeat_count` times, if `fault` is configured for this scan."""
        if (
            self._options.faults.get(self._delivered_count + 1) == fault
            and self._failure_count < repeat_count
        ):
            self._failure_count += 1
            raise ScannerError(message)
