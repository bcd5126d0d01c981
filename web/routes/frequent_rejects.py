"""Lists frequently rejected people, with the recordings and inspection sheets of their rejects."""

from collections import Counter
from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, Field

from rangegate.common.timestamps import SECONDS_PER_DAY, get_current_timestamp
from rangegate.gallery.errors import RefusedError
from rangegate.gallery.repositories.history import RejectSummary
from rangegate.web import jobs
from rangegate.web.context import AppContext
from rangegate.web.routes.dependencies import AdminOperator, AppContextDep
from rangegate.web.routes.history import EntryShown
from rangegate.web.schemas import BoundedText

router = APIRouter()


class Struggling(BaseModel):
    person: str
    person_id: str
    views: int
    accepts: int
    rejects: int = Field(description="In which the face was claimed to be theirs, or most like it.")
    causes: dict[str, int] = Field(description="Of the latest 50, in words, commonest first.")
    doors: dict[str, int]
    latest: str


class RecordingShown(BaseModel):
    door: str
    id: int
    time: str
    reason: str | None


class RecordingsFound(BaseModel):
    recordings: list[RecordingShown]
    unreached: dict[str, str] = Field(description="The doors that could not be queried, and why.")


@router.get("/struggles", name="list_struggles")
def list_frequent_rejects(
    context: AppContextDep, _: AdminOperator, days: Annotated[int, Query(ge=1, le=366)] = 7
) -> list[Struggling]:
    """List up to 30 people with at least two rejects in the last `days` days, most first."""
    with context.gallery.open_admin_session() as admin:
        since = get_current_timestamp(-days * SECONDS_PER_DAY)
        return list(map(_describe_rejects, admin.history.list_frequent_rejects(since)))


@router.get("/recordings")
def list_recordings(
    context: AppContextDep, _: AdminOperator, person: BoundedText
) -> RecordingsFound:
    """List the recordings in which `person` was claimed or ranked first, newest first."""
    return collect_recordings(context, person)


@router.get(
    "/recordings/sheet",
    response_class=Response,
    responses={200: {"content": {"image/png": {}}}},
    name="draw_sheet",
)
def render_inspection_sheet(
    context: AppContextDep,
    operator: AdminOperator,
    person: BoundedText,
    door: BoundedText,
    id: Annotated[int, Query(ge=0, lt=2**63)],
) -> Response:
    """Render the recording's last frame against the current gallery. This is audited."""
    with context.gallery.open_admin_session() as admin:
        person_id = admin.person(person).id
    recorded_frame = (
        context.get_door(door).create_control_client().get_recorded_frame(person_id, id)
    )
    png, shown_person = context.worker.run_job(
        jobs.render_inspection_sheet,
        context.gallery.gallery_config,
        context.config,
        context.sheet_renderer,
        recorded_frame,
    )
    with context.gallery.open_admin_session(operator.name) as admin:
        for disclosed_id in {person_id, shown_person.id if shown_person else person_id}:
            admin.export_template(disclosed_id, "inspect")
    return Response(png, media_type="image/png")


def list_door_names(context: AppContext) -> list[str]:
    """Return every door of the gallery, including those that the console has no link to."""
    with context.gallery.open_admin_session() as admin:
        return [door.name for door in admin.list_door_states() or context.doors]


def collect_recordings(context: AppContext, person: str) -> RecordingsFound:
    with context.gallery.open_admin_session() as admin:
        person_id = admin.person(person).id
    recordings: list[RecordingShown] = []
    errors_by_door = {}
    for door_name in list_door_names(context):
        try:
            client = context.get_door(door_name).create_control_client()
            recordings += [
                RecordingShown(
                    door=door_name, id=recording.id, time=recording.time, reason=recording.reason
                )
                for recording in client.list_recordings(person_id)
            ]
        except RefusedError as error:
            errors_by_door[door_name] = str(error)
    recordings.sort(key=lambda recording: recording.time, reverse=True)
    return RecordingsFound(recordings=recordings, unreached=errors_by_door)


def _describe_rejects(summary: RejectSummary) -> Struggling:
    rejects = [EntryShown.from_entry(entry) for entry in summary.recent_rejects]
    return Struggling(
        person=summary.person.name,
        person_id=summary.person.id,
        views=summary.person.views,
        accepts=summary.accept_count,
        rejects=summary.reject_count,
        causes=dict(Counter(reject.says for reject in rejects).most_common()),
        doors=dict(Counter(reject.door or "" for reject in rejects).most_common()),
        latest=rejects[0].time,
    )
