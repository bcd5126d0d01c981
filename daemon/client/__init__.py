"""The client library for a running daemon. It imports neither numpy nor the store."""

from rangegate.daemon.client.control import Control, NoAnswerError
from rangegate.daemon.client.subscriber import Gap, Position, Received, Silence, Subscriber
from rangegate.daemon.control.curve import ClientKey
from rangegate.daemon.events.messages import Status
from rangegate.gallery.errors import RefusedError

__all__ = [
    "ClientKey",
    "Control",
    "Gap",
    "NoAnswerError",
    "Position",
    "Received",
    "RefusedError",
    "Silence",
    "Status",
    "Subscriber",
]
