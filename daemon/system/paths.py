"""The paths of each checkpoint's state, settings, key and sockets under systemd."""

import os
import re
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rangegate.common.errors import SetupError
from rangegate.common.files import get_systemd_credential_path

DOOR_CREDENTIAL_FILE = "door"
NO_CREDENTIAL = b"none"  # what the unit supplies when /etc/rangegate has no file for it
_CHECKPOINT_NAME_PATTERN = re.compile(r"\w[\w.-]{0,63}")


def get_system_directory(prefix: str) -> Path:
    """Return /`prefix`/rangegate. $RANGEGATE_ROOT replaces /, for tests and image builds."""
    return Path(os.environ.get("RANGEGATE_ROOT") or "/", prefix, "rangegate").absolute()


@dataclass(frozen=True, order=True)
class Checkpoint:
    """One instance of rangegate@.service."""

    name: str

    @classmethod
    def list_installed(cls) -> list[Self]:
        names = {path.stem for path in get_system_directory("etc").glob("*.toml")}
        names |= {
            path.name for path in get_system_directory("var/lib").glob("*") if os.path.isdir(path)
        }
        return sorted(cls(name) for name in names if _CHECKPOINT_NAME_PATTERN.fullmatch(name))

    @classmethod
    def from_name(cls, name: str) -> Self:
        if not _CHECKPOINT_NAME_PATTERN.fullmatch(name):
            raise SetupError("a checkpoint's name is up to 64 letters, digits, `_`, `.` and `-`")
        return cls(name)

    @classmethod
    def get_installed(cls, name: str) -> Self:
        """Return checkpoint `name`, or raise SetupError: a typo must not create a gallery."""
        checkpoint = cls.from_name(name)
        if not (checkpoint.config_file.exists() or checkpoint.state_directory.exists()):
            installed_names = ", ".join(other.name for other in cls.list_installed()) or "none"
            raise SetupError(
                f"no checkpoint {name} (installed: {installed_names}); "
                f"to add it, write {checkpoint.config_file}"
            )
        return checkpoint

    @classmethod
    def find_by_state_directory(cls, state_directory: Path) -> Self | None:
        real_path = os.path.realpath(state_directory)
        for checkpoint in cls.list_installed():
            if os.path.realpath(checkpoint.state_directory) == real_path:
                return checkpoint
        return None

    @property
    def state_directory(self) -> Path:
        return get_system_directory("var/lib") / self.name

    @property
    def config_file(self) -> Path:
        return get_system_directory("etc") / f"{self.name}.toml"

    @property
    def key_file(self) -> Path:
        """The file that the unit loads as its credential, if it exists."""
        return get_system_directory("etc") / f"{self.name}.key"

    @property
    def socket_directory(self) -> Path:
        return get_system_directory("run") / self.name


def find_key_file(checkpoint: Checkpoint | None) -> Path | None:
    """Return the key file of `checkpoint`, or None to use the one in the state directory."""
    return _find_credential_file("key", checkpoint.key_file if checkpoint else None)


def find_door_credential(checkpoint: Checkpoint | None, state_directory: Path) -> Path:
    source = checkpoint.config_file.with_suffix(".door") if checkpoint else None
    return _find_credential_file("door", source) or state_directory / DOOR_CREDENTIAL_FILE


def get_default_admin_credential_path() -> Path:
    return get_system_directory("etc") / "site.admin"


def _find_credential_file(name: str, source: Path | None) -> Path | None:
    """Return the unit's credential `name`, or else the `source` file that it is loaded from."""
    credential = get_systemd_credential_path(name)
    if credential and credential.exists() and credential.read_bytes() != NO_CREDENTIAL:
        return credential
    return source if source and os.path.lexists(source) else None


def unset_unsafe_cache_paths() -> None:
    """As root, unset each variable that puts numba's cache where another user can write.

    The cache consists of pickles, so loading it can run arbitrary code.
    """
    if os.geteuid() != 0:
        return
    for variable, subdirectory in (
        ("NUMBA_CACHE_DIR", ""),
        ("XDG_CACHE_HOME", "numba"),
        ("HOME", ".cache/numba"),
    ):
        base_directory = os.environ.get(variable)
        if base_directory and not _is_writable_only_by_root(Path(base_directory, subdirectory)):
            del os.environ[variable]


def _is_writable_only_by_root(directory: Path) -> bool:
    real_path = directory.resolve()
    ancestors = [*directory.absolute().parents, *real_path.parents]
    for path in [*ancestors, real_path, *real_path.glob("*")]:
        with suppress(FileNotFoundError, NotADirectoryError):
            file_stat = path.stat()
            is_sticky_ancestor = (
                path in ancestors and file_stat.st_mode & stat.S_ISVTX and real_path.exists()
            )
            if file_stat.st_uid or (file_stat.st_mode & 0o022 and not is_sticky_ancestor):
                return False
    return True
