"""Binds and owns all of a daemon's sockets."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Protocol

import zmq

from rangegate.common.errors import SetupError
from rangegate.common.optional_dependencies import require_extra
from rangegate.daemon import config
from rangegate.daemon.control.network import NetworkSockets
from rangegate.daemon.control.server import (
    ControlServer,
    RequestContext,
    authenticate_peer_uid,
    create_router_socket,
)
from rangegate.daemon.events.endpoints import (
    IPC_PREFIX,
    check_endpoint,
    get_guidance_endpoint,
    is_listening,
    shorten_ipc_endpoint,
)
from rangegate.daemon.events.messages import Decision, Guidance, PanelSignal, Status
from rangegate.daemon.events.publisher import (
    GUIDANCE_HIGH_WATER_MARK,
    Publisher,
    create_xpub_socket,
)
from rangegate.gallery.errors import UnavailableError
from rangegate.gallery.sqlite.store import Store


class EventPublisher(Protocol):
    def publish(self, event: Decision | Status) -> None: ...


class DaemonSockets(ExitStack):
    """The local sockets, plus the `network` and `metrics` listeners if they are configured."""

    def __init__(
        self,
        store: Store,
        event_endpoint: str,
        control_endpoint: str,
        network: config.NetworkSettings | None = None,
        metrics: config.MetricsSettings | None = None,
    ) -> None:
        super().__init__()
        self.control_endpoint = control_endpoint
        self.guidance_endpoint = get_guidance_endpoint(control_endpoint)
        self._network: NetworkSockets | None = None
        try:
            self._bind_local_sockets(store, event_endpoint)
            if network:
                self._network = self.enter_context(closing(NetworkSockets(network, store)))
                self._servers.append(self._network.server)
                self._event_publishers.append(self._network)
            if metrics:
                require_extra("metrics", "prometheus_client")
                from rangegate.daemon.events.metrics import Metrics

                self._event_publishers.append(self.enter_context(closing(Metrics(metrics.listen))))
        except BaseException:
            self.close()
            raise

    def _bind_local_sockets(self, store: Store, event_endpoint: str) -> None:
        context = zmq.Context()
        self.callback(context.destroy)
        try:
            check_endpoint(event_endpoint, setting="publish")
            self._publisher = Publisher(_bind_socket(create_xpub_socket(context), event_endpoint))
            control_socket = _bind_socket(
                create_router_socket(context), shorten_ipc_endpoint(self.control_endpoint)
            )
            guidance_socket = create_xpub_socket(context, GUIDANCE_HIGH_WATER_MARK)
            guidance_socket.linger = 0
            self._guidance_publisher = Publisher(
                _bind_socket(guidance_socket, shorten_ipc_endpoint(self.guidance_endpoint))
            )
        except ValueError as error:
            raise SetupError(f"cannot listen: {error}") from error
        except (OSError, zmq.ZMQError) as error:
            raise UnavailableError(f"cannot listen: {error}") from error
        self._servers = [
            ControlServer(control_socket, partial(authenticate_peer_uid, store.clients))
        ]
        self._event_publishers: list[EventPublisher] = [self._publisher]

    def publish(self, event: Decision | Status) -> None:
        for publisher in self._event_publishers:
            publisher.publish(event)

    def publish_guidance(self, guidance: Guidance | PanelSignal) -> None:
        self._guidance_publisher.drain_subscriptions()
        self._guidance_publisher.publish(guidance)
        if self._network:
            self._network.publish_guidance(guidance)

    def drain_subscriptions(self, wait_s: float = 0) -> bool:
        return self._publisher.drain_subscriptions(wait_s)

    def wait_for_input(self, frame_ready_fd: int, timeout_s: float) -> None:
        """Block until a request arrives, `frame_ready_fd` is readable or `timeout_s` elapses."""
        if self._network:
            self._network.refresh_authorized_keys()
        zmq.select(
            [frame_ready_fd, *(server.socket for server in self._servers)], [], [], timeout_s
        )

    def iter_requests(self) -> Iterator[RequestContext]:
        """Yield at most one request per socket, so that a flood cannot starve the scanner."""
        for server in self._servers:
            if context := server.receive_request():
                yield context


def _bind_socket(socket: zmq.Socket[bytes], endpoint: str) -> zmq.Socket[bytes]:
    # The socket file takes its mode from the umask: access for the owner and group only.
    previous_umask = os.umask(0o117)
    try:
        if endpoint.startswith(IPC_PREFIX):
            _check_path_unused(Path(endpoint.removeprefix(IPC_PREFIX)))
        socket.bind(endpoint)
    except BaseException:
        socket.close()
        raise
    finally:
        os.umask(previous_umask)
    return socket


def _check_path_unused(path: Path) -> None:
    """Raise if `path` is in use. ZeroMQ would silently replace it, even a daemon's socket."""
    if path.exists() and not path.is_socket():
        raise ValueError(f"{path} exists and is not a socket")
    if is_listening(path):
        raise OSError(f"another process is listening on {path}")
