"""A live driver that generates the frames and faults specified by the harness's scene file."""

import functools
import itertools
import threading
import time
from pathlib import Path

import msgspec
import numpy as np

from rangegate.drivers.formats import read_scan
from rangegate.drivers.protocol import Frame, ScannerError
from rangegate.matcher import recognizer
from rangegate.matcher.scan import Intrinsics, Scan
from rangegate.matcher.scoring.cascade import run_cascade

_read_cached_scan = functools.cache(read_scan)


class Scene(msgspec.Struct):
    face: str
    face_every: int = 1  # the frames between show a small wall
    pause_s: float = 0.0
    fault: str | None = None


class SceneDriver:
    live = True

    def __init__(self, options):
        self._directory = Path(options["directory"])
        self._frame_counter = itertools.count()
        self._rng = np.random.default_rng()  # unseeded: a repeated frame is never accepted

    def capture(self):
        scene = msgspec.json.decode((self._directory / "scene").read_bytes(), type=Scene)
        recognizer.run_cascade = _raise_matcher_fault if scene.fault == "matcher" else run_cascade
        if scene.fault in ("hung", "crashing", "unplugged"):
            self._inject_fault(scene.fault)
        time.sleep(scene.pause_s)
        if next(self._frame_counter) % scene.face_every:
            wall = self._rng.normal(1000, 1, (8, 8))
            return Frame("wall", Scan.from_depth(wall, Intrinsics(500, 500, 4, 4)))
        face = _read_cached_scan(scene.face)
        shift = self._rng.normal(0, 0.02, (len(face.points), 1, 3)).astype(np.float32)
        return Frame("face", Scan.from_points(face.points + shift, face.valid, face.color))

    def close(self):
        pass

    def _inject_fault(self, fault):
        with (self._directory / "attempts").open("a") as attempts:
            print(time.monotonic(), file=attempts)
        if fault == "hung":
            threading.Event().wait()
        raise ScannerError("unplugged") if fault == "unplugged" else ZeroDivisionError("crashing")


def _raise_matcher_fault(*_, **__):
    raise FloatingPointError("fault injected by the soak test")
