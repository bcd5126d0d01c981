"""Live drivers that return saved scans."""

import json
import pickle
import time
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from rangegate.drivers.protocol import Frame
from rangegate.drivers.realsense import RealSenseDriver
from rangegate.matcher.scan import Scan


class SingleScanDriver:
    """Returns each saved scan once, and records when it was in memory."""

    live = True

    def __init__(self, options):
        self._directory, self._pause_s = Path(options["directory"]), options["pause_s"]
        self._scan_paths = iter(sorted(self._directory.glob("*.scan")))
        self._capture_times = []

    def capture(self):
        if (path := next(self._scan_paths, None)) is None:
            return None
        time.sleep(self._pause_s)  # leave the CPU idle while the last event is delivered
        scan = pickle.loads(path.read_bytes())
        # A frame seen in an earlier run would be refused as repeated.
        scan.points.reshape(-1, 3)[scan.valid.argmax(), 2] += np.random.default_rng().random()
        self._capture_times.append(time.monotonic())
        return Frame(path.name, scan, self._capture_times[-1])

    def close(self):
        np.save(self._directory / "times.npy", self._capture_times)


class UsageMeter:
    """Measures this process's CPU load and disk writes from its creation."""

    def __init__(self):
        self.started_at = time.monotonic()
        self._initial_cpu_s, self._initial_bytes = time.process_time(), _read_written_bytes()

    def save_usage(self, directory, **counts):
        cpu_s, elapsed_s = (
            time.process_time() - self._initial_cpu_s,
            time.monotonic() - self.started_at,
        )
        written_bytes = _read_written_bytes() - self._initial_bytes
        usage = {"cpu_load": cpu_s / elapsed_s, "written_bytes": written_bytes}
        (directory / "usage").write_text(json.dumps(usage | counts))


class StreamDriver:
    """Loops each scene's frames at a camera's frame rate."""

    live = True

    def __init__(self, options):
        self._directory = Path(options["directory"])
        self._intrinsics, self._fps, scenes = pickle.loads(
            (self._directory / "scenes").read_bytes()
        )
        scene_lengths = ((frames, round(seconds * self._fps)) for frames, seconds in scenes)
        self._frames = enumerate(
            images
            for frames, frame_count in scene_lengths
            for images in islice(cycle(frames), frame_count)
        )
        self._meter, self._rng = None, np.random.default_rng()

    def capture(self):
        if images := self.skip():
            depth, color = images
            depth[0, :4] = self._rng.integers(2000, 3000, 4)  # avoid rejection as a repeated frame
            return Frame("", Scan.from_depth(depth, self._intrinsics, color), part="stream")
        self._meter.save_usage(self._directory)
        return None

    def skip(self):
        self._meter = self._meter or UsageMeter()
        for index, images in self._frames:
            time.sleep(max(self._meter.started_at + index / self._fps - time.monotonic(), 0))
            return images
        return None

    def close(self):
        pass


class PlaybackDriver(RealSenseDriver):
    """The RealSense driver on a recording that plays in real time, so that frames can be lost."""

    def __init__(self, options):
        import pyrealsense2

        self._directory, context = Path(options["directory"]), pyrealsense2.context()
        self._device = context.load_device(str(self._directory / "camera.db3"))
        super().__init__({}, context)
        self._last_number, self._numbers, self._meter = options["frame_count"], [], UsageMeter()

    def capture(self):
        if self._numbers and self._numbers[-1] >= self._last_number:
            lost_count = self._numbers[-1] - self._numbers[0] + 1 - len(self._numbers)
            self._meter.save_usage(self._directory, lost_frames=lost_count)
            return None
        frame = super().capture()
        self._numbers.append(int(frame.label.rpartition("#")[2]))
        return frame


def _read_written_bytes():
    counters = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return int(counters["write_bytes"])
