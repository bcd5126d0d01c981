"""The TCP sockets for other machines. All are encrypted, and accept only listed keys."""

import time
from functools import partial

import msgspec
import structlog
import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from rangegate.common.errors import SetupError
from rangegate.daemon import config
from rangegate.daemon.control.curve import HandshakeMonitor
from rangegate.daemon.control.server import (
    ControlServer,
    authenticate_curve_key,
    create_router_socket,
)
from rangegate.daemon.events.messages import Decision, Guidance, PanelSignal, Status
from rangegate.daemon.events.publisher import (
    EVENT_HIGH_WATER_MARK,
    GUIDANCE_HIGH_WATER_MARK,
    Publisher,
    create_xpub_socket,
)
from rangegate.gallery.errors import StoreError, UnavailableError
from rangegate.gallery.sqlite.store import Store

HANDSHAKE_LOG_INTERVAL_S = 10  # a refused client retries ten times a second
_ZAP_DOMAINS = ("events", "guidance", "control")

log = structlog.get_logger()


class NetworkSockets:
    def __init__(self, endpoints: config.NetworkSettings, store: Store) -> None:
        self._endpoints = endpoints
        self._clients = store.clients
        self._secret_key = z85.encode(store.key.curve_secret)
        self._authorized_keys: dict[str, set[str | None]] = {
            domain: set() for domain in _ZAP_DOMAINS
        }
        self._publishers: dict[str, Publisher] = {}
        self._handshake_monitors: dict[str, HandshakeMonitor] = {}
        self._next_log_at: dict[str, float] = {}  # by cause
        self._context = zmq.Context()
        self._authenticator = ThreadAuthenticator(self._context)
        self._authenticator.start()
        for domain in self._authorized_keys:
            self._authenticator.configure_curve_callback(domain, self)
        try:
            control = self._bind_socket(
                create_router_socket(self._context), "control", endpoints.control
            )
            self.server = ControlServer(control, partial(authenticate_curve_key, store.clients))
            self._bind_publishers()
        except zmq.ZMQError as error:
            self.close()
            error_type = SetupError if error.errno == zmq.EINVAL else UnavailableError
            raise error_type(f"network: {error}") from error
        self.refresh_authorized_keys()

    def callback(self, domain: str, key: bytes) -> bool:
        """Return whether `key` may connect to `domain`. pyzmq's authenticator thread calls this."""
        return key.decode() in self._authorized_keys[domain]

    def refresh_authorized_keys(self) -> None:
        """Apply added and revoked client keys, and log failed handshakes."""
        self._log_handshake_failures()
        try:
            clients = self._clients.list_clients()
        except StoreError:
            clients = []
        reader_keys = {client.public_key for client in clients if client.has_permission("read")}
        revoked_keys = self._authorized_keys["events"] - reader_keys
        self._authorized_keys = {
            "events": reader_keys,
            "guidance": reader_keys,
            "control": {client.public_key for client in clients},
        }
        # ZeroMQ cannot disconnect one subscriber, so close the sockets. The others reconnect and
        # catch up.
        while revoked_keys and self._publishers:
            domain, publisher = self._publishers.popitem()
            self._handshake_monitors.pop(domain).close()
            publisher.close(linger_ms=0)
        try:
            self._bind_publishers()
        except zmq.ZMQError as error:  # a closed socket releases its port asynchronously
            log.debug("cannot publish to the network yet", cause=str(error))

    def publish(self, event: Decision | Status) -> None:
        self.refresh_authorized_keys()
        if (publisher := self._publishers.get("events")) is None:
            return
        if isinstance(event, Status):
            publisher.drain_subscriptions()
            event = msgspec.structs.replace(
                event, control=self._endpoints.control, guidance=self._endpoints.guidance
            )
        publisher.publish(event)

    def publish_guidance(self, guidance: Guidance | PanelSignal) -> None:
        if publisher := self._publishers.get("guidance"):
            publisher.drain_subscriptions()
            publisher.publish(guidance)

    def close(self) -> None:
        for monitor in self._handshake_monitors.values():
            monitor.close()
        self._authenticator.stop()
        self._context.destroy()

    def _log_handshake_failures(self) -> None:
        for domain, monitor in self._handshake_monitors.items():
            cause = monitor.poll_failure()
            if cause and time.monotonic() >= self._next_log_at.get(cause, 0):
                self._next_log_at[cause] = time.monotonic() + HANDSHAKE_LOG_INTERVAL_S
                log.warning("a connection was refused", socket=domain, cause=cause)

    def _bind_publishers(self) -> None:
        for domain, endpoint, high_water_mark in (
            ("events", self._endpoints.events, EVENT_HIGH_WATER_MARK),
            ("guidance", self._endpoints.guidance, GUIDANCE_HIGH_WATER_MARK),
        ):
            if endpoint and domain not in self._publishers:
                socket = self._bind_socket(
                    create_xpub_socket(self._context, high_water_mark), domain, endpoint
                )
                self._publishers[domain] = Publisher(socket)

    def _bind_socket(
        self, socket: zmq.Socket[bytes], domain: str, endpoint: str
    ) -> zmq.Socket[bytes]:
        socket.curve_server = True
        socket.curve_secretkey = self._secret_key
        # With an enforced domain, every handshake fails if the authenticator is missing.
        socket.zap_domain = domain.encode()
        socket.setsockopt(zmq.ZAP_ENFORCE_DOMAIN, 1)
        socket.ipv6 = "[" in endpoint
        # Closes the connections of hosts that have become unreachable.
        socket.tcp_keepalive = 1
        socket.tcp_keepalive_idle = 60
        self._handshake_monitors[domain] = HandshakeMonitor(socket)
        try:
            socket.bind(endpoint)
        except zmq.ZMQError:
            self._handshake_monitors.pop(domain).close()
            socket.close(0)
            raise
        return socket
