"""CURVE keys for the daemon and its remote clients, and reporting of failed handshakes."""

import uuid
from pathlib import Path
from typing import Annotated, Self

import msgspec
import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from rangegate.common.errors import SetupError
from rangegate.common.files import write_private_file

Z85Key = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-zA-Z.:+=^!/*?&<>()\[\]{}@%$#-]{40}\Z")]
MAX_KEY_FILE_BYTES = 4096

_KEY_MISMATCH = "the handshake failed; the key is probably missing, or is for another checkpoint"
_CAUSE_BY_EVENT = {
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: "the key is not listed there, or lacks the right to read",
    # A key mismatch gives either of these two, depending on which peer detects it first.
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: _KEY_MISMATCH,
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: _KEY_MISMATCH,
}


def derive_public_key(secret: bytes) -> str:
    return zmq.curve_public(z85.encode(secret)).decode()


class ClientKey(msgspec.Struct, frozen=True):
    server_key: Z85Key
    public_key: Z85Key
    secret_key: Z85Key

    def __repr__(self) -> str:
        return f"ClientKey({self.public_key!r})"

    @classmethod
    def generate(cls, server_key: str) -> Self:
        public_key, secret_key = zmq.curve_keypair()
        return cls(server_key, public_key.decode(), secret_key.decode())

    @classmethod
    def read(cls, path: str | Path) -> Self:
        try:
            with open(path, encoding="utf-8-sig") as file:
                key = msgspec.json.decode(file.read(MAX_KEY_FILE_BYTES), type=cls)
            if zmq.curve_public(key.secret_key.encode()).decode() != key.public_key:
                raise ValueError("its public_key does not belong to its secret_key")
        except (OSError, ValueError, zmq.ZMQError) as error:
            raise SetupError(f"client key {path}: {error}") from error
        return key

    def write(self, path: Path) -> None:
        write_private_file(
            path, msgspec.json.format(msgspec.json.encode(self)) + b"\n", exclusive=True
        )

    def configure_socket(self, socket: zmq.Socket[bytes]) -> None:
        socket.curve_serverkey = self.server_key.encode()
        socket.curve_publickey = self.public_key.encode()
        socket.curve_secretkey = self.secret_key.encode()


class HandshakeMonitor:
    """Reports why a handshake on `socket` failed, which ZeroMQ does not otherwise expose.

    Create it before the socket binds or connects, and close it before the socket.
    """

    def __init__(self, socket: zmq.Socket[bytes]) -> None:
        address = f"inproc://handshakes-{uuid.uuid4().hex}"
        socket.monitor(address, sum(_CAUSE_BY_EVENT))
        self._monitored_socket = socket
        self.socket: zmq.Socket[bytes] = socket.context.socket(zmq.PAIR)
        self.socket.rcvhwm = 0  # a full queue would block every socket of the context
        self.socket.connect(address)

    def poll_failure(self) -> str | None:
        """Return the cause of the latest failure since the last call, if any."""
        cause = None
        while self.socket.poll(0):
            cause = _CAUSE_BY_EVENT[zmq.Event(recv_monitor_message(self.socket)["event"])]
        return cause

    def close(self) -> None:
        self._monitored_socket.disable_monitor()
        self.socket.close(0)
