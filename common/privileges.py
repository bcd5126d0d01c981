"""Privilege handling, so that files which root creates stay accessible to the service user."""

import ctypes
import os
import pwd
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SERVICE_USER = "rangegate"
_CAPABILITIES_VERSION = 0x20080522
_CAP_DAC_OVERRIDE = 1 << 1
_CAP_DAC_READ_SEARCH = 1 << 2


def create_service_directory(directory: Path, mode: int) -> None:
    """As root, create `directory` with `mode` for SERVICE_USER, as systemd would.

    A non-empty directory of root's is left to systemd, which changes its owner recursively.
    """
    if os.geteuid() != 0:
        return
    previous_umask = os.umask(0o022)  # the service must be able to traverse the parents
    try:
        directory.mkdir(mode, parents=True, exist_ok=True)
    finally:
        os.umask(previous_umask)
    if directory.stat().st_uid == 0 and not os.listdir(directory):
        with suppress(KeyError):
            service_user = pwd.getpwnam(SERVICE_USER)
            os.chown(directory, service_user.pw_uid, service_user.pw_gid)


@contextmanager
def run_as_owner(directory: Path) -> Iterator[None]:
    """As root, take the effective uid of the owner of `directory`, but keep read access.

    New files have the right owner from creation, whereas a later `chown` could be interrupted.
    """
    if os.geteuid() != 0 or (directory_stat := _stat_service_directory(directory)) is None:
        yield
        return
    previous_gid, previous_dont_write_bytecode = os.getegid(), sys.dont_write_bytecode
    sys.dont_write_bytecode = True  # or the service would own code that root runs
    try:
        os.setegid(directory_stat.st_gid)
        os.seteuid(directory_stat.st_uid)
        _restore_read_capability()
        yield
    finally:
        os.seteuid(0)
        os.setegid(previous_gid)
        sys.dont_write_bytecode = previous_dont_write_bytecode


def _stat_service_directory(directory: Path) -> os.stat_result | None:
    """Return the stat result whose owner root should act as, or None to remain root.

    A `directory` that does not exist yet is root's, unless its nearest existing ancestor belongs to
    SERVICE_USER.
    """
    nearest_existing = next(
        path for path in (directory, *directory.absolute().parents) if path.exists()
    )
    path_stat = nearest_existing.stat()
    if nearest_existing == directory:
        return path_stat if path_stat.st_uid else None
    with suppress(KeyError):
        if path_stat.st_uid == pwd.getpwnam(SERVICE_USER).pw_uid:
            return path_stat
    return None


def _restore_read_capability() -> None:
    """Restore the effective capability to read any file, which `seteuid` has cleared."""
    libc = ctypes.CDLL(None, use_errno=True)
    header = (ctypes.c_uint32 * 2)(_CAPABILITIES_VERSION, 0)
    capability_sets = (ctypes.c_uint32 * 6)()  # effective, permitted, inheritable; two words each
    libc.capget(header, capability_sets)
    permitted = capability_sets[1]
    # Containers usually lack CAP_DAC_READ_SEARCH.
    capability_sets[0] = (permitted & _CAP_DAC_READ_SEARCH) or (permitted & _CAP_DAC_OVERRIDE)
    if libc.capset(header, capability_sets):
        raise OSError(
            ctypes.get_errno(), "capset failed to restore the capability to read any file"
        )


def get_os_user() -> str:
    """Return the name of the invoking user, which is SUDO_USER under sudo."""
    if sudo_user := os.environ.get("SUDO_USER"):
        return sudo_user
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid {os.getuid()}"
