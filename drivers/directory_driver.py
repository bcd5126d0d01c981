"""The `folder` driver: watches a directory into which a scanner's software saves each scan."""

import os
import stat
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import msgspec

from rangegate.common.sleep import sleep
from rangegate.drivers.directory_watcher import DirectoryWatcher, FileVersion, get_file_version
from rangegate.drivers.file_settings import DEFAULT_FILE_SETTINGS, FileSettings
from rangegate.drivers.formats import (
    AMBIGUOUS_TEXT_SUFFIXES,
    VIVID_NATIVE_SUFFIXES,
    find_image_files,
    is_scan_file,
)
from rangegate.drivers.formats.depth_png import INFRARED_SUFFIX
from rangegate.drivers.formats.xyz import is_point_text_file
from rangegate.drivers.isolated_reader import IsolatedReader
from rangegate.drivers.protocol import Frame, NobodyThere, ScannerError, UnreadableScanError
from rangegate.matcher.scan import Scan

POLL_INTERVAL_S = 0.03
IDLE_TIMEOUT_S = 0.5
INCOMPLETE_FILE_TIMEOUT_S = 5.0  # how long an unreadable file may still be incomplete

Seconds = Annotated[float, msgspec.Meta(ge=0, le=10)]

_reader = IsolatedReader()  # shared, so that it survives when the daemon replaces the driver


