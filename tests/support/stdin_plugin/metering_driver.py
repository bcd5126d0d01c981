"""The `stdin` driver, which also appends each metering target to the file `options.log`."""

import json
from pathlib import Path

from stdin_driver import StdinDriver


class MeteringDriver(StdinDriver):
    def __init__(self, options):
        super().__init__(options)
        self._log_path = Path(options["log"])

    def set_metering_target(self, position):
        with self._log_path.open("a") as log_file:
            print(json.dumps(position), file=log_file)
