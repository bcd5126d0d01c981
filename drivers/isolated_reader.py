"""Reads scan files in a child process, so that no file can crash, hang or bloat the daemon."""

import pickle
import select
import signal
import subprocess
import sys
import threading
from pathlib import Path

import structlog

from rangegate.drivers.file_settings import FileSettings
from rangegate.drivers.formats import read_scan
from rangegate.drivers.formats.warmup import warm_up_readers
from rangegate.drivers.protocol import ScannerError, UnreadableScanError
from rangegate.matcher.scan import Scan
from rangegate.matcher.workers import keep_freed_memory

READ_TIMEOUT_S = 15.0  # longer than any `events.expiry_s`, so the scan would be stale anyway
STARTUP_TIMEOUT_S = 240.0  # the first start compiles the readers


class IsolatedReader:
    """Runs one child process, and respawns it on failure. The child exits with its parent."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        self._is_ready = False

    def start(self) -> None:
        """Start the child process, and block until it is ready to read."""
        with self._lock:
            self._ensure_ready()

    def read_scan(self, path: Path, settings: FileSettings) -> Scan | UnreadableScanError:
        """Read `path` with `sensor_only=True`. An error is returned, not raised."""
        with self._lock:
            child = self._ensure_ready()
            assert child.stdin
            try:
                pickle.dump((path, settings), child.stdin)
                child.stdin.flush()
                result = self._receive_result(READ_TIMEOUT_S)
            except (OSError, EOFError, pickle.UnpicklingError) as error:
                self._spawn_child()  # now, so that it is nearly ready for the next scan
                if isinstance(error, TimeoutError):
                    return UnreadableScanError(
                        f"the file took too long to read; the timeout is {READ_TIMEOUT_S:g} s"
                    )
                return UnreadableScanError("the file crashed the reader")
        assert isinstance(result, Scan | UnreadableScanError)
        return result

    def _ensure_ready(self) -> subprocess.Popen[bytes]:
        child = self._child if self._child and self._child.poll() is None else self._spawn_child()
        if not self._is_ready:
            try:
                self._receive_result(STARTUP_TIMEOUT_S)
            except (OSError, EOFError) as error:
                child.kill()
                raise ScannerError("the process that reads scan files did not start") from error
            self._is_ready = True
        return child

    def _spawn_child(self) -> subprocess.Popen[bytes]:
        if self._child:
            self._child.kill()
            self._child.communicate()
        # -P keeps the working directory, which may be the watched directory, out of sys.path.
        command = [sys.executable, "-P", "-m", __name__]
        self._child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._is_ready = False
        return self._child

    def _receive_result(self, timeout_s: float) -> object:
        assert self._child and self._child.stdout
        if not select.select([self._child.stdout], [], [], timeout_s)[0]:
            raise TimeoutError
        return pickle.load(self._child.stdout)


def _serve_requests() -> None:
    for signal_number in signal.SIGINT, signal.SIGHUP:  # the daemon handles these
        signal.signal(signal_number, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    # stdout carries the results, so log to stderr, which the daemon's log includes.
    structlog.configure(
        [structlog.processors.add_log_level, structlog.processors.JSONRenderer()],
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )
    keep_freed_memory()
    warm_up_readers()
    result: Scan | UnreadableScanError | None = None
    while True:
        pickle.dump(result, sys.stdout.buffer, protocol=5)
        sys.stdout.flush()
        try:
            path, settings = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            result = read_scan(path, settings, sensor_only=True)
        except Exception as error:  # a bug in a reader fails only this file
            result = UnreadableScanError(str(error))


if __name__ == "__main__":
    _serve_requests()
