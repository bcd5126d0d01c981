"""Long-polling routes for the live page and the door display.

With long polling, nothing queues up for a stalled client, and no client can mistake a stale
response for a current one.
"""

import time
from dataclasses import dataclass
from typing import Annotated

import msgspec
from fastapi import APIRouter, Depends, HTTPException, Response

from rangegate.web.context import AppContext
from rangegate.web.live.dashboard import BoardView
from rangegate.web.live.display import DisplayView
from rangegate.web.live.labels import is_guidance_available
from rangegate.web.routes.dependencies import AppContextDep, AuthenticatedOperator, LiveViewOperator
from rangegate.web.schemas import BoundedText

router = APIRouter()


@dataclass
class LiveQuery:
    door: BoundedText | None = None
    seen: int | None = None  # the last response's version; wait up to 0.5 s for a newer one
    search: BoundedText = ""
    person: BoundedText | None = None


@dataclass(frozen=True)
class LiveAnswer:
    held_ms: float
    door: str
    doors: list[str]
    view: BoardView


@dataclass(frozen=True)
class DisplayPage:
    """What a display shows regardless of the door's state, or without a connection."""

    language: str
    out_of_service: str
    tap_to_start: str
    privacy_notice: str
    screen_light: bool


@dataclass(frozen=True)
class DisplayAnswer:
    held_ms: float
    view: DisplayView
    page: DisplayPage


@router.get("/live", response_model=LiveAnswer, name="watch_door")
async def poll_dashboard(
    context: AppContextDep, _: LiveViewOperator, query: Annotated[LiveQuery, Depends()]
) -> Response:
    """Return the live view. With `seen`, the last version, wait up to 0.5 s for a change."""
    return await build_live_response(context, query)


@router.get("/display", response_model=DisplayAnswer, name="watch_display")
async def poll_display(
    context: AppContextDep,
    operator: AuthenticatedOperator,
    door: BoundedText | None = None,
    seen: int | None = None,
    language: BoundedText = "",
) -> Response:
    """Return the display's view. A display's token gives access only to this, at its own door.

    `language` is a tag such as `de-CH`. It applies unless the settings name a language.
    """
    started_at = time.monotonic()
    if operator.door and door not in (None, operator.door):
        raise HTTPException(403, "this display is assigned to another door")
    # A single door with a provisional name serves any display's token.
    is_single_unnamed_door = len(context.doors) == 1 and context.doors[0].is_name_provisional
    monitor = context.get_door(
        None if is_single_unnamed_door and operator.door else operator.door or door
    )
    await monitor.wait_for_change(lambda: monitor.display.version, seen)
    health = monitor.health
    in_service = health.state in ("ready", "degraded") and is_guidance_available(
        health.problem, monitor.problem_codes
    )
    language, catalog = context.display_texts.select_catalog(language)
    view = monitor.display.build_view(monitor.name, in_service, catalog)
    page = DisplayPage(
        language=language,
        out_of_service=catalog["out_of_service"],
        tap_to_start=catalog["tap_to_start"],
        privacy_notice=catalog["privacy_notice"],
        screen_light=context.config.console.display.screen_light,
    )
    return _build_json_response(DisplayAnswer(1000 * (time.monotonic() - started_at), view, page))


async def build_live_response(context: AppContext, query: LiveQuery) -> Response:
    started_at = time.monotonic()
    monitor = context.get_door(query.door)
    await monitor.wait_for_change(lambda: monitor.dashboard.version, query.seen)
    body = LiveAnswer(
        held_ms=1000 * (time.monotonic() - started_at),
        door=monitor.name,
        doors=[door.name for door in context.doors],
        view=monitor.dashboard.build_view(query.search, query.person),
    )
    return _build_json_response(body)


def _build_json_response(body: object) -> Response:
    return Response(msgspec.json.encode(body), media_type="application/json")
