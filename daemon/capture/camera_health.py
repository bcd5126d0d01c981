"""Detects a streaming camera that delivers frames but no longer sees."""

from dataclasses import replace
from enum import Enum
from typing import NamedTuple, Self

import numpy as np

from rangegate.daemon.events.problems import HealthProblem, ProblemCode
from rangegate.drivers.protocol import Frame
from rangegate.matcher.arrays import FloatArray, PixelArray
from rangegate.matcher.scan import Scan

SAMPLE_INTERVAL_S = 0.5  # longer than the frame interval of the slowest color stream
FAULT_DELAY_S = 5.0
INITIAL_REOPEN_INTERVAL_S = 10.0
MAX_REOPEN_INTERVAL_S = 600.0
_PIXEL_STRIDE = 4
_BLACK_LEVEL = 3  # of 255


class CameraFault(Enum):
    NO_DEPTH = HealthProblem(ProblemCode.SCANNER_FAILED, "scanner: it measures no depth")
    FROZEN = HealthProblem(ProblemCode.SCANNER_FAILED, "scanner: it repeats one frame")
    BLACK_COLOR = HealthProblem(ProblemCode.COLOR_FAILED, "colour: the image is black")
    STALLED_COLOR = HealthProblem(ProblemCode.COLOR_FAILED, "colour: the stream has stalled")


class ScanSample(NamedTuple):
    depth: FloatArray
    color: PixelArray | None
    has_infrared: bool

    @classmethod
    def from_scan(cls, scan: Scan) -> Self:
        grid = np.s_[::_PIXEL_STRIDE, ::_PIXEL_STRIDE]
        color = scan.color_frame.pixels if scan.color_frame else scan.color
        return cls(
            depth=scan.points[grid][..., 2].copy(),
            color=None if color is None else color[grid].copy(),
            has_infrared=scan.infrared is not None,
        )


def find_camera_fault(sample: ScanSample, previous: ScanSample) -> CameraFault | None:
    """Compare `sample` with a `previous` one. Sensor noise makes live images differ."""
    if not sample.depth.any():
        return CameraFault.NO_DEPTH
    if np.array_equal(sample.depth, previous.depth):
        return CameraFault.FROZEN
    if sample.color is None:
        return None if previous.color is None else CameraFault.STALLED_COLOR
    if sample.color.max() <= _BLACK_LEVEL:
        return None if sample.has_infrared else CameraFault.BLACK_COLOR  # a night door is dark
    is_repeated = previous.color is not None and np.array_equal(sample.color, previous.color)
    return CameraFault.STALLED_COLOR if is_repeated else None


class CameraHealthMonitor:
    """Reports a `fault` once it has lasted FAULT_DELAY_S, until the first good frame."""

    def __init__(self) -> None:
        self.fault: CameraFault | None = None
        self._previous_sample: ScanSample | None = None
        self._sampled_at = self._healthy_at = self._reopen_at = 0.0
        self._reopen_interval_s = INITIAL_REOPEN_INTERVAL_S

    def check_frame(self, frame: Frame) -> Frame:
        """Update `fault` from `frame`, and return the frame without any stalled color.

        That color could show one subject on the depth of another.
        """
        if frame.part != "stream" or not isinstance(frame.scan, Scan):
            self.fault = self._previous_sample = None
            return frame
        if self.fault or abs(frame.captured - self._sampled_at) >= SAMPLE_INTERVAL_S:
            self._add_sample(ScanSample.from_scan(frame.scan), frame.captured)
        if self.fault is CameraFault.STALLED_COLOR:
            return replace(frame, scan=frame.scan.with_color(None))
        return frame

    def consume_reopen_request(self) -> bool:
        """Return whether to reopen the device: at a fault's start, then at doubling intervals."""
        if not self.fault or self._sampled_at < self._reopen_at:
            return False
        self._reopen_at = self._sampled_at + self._reopen_interval_s
        self._reopen_interval_s = min(2 * self._reopen_interval_s, MAX_REOPEN_INTERVAL_S)
        return True

    def _add_sample(self, sample: ScanSample, now: float) -> None:
        previous = self._previous_sample
        fault = find_camera_fault(sample, previous) if previous else None
        if fault is None:
            self._healthy_at = self._reopen_at = now
            self._reopen_interval_s = INITIAL_REOPEN_INTERVAL_S
        self.fault = fault if now - self._healthy_at >= FAULT_DELAY_S else None
        if previous and sample.color is None:  # so that a missing image remains a fault
            sample = sample._replace(color=previous.color)
        self._previous_sample, self._sampled_at = sample, now
