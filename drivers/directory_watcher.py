"""Detects new and rewritten files in a directory, at a cost nearly independent of its size."""

import os
import stat
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

RELIST_INTERVAL_S = 1.0  # a directory's mtime may be too coarse to show a change
STAT_BATCH_SIZE = 500  # processed files checked for changes per poll, round-robin


class FileVersion(NamedTuple):
    inode: int
    size: int
    mtime: float


def get_file_version(path: Path) -> FileVersion | None:
    """Return the version of `path`, or None unless it is a regular file.

    Symbolic links are not followed, because they could point outside the directory.
    """
    try:
        file_stat = path.lstat()
    except FileNotFoundError:
        return None
    is_regular = stat.S_ISREG(file_stat.st_mode)
    return (
        FileVersion(file_stat.st_ino, file_stat.st_size, file_stat.st_mtime) if is_regular else None
    )


class DirectoryWatcher:
    """Polls `directory` for files that pass `name_filter`. Initial files count as processed."""

    def __init__(self, directory: Path, name_filter: Callable[[str], bool]) -> None:
        self._directory, self._name_filter = directory, name_filter
        self._listed_at = self._directory_mtime = 0.0
        self._processed = {name: get_file_version(directory / name) for name in self._list_names()}
        self._stat_queue = deque(self._processed)
        self._pending: set[str] = set()

    def poll_changed_files(self) -> list[Path]:
        """Return the files whose current version has not been marked as processed."""
        if (
            self._directory.stat().st_mtime != self._directory_mtime
            or time.monotonic() > self._listed_at + RELIST_INTERVAL_S
        ):
            names = self._list_names()
            self._pending |= names - self._processed.keys()
            if self._processed.keys() - names:
                self._processed = {
                    name: version for name, version in self._processed.items() if name in names
                }
                self._stat_queue = deque(name for name in self._stat_queue if name in names)
        for _ in range(min(STAT_BATCH_SIZE, len(self._stat_queue))):
            self._stat_queue.rotate(-1)
            name = self._stat_queue[-1]
            if get_file_version(self._directory / name) != self._processed[name]:
                self._pending.add(name)
        self._pending = {name for name in self._pending if get_file_version(self._directory / name)}
        return [self._directory / name for name in self._pending]

    def mark_processed(self, path: Path, version: FileVersion) -> None:
        if path.name not in self._processed:
            self._stat_queue.append(path.name)
        self._processed[path.name] = version
        self._pending.discard(path.name)

    def _list_names(self) -> set[str]:
        self._directory_mtime = self._directory.stat().st_mtime
        self._listed_at = time.monotonic()
        return {
            name
            for name in os.listdir(self._directory)
            if name[0] != "." and self._name_filter(name)
        }
