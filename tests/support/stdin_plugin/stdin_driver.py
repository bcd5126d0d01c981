"""A third-party live driver. Each line on stdin, [path, age_s, part], is a frame."""

import io
import json
import time

from rangegate.drivers.formats import read_scan
from rangegate.drivers.protocol import Frame


class StdinDriver:
    live = True

    def __init__(self, options):
        self._input = io.FileIO(0, closefd=False)  # the next instance reuses stdin

    def capture(self):
        path, age_s, part = json.loads(self._input.readline())
        return Frame(path, read_scan(path), time.monotonic() - age_s, part)

    def close(self):
        self._input.close()
