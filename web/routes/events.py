"""Streams grants, decision records and health changes as server-sent events."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress

import msgspec
from fastapi import APIRouter
from fastapi.responses import StreamingResponse

from rangegate.daemon.client import Received
from rangegate.daemon.client.grants import DecisionRecord, Grant, Health
from rangegate.web.live.door_monitor import DoorMonitor
from rangegate.web.routes.dependencies import AppContextDep, BearerTokenDep, LiveViewOperator
from rangegate.web.schemas import BoundedText

MAX_QUEUED_EVENTS = 1000  # a client that lags further is disconnected, so that it detects the gap
POLL_INTERVAL_S = 0.5
KEEPALIVE_INTERVAL_S = 10.0

router = APIRouter()


@router.get(
    "/events",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/event-stream": {}}}},
)
async def stream_events(
    context: AppContextDep,
    _: LiveViewOperator,
    token: BearerTokenDep,
    door: BoundedText | None = None,
) -> StreamingResponse:
    """Stream `grant`, `record` and `health` events. Only an unexpired `grant` opens a door.

    Missed events are not resent after a disconnection; `/history` has them.
    """
    monitors = [context.get_door(door)] if door else context.doors
    queue: asyncio.Queue[tuple[Received, float | None]] = asyncio.Queue()

    def enqueue_event(event: Received, granted_until: float | None) -> None:
        if queue.qsize() <= MAX_QUEUED_EVENTS:
            queue.put_nowait((event, granted_until))

    async def generate_messages() -> AsyncIterator[bytes]:
        assert context.sessions
        last_sent_health: dict[DoorMonitor, Health] = {}
        next_keepalive_at = time.monotonic() + KEEPALIVE_INTERVAL_S
        for monitor in monitors:
            monitor.listeners.add(enqueue_event)
        try:
            while (
                context.sessions.get_cached_operator(token)
                and queue.qsize() <= MAX_QUEUED_EVENTS
                and not context.is_stopping
            ):
                for monitor in monitors:
                    if last_sent_health.get(monitor) != (health := monitor.health):
                        last_sent_health[monitor] = health
                        yield _format_message("health", health)
                if time.monotonic() > next_keepalive_at:
                    next_keepalive_at = time.monotonic() + KEEPALIVE_INTERVAL_S
                    yield b":\n\n"
                event = None
                with suppress(TimeoutError):
                    event, granted_until = await asyncio.wait_for(queue.get(), POLL_INTERVAL_S)
                if event and context.sessions.get_cached_operator(token):
                    if granted_until and time.monotonic() < granted_until:
                        yield _format_message("grant", Grant.from_event(event))
                    yield _format_message("record", DecisionRecord.from_event(event))
        finally:
            for monitor in monitors:
                monitor.listeners.discard(enqueue_event)

    return StreamingResponse(generate_messages(), media_type="text/event-stream")


def _format_message(event_type: str, data: object) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event_type.encode(), msgspec.json.encode(data))
