"""Builds the local socket endpoints, and validates those for unencrypted events."""

import errno
import os
import re
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path

IPC_PREFIX = "ipc://"
MAX_IPC_PATH_BYTES = 107  # the size of sockaddr_un


def get_event_endpoint(directory: Path, *, is_live: bool) -> str:
    """Return the event endpoint in `directory`. Replay has its own, so no door receives it."""
    return f"{IPC_PREFIX}{directory / ('events.sock' if is_live else 'replay.sock')}"


def get_control_endpoint(directory: Path) -> str:
    return f"{IPC_PREFIX}{directory / 'control.sock'}"


def get_guidance_endpoint(control_endpoint: str) -> str:
    """Return the guidance endpoint beside `control_endpoint`.

    Guidance is sent for every frame, so on the event socket it would displace queued decisions.
    """
    return f"{control_endpoint.rpartition('/')[0]}/guidance.sock"


def shorten_ipc_endpoint(endpoint: str) -> str:
    """Return `endpoint`, rewritten through /proc/self/fd if it exceeds MAX_IPC_PATH_BYTES."""
    path = Path(endpoint.removeprefix(IPC_PREFIX))
    if not endpoint.startswith(IPC_PREFIX) or len(os.fsencode(path)) <= MAX_IPC_PATH_BYTES:
        return endpoint
    return f"{IPC_PREFIX}/proc/self/fd/{_get_directory_fd(path.parent)}/{path.name}"


@cache
def _get_directory_fd(directory: Path) -> int:
    """Open `directory` once, and keep the descriptor for the life of the process."""
    return os.open(directory, os.O_PATH)


def is_listening(path: Path) -> bool:
    """Return whether a process listens on the Unix socket at `path`."""
    with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
        probe.setblocking(False)
        # A listener that has stalled has a full queue.
        return probe.connect_ex(str(path)) in (0, errno.EAGAIN)
    return False


def check_endpoint(endpoint: str, setting: str) -> None:
    """Raise ValueError, naming `setting`, unless `endpoint` is local: events are unencrypted."""
    if re.fullmatch(r"ipc://[^@*\0][^\0]*", endpoint):
        if len(os.fsencode(endpoint.removeprefix(IPC_PREFIX))) > MAX_IPC_PATH_BYTES:
            raise ValueError(
                f"`{setting}`: the path in {endpoint} is over {MAX_IPC_PATH_BYTES} bytes; "
                "choose a shorter one"
            )
        return
    loopback = re.fullmatch(r"tcp://127(?:\.\d{1,3}){3}:(\d{1,5})", endpoint)
    if not loopback or not 0 < int(loopback[1]) < 65536:
        raise ValueError(
            f"`{setting}`: {endpoint} is not allowed; events are not encrypted, "
            "so use ipc://PATH or tcp://127.0.0.1:PORT, and [network] for other machines"
        )
