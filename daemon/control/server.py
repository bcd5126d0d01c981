"""The server side of a control socket: authenticates, parses and authorizes each request."""

import math
import os
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import msgspec
import structlog
import zmq

from rangegate.common.errors import CodedError, ErrorCode
from rangegate.daemon.control.messages import MAX_REQUEST_BYTES, AnyRequest, Reply, TimedRequest
from rangegate.gallery.errors import RefusedError, StoreError
from rangegate.gallery.sqlite.clients import Client, ClientRepository

# An oversized request up to this size gets an error reply. A larger one disconnects the peer.
MAX_FRAME_BYTES = 4 << 20
CONTROL_HIGH_WATER_MARK = 8  # requests and replies queued per peer
# Requests queue up while the daemon starts or stalls. After a stall of STALL_THRESHOLD_S, those
# without a deadline count as expired until the queue is empty, or for STALL_RECOVERY_S.
STALL_THRESHOLD_S = 2.0
STALL_RECOVERY_S = 1.0

Authenticator = Callable[[zmq.Frame], Client | None]

log = structlog.get_logger()
_decode_request = msgspec.json.Decoder(AnyRequest).decode


class RequestContext(NamedTuple):
    """An authorized request and its reply channel. The reply may be sent later."""

    request: AnyRequest
    client_name: str
    send_reply: Callable[[Reply], None]
    deadline: float = math.inf  # by time.monotonic()
    is_admin: bool = False

    def send_result(self, result: object) -> None:
        self.send_reply(Reply(msgspec.Raw(msgspec.json.encode(result))))

    def send_error(self, error: object) -> None:
        self.send_reply(_build_error_reply(error))


def create_router_socket(context: zmq.Context[zmq.Socket[bytes]]) -> zmq.Socket[bytes]:
    socket = context.socket(zmq.ROUTER)
    socket.linger = 0
    socket.maxmsgsize = MAX_FRAME_BYTES
    socket.hwm = CONTROL_HIGH_WATER_MARK
    return socket


def authenticate_peer_uid(clients: ClientRepository, frame: zmq.Frame) -> Client:
    """Identify the sender of `frame` by its peer credentials. Any connected user may read."""
    try:
        uid = int(str(frame.get("Peer-Address")).split(":")[1])
    except zmq.ZMQError:  # ZeroMQ parses raw bytes as ZMTP 1.0, which has no peer address
        raise RefusedError("malformed request: it did not come from a ZeroMQ socket") from None
    if uid in (0, os.geteuid()):
        return Client(f"uid {uid}", frozenset({"administer"}))
    listed_client = next((client for client in clients.list_clients() if client.uid == uid), None)
    if listed_client is None:
        return Client(f"uid {uid}", frozenset({"read"}))
    return Client(listed_client.name, listed_client.rights | {"read"})


def authenticate_curve_key(clients: ClientRepository, frame: zmq.Frame) -> Client | None:
    """Look up the CURVE key of `frame`, on every request: a connection outlives revocation."""
    key = frame.get("User-Id")
    return next((client for client in clients.list_clients() if client.public_key == key), None)


class ControlServer:
    """Never blocks: a reply that the peer does not read is dropped."""

    def __init__(self, socket: zmq.Socket[bytes], authenticate_client: Authenticator) -> None:
        self.socket = socket
        self._authenticate_client = authenticate_client
        self._last_poll_at = time.monotonic()
        self._recovery_ends_at = 0.0

    def receive_request(self) -> RequestContext | None:
        """Return the next request, if any. An invalid or unauthorized one gets an error reply."""
        previous_poll_at = self._last_poll_at
        self._last_poll_at = time.monotonic()
        if not self.socket.poll(0):
            self._recovery_ends_at = 0.0
            return None
        if self._last_poll_at - previous_poll_at > STALL_THRESHOLD_S:
            self._recovery_ends_at = self._last_poll_at + STALL_RECOVERY_S
        frames = self.socket.recv_multipart(copy=False)
        body_start = _count_envelope_frames(frames)
        send_reply = partial(self._send_reply, frames[:body_start])
        try:
            client = self._authenticate_client(frames[-1])
            if client is None:
                raise RefusedError("this key has been revoked")
            request = _parse_request(frames[body_start:])
            if request.required_right and not client.has_permission(request.required_right):
                raise RefusedError(f"{client.name} lacks the right to {request.required_right}")
            if (deadline := self._get_deadline(request)) < time.monotonic():
                raise RefusedError("the daemon was busy, so it did nothing; ask again")
        except (RefusedError, StoreError) as error:
            log.warning("request refused", cause=str(error))
            send_reply(_build_error_reply(error))
            return None
        return RequestContext(
            request=request,
            client_name=client.name,
            send_reply=send_reply,
            deadline=deadline,
            is_admin=client.has_permission("administer"),
        )

    def _get_deadline(self, request: AnyRequest) -> float:
        if not isinstance(request, TimedRequest):
            return math.inf
        if request.deadline is not None:
            return request.deadline
        return -math.inf if self._last_poll_at < self._recovery_ends_at else math.inf

    def _send_reply(self, envelope: list[zmq.Frame], reply: Reply) -> None:
        self.socket.send_multipart([*envelope, msgspec.json.encode(reply)])


def _count_envelope_frames(frames: list[zmq.Frame]) -> int:
    """Return the number of leading `frames` that route the reply.

    A REQ socket's envelope ends in an empty frame. A DEALER's may be only the routing id.
    """
    for index, frame in enumerate(frames[:-1][:3]):
        if len(frame) == 0:
            return index + 1
    return 1


def _build_error_reply(error: object) -> Reply:
    if isinstance(error, CodedError):
        return Reply(error=str(error), code=error.code, advice=error.advice)
    return Reply(error=str(error), code=ErrorCode.REFUSED)


def _parse_request(body: list[zmq.Frame]) -> AnyRequest:
    if len(body) != 1:
        raise RefusedError(f"malformed request: it has {len(body)} frames, not one")
    if len(body[0]) > MAX_REQUEST_BYTES:
        raise RefusedError(
            f"malformed request: it is over {MAX_REQUEST_BYTES:,} bytes (size: {len(body[0]):,})"
        )
    try:
        request: AnyRequest = _decode_request(body[0].bytes)
    except (ValueError, RecursionError) as error:
        raise RefusedError(f"malformed request: {error}") from error
    return request
