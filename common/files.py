"""Durable and atomic writes of private files, and size-limited TOML parsing."""

import os
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# The time and memory that tomllib needs for a dotted key grow with the square of its parts.
MAX_TOML_BYTES = 64 << 10
MAX_DOTS_PER_LINE = 200


def write_private_file(path: Path, content: bytes, *, exclusive: bool = False) -> None:
    """Write and fsync `content`, creating `path` with mode 0600.

    With `exclusive`, raise FileExistsError if `path` exists.
    """
    mode = "xb" if exclusive else "wb"
    with open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def atomic_write(path: Path, mode: int = 0o600) -> Iterator[Path]:
    """Yield a temporary path, which atomically replaces `path` if the block succeeds."""
    with tempfile.TemporaryDirectory(prefix=".rangegate-", dir=path.parent) as directory:
        temp_path = Path(directory, path.name)
        yield temp_path
        temp_path.chmod(mode)
        fsync_path(temp_path)
        temp_path.replace(path)
    fsync_path(path.parent)


def replace_private_file(path: Path, content: bytes) -> None:
    with atomic_write(path) as temp_path:
        write_private_file(temp_path, content)


def fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def get_systemd_credential_path(name: str) -> Path | None:
    """Return the path of the systemd credential `name`, or None if the unit has no credentials."""
    directory = os.environ.get("CREDENTIALS_DIRECTORY")
    return Path(directory, name) if directory else None


def is_group_or_world_accessible(path: Path) -> bool:
    # systemd protects a credential with an ACL, whose mask appears as a group permission.
    return bool(path.stat().st_mode & 0o077) and path != get_systemd_credential_path(path.name)


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the TOML file `path`. Raises OSError, or ValueError if it is invalid or too large."""
    with path.open(encoding="utf-8-sig") as file:
        text = file.read(MAX_TOML_BYTES + 1)
    if len(text) > MAX_TOML_BYTES:
        raise ValueError(f"larger than {MAX_TOML_BYTES:,} bytes")
    if any(line.count(".") > MAX_DOTS_PER_LINE for line in text.split("\n")):
        raise ValueError(f"a line has over {MAX_DOTS_PER_LINE} dots")
    try:
        return tomllib.loads(text)
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
