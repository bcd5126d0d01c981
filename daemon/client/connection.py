"""Creates and connects a client's ZeroMQ socket."""

import zmq

from rangegate.common.errors import SetupError
from rangegate.daemon.control.curve import ClientKey, HandshakeMonitor
from rangegate.daemon.events.endpoints import shorten_ipc_endpoint


class ClientSocket:
    def __init__(self, socket_type: int, endpoint: str, key: ClientKey | None) -> None:
        socket: zmq.Socket[bytes] = zmq.Context.instance().socket(socket_type)
        socket.linger = 0
        socket.ipv6 = "[" in endpoint
        self.socket = socket
        if socket_type == zmq.SUB:
            self.socket.subscribe(b"")
        if key:
            key.configure_socket(self.socket)
        self._handshake_monitor = (
            HandshakeMonitor(self.socket) if endpoint.startswith("tcp:") else None
        )
        try:
            self.socket.connect(shorten_ipc_endpoint(endpoint))
        except (OSError, zmq.ZMQError) as error:
            self.close()
            raise SetupError(
                f"cannot connect: {error}; specify ipc://PATH or tcp://HOST:PORT"
            ) from error

    def poll_handshake_failure(self) -> str | None:
        """Return the cause of the latest handshake failure since the last call, if any."""
        return self._handshake_monitor.poll_failure() if self._handshake_monitor else None

    def close(self) -> None:
        if self._handshake_monitor:
            self._handshake_monitor.close()
        self.socket.close()
