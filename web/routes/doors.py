"""Reports each door's health."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field

from rangegate.daemon.client.grants import Health
from rangegate.daemon.events.capture_quality import assess_capture_quality
from rangegate.gallery.backend import DoorState, SyncState
from rangegate.gallery.errors import StoreError
from rangegate.web.live.door_monitor import DoorMonitor
from rangegate.web.live.labels import get_outage_label
from rangegate.web.routes.dependencies import AppContextDep, LiveViewOperator

router = APIRouter()


class AimRating(BaseModel):
    what: str
    found: str
    remedy: str | None = Field(description="Null if it is good enough.")


class DoorHealth(BaseModel):
    name: str
    linked: bool = Field(description="The console follows its events, and can enrol there.")
    state: Literal["ready", "degraded", "stopped", "silent"]
    problem: str | None
    problem_codes: list[str] = Field(description="One for each part of `problem`.")
    stoppage: str | None = Field(description="Set if the daemon runs but can accept nobody.")
    sync: SyncState | None = Field(description="At a site, with its server.")
    up_to_date: bool | None = Field(description="At a site, it has every change to people.")
    people: int | None
    last_decision: str | None
    decisions_this_hour: int | None
    accepts_this_hour: int | None
    aim: list[AimRating] = Field(description="From the latest faces that its scanner saw.")


class Doors(BaseModel):
    doors: list[DoorHealth]
    site: bool
    problem: str | None = Field(description="A problem with the gallery itself.")


@router.get("/doors")
def list_doors(context: AppContextDep, _: LiveViewOperator) -> Doors:
    door_states, problem = None, None
    try:
        with context.gallery.open_admin_session() as admin:
            door_states = admin.list_door_states()
            clock_reading = admin.clock()
            problem = clock_reading.doubt or clock_reading.warning
    except StoreError as error:
        problem = str(error)
    monitors = {monitor.name: monitor for monitor in context.doors}
    server_states = {state.name: state for state in door_states or []}
    doors = [
        _build_door_health(name, monitors.get(name), server_states.get(name))
        for name in sorted(monitors | server_states)
    ]
    return Doors(doors=doors, site=door_states is not None, problem=problem)


def _build_door_health(
    name: str, monitor: DoorMonitor | None, server_state: DoorState | None
) -> DoorHealth:
    """Use `monitor` if it ever had a status, or else the last report in `server_state`."""
    health = monitor.health if monitor else Health(name, state="silent", problem=None, people=None)
    view = monitor.dashboard.build_view("") if monitor and monitor.dashboard.status else None
    problem_codes = monitor.problem_codes if monitor else []
    if view is None and server_state and server_state.state != "offline":
        problem, problem_codes = server_state.error_message, server_state.problem_codes
        health = Health(
            name, state="degraded" if problem else "ready", problem=problem, people=None
        )
    statistics = monitor.capture_statistics if monitor else None
    ratings = assess_capture_quality(statistics) if statistics else []
    return DoorHealth(
        name=name,
        linked=monitor is not None,
        state=health.state,
        problem=health.problem,
        problem_codes=problem_codes,
        stoppage=get_outage_label(health.problem, problem_codes),
        sync=server_state.state if server_state else None,
        up_to_date=server_state.is_up_to_date if server_state else None,
        people=health.people,
        last_decision=view.latest.time if view and view.latest else None,
        decisions_this_hour=view.hour.decisions if view else None,
        accepts_this_hour=view.hour.accepts if view else None,
        aim=[AimRating(**rating._asdict()) for rating in ratings],
    )
