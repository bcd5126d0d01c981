"""The publishing side of an event socket."""

import msgspec
import zmq

from rangegate.daemon.events.messages import Decision, Guidance, PanelSignal, Status

EVENT_HIGH_WATER_MARK = 10_000  # events queued per subscriber; later ones are dropped for it alone
GUIDANCE_HIGH_WATER_MARK = 30  # one second of frames; older guidance is obsolete
LINGER_MS = 1000
SUBSCRIPTION_POLL_TIMEOUT_MS = 100
MAX_SUBSCRIPTION_BYTES = 1024


def create_xpub_socket(
    context: zmq.Context[zmq.Socket[bytes]], high_water_mark: int = EVENT_HIGH_WATER_MARK
) -> zmq.Socket[bytes]:
    socket = context.socket(zmq.XPUB)
    socket.sndhwm = high_water_mark
    socket.xpub_verbose = True  # report every subscription, so that each gets a heartbeat
    socket.linger = LINGER_MS
    socket.maxmsgsize = MAX_SUBSCRIPTION_BYTES
    return socket


class Publisher:
    """Never blocks on a subscriber."""

    def __init__(self, socket: zmq.Socket[bytes]) -> None:
        self._socket = socket

    def publish(self, event: Decision | Status | Guidance | PanelSignal) -> None:
        self._socket.send_multipart([event.topic.encode(), msgspec.json.encode(event)])

    def drain_subscriptions(self, wait_s: float = 0) -> bool:
        """Read all subscription messages, waiting up to `wait_s`. Return whether any is new."""
        has_new_subscriber = False
        timeout_ms = round(wait_s * 1000)
        # Bounded, so that a peer that floods the socket cannot delay decisions.
        for _ in range(EVENT_HIGH_WATER_MARK):
            if not self._socket.poll(timeout_ms):
                break
            has_new_subscriber |= self._socket.recv().startswith(b"\x01")
            # The topics of one subscriber arrive as separate messages.
            timeout_ms = min(timeout_ms, SUBSCRIPTION_POLL_TIMEOUT_MS)
        return has_new_subscriber

    def close(self, linger_ms: int) -> None:
        self._socket.close(linger_ms)