class DirectoryOptions(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    folder: Annotated[str, msgspec.Meta(min_length=1)]
    settle_s: Seconds = 0.2
    color_wait_s: Seconds = 1.5
    delete: bool = False
    files: FileSettings = DEFAULT_FILE_SETTINGS


@dataclass
class _PendingFile:
    """A scan file and its image files, which have had `versions` since `unchanged_since`."""

    versions: dict[Path, FileVersion | None]
    unchanged_since: float
    read_error: UnreadableScanError | None = None

    def get_image_lags(self, scan_path: Path) -> tuple[float | None, float | None]:
        """Return how much newer than `scan_path` its color and infrared files are, if any."""
        mtimes = {file: version.mtime for file, version in self.versions.items() if version}
        scan_mtime = mtimes.pop(scan_path)
        color_lags: list[float] = []
        infrared_lags: list[float] = []
        for file, mtime in mtimes.items():
            is_infrared = file.name.lower().endswith(INFRARED_SUFFIX)
            (infrared_lags if is_infrared else color_lags).append(mtime - scan_mtime)
        return max(color_lags, default=None), max(infrared_lags, default=None)


class DirectoryDriver:
    live = True

    def __init__(self, options: Mapping[str, object]) -> None:
        self._options = msgspec.convert(options, DirectoryOptions)
        self._directory = Path(self._options.folder).absolute()
        self._watcher: DirectoryWatcher | None = None
        self._pending_files: dict[Path, _PendingFile] = {}
        try:
            self._scan_directory()
        except PermissionError as error:
            raise ValueError(str(error)) from error
        except OSError:
            pass  # a network share may be mounted later; `capture` reports it until then
        with suppress(ScannerError):  # `capture` retries, and reports the error
            _reader.start()

    def capture(self) -> Frame:
        deadline = time.monotonic() + IDLE_TIMEOUT_S
        while time.monotonic() < deadline:
            try:
                for path in self._scan_directory():
                    if frame := self._read_if_complete(path):
                        return frame
            except OSError as error:
                # Omit the file name: subscribers see this, and it may identify the subject.
                raise ScannerError(f"{self._directory}: {error.strerror or error}") from error
            sleep(POLL_INTERVAL_S)
        raise NobodyThere

    def close(self) -> None:
        self._pending_files.clear()

    def _scan_directory(self) -> list[Path]:
        """Return the unprocessed files, ordered by the time of their last observed change."""
        _check_not_world_writable(self._directory)
        if self._options.delete and not os.access(self._directory, os.W_OK):
            raise PermissionError(f"`delete` is set, but {self._directory} is not writable")
        if self._watcher is None:
            self._watcher = DirectoryWatcher(self._directory, _is_candidate_name)
        previous_files, self._pending_files = self._pending_files, {}
        for path in self._watcher.poll_changed_files():
            image_paths = find_image_files(path) or []
            versions = {file: get_file_version(file) for file in [path, *image_paths]}
            pending = previous_files.get(path)
            if pending is None or pending.versions != versions:
                pending = _PendingFile(versions, unchanged_since=time.monotonic())
            self._pending_files[path] = pending
        return sorted(
            self._pending_files, key=lambda path: (self._pending_files[path].unchanged_since, path)
        )

    def _read_if_complete(self, path: Path) -> Frame | None:
        """Read the scan at `path`, or return None while it may still be incomplete."""
        pending, color_wait_s = self._pending_files[path], self._options.color_wait_s
        scan_version = pending.versions[path]
        unchanged_s = time.monotonic() - pending.unchanged_since
        settle_s = INCOMPLETE_FILE_TIMEOUT_S if pending.read_error else self._options.settle_s
        if scan_version is None or unchanged_s < settle_s:
            return None
        assert self._watcher
        is_text = path.name.lower().endswith(AMBIGUOUS_TEXT_SUFFIXES)
        if is_text and not is_point_text_file(str(path)):
            self._watcher.mark_processed(path, scan_version)  # an unrelated text file
            return None

        # Software that reuses a file name leaves the previous subject's image beside the new scan.
        color_lag_s, infrared_lag_s = pending.get_image_lags(path)
        has_color, has_infrared = (
            lag_s is not None and lag_s >= -color_wait_s for lag_s in (color_lag_s, infrared_lag_s)
        )
        is_stale = any(
            lag_s < -color_wait_s for lag_s in filter(None, (color_lag_s, infrared_lag_s))
        )
        expects_image = find_image_files(path) is not None
        is_image_pending = is_stale or not (has_color or has_infrared)
        if expects_image and is_image_pending and unchanged_s < color_wait_s:
            return None

        scan = pending.read_error or _read_scan_file(path, self._options.files)
        if any(get_file_version(file) != version for file, version in pending.versions.items()):
            return None
        if not isinstance(scan, Scan) and not pending.read_error:
            pending.read_error = scan
            return None
        if isinstance(scan, Scan) and expects_image:
            color = scan.color if has_color else None
            scan = replace(scan, color=color, infrared=scan.infrared if has_infrared else None)

        self._watcher.mark_processed(path, scan_version)
        if self._options.delete:
            for file in pending.versions:
                if file.parent == path.parent and file.name.startswith(path.name.split(".")[0]):
                    file.unlink(missing_ok=True)
        # The age comes from the modification times, so an old scan that is moved in is stale.
        image_lag_s = max(color_lag_s or 0, infrared_lag_s or 0, 0)
        age_s = time.time() - scan_version.mtime - min(image_lag_s, color_wait_s)
        captured_at = min(time.monotonic() - age_s, pending.unchanged_since)
        return Frame(path.name, scan, captured_at)


def _is_candidate_name(name: str) -> bool:
    return is_scan_file(name) or name.lower().endswith(
        (*AMBIGUOUS_TEXT_SUFFIXES, *VIVID_NATIVE_SUFFIXES)
    )


def _read_scan_file(path: Path, settings: FileSettings) -> Scan | UnreadableScanError:
    if path.stat().st_mode & stat.S_IWOTH:
        return UnreadableScanError("every user can write to the file; save it with umask 002")
    return _reader.read_scan(path, settings)


def _check_not_world_writable(directory: Path) -> None:
    """Raise PermissionError if every user can write to `directory`, or replace it.

    Write access is enough to inject a scan of any subject.
    """
    resolved = directory.resolve(strict=True)
    for path in resolved, *resolved.parents, *directory.parents:
        mode = path.stat().st_mode
        if mode & stat.S_IWOTH and (path == resolved or not mode & stat.S_ISVTX):
            raise PermissionError(f"every user can write to {path}; run chmod o-w on it")
