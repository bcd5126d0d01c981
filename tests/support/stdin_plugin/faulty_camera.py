"""A live camera that watches a wall. The file `options.fault_file` names its current fault."""

import time
from pathlib import Path

import numpy as np

from rangegate.drivers.protocol import Frame
from rangegate.matcher.scan import Intrinsics, Scan

SHAPE = (48, 64)


class FaultyCamera:
    live = True

    def __init__(self, options):
        self._fault_file = Path(options["fault_file"])
        self._rng = np.random.default_rng()
        with self._fault_file.with_suffix(".opened").open("a") as open_log:
            print(file=open_log)

    def capture(self):
        time.sleep(0.1)
        while (fault := self._fault_file.read_text()) == "hung":
            time.sleep(0.1)
        depth = 2500 + self._rng.normal(0, 2, SHAPE) * (fault != "frozen")
        color = 100 + self._rng.integers(4, size=(*SHAPE, 3)) * (fault != "stalled color")
        scan = Scan.from_depth(
            depth * (fault != "no depth"),
            Intrinsics(60, 60, 31.5, 23.5),
            color * (fault != "black color"),
        )
        return Frame("wall", scan, part="stream")

    def close(self):
        pass
