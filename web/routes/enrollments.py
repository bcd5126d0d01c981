"""Enrolls a face, either view by view at a door's scanner or from uploaded scans."""

import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from anyio import from_thread, move_on_after
from fastapi import APIRouter, Depends, Form, Request, UploadFile
from pydantic import BaseModel, Field

from rangegate.daemon.client import Control
from rangegate.daemon.control.messages import EnrollmentPrompt, EnrollRequest
from rangegate.gallery.enrollment import EnrollmentOptions, PendingEnrollment, PendingTemplate
from rangegate.gallery.errors import NotFoundError, RefusedError, ValidationError
from rangegate.gallery.repositories.models import EntityTags, check_if_match
from rangegate.gallery.repositories.operators import Operator
from rangegate.web import jobs
from rangegate.web.context import AppContext
from rangegate.web.routes.dependencies import AppContextDep, IfMatchDep, ReceptionOperator
from rangegate.web.schemas import BoundedText, PersonChanged, StrictRequest

ENROLLMENT_SESSION_TTL_S = 600  # the daemon times out much sooner

_DISCONNECT_TIMEOUT_S = 0.05

router = APIRouter()


class EnrollmentRequestBase(StrictRequest):
    """For a known person the views are added. The dates and doors are set in the same step."""

    person: BoundedText = Field(description="An id or a name. An unknown name adds a person.")
    consent: BoundedText = Field(
        "", description="Where consent is recorded. Required unless one is already stored."
    )
    replace: bool = Field(False, description="Discard their earlier views.")
    twin: bool = Field(
        False, description="Allow a face that is already enrolled as another person."
    )
    valid_until: BoundedText | None = None
    retain_until: BoundedText | None = None
    checkpoints: BoundedText | None = None


class AtADoor(EnrollmentRequestBase):
    door: BoundedText | None = Field(None, description="Defaults to the first door.")
    one_view: bool = Field(False, description="Capture one view instead of the six poses.")


class Upload(EnrollmentRequestBase):
    files: list[UploadFile] = Field(description="Scans, with their colour files and camera.json.")


class Step(BaseModel):
    """Show the instruction in `say` to the person, and then request the view."""

    id: str
    view: int
    views: int
    say: str
    problem: str | None = Field(description="Why the last view has to be taken again.")


class Progress(BaseModel):
    step: Step | None = None
    done: PersonChanged | None = None


@dataclass(frozen=True)
class _EnrollmentSession:
    operator: Operator
    enrollment: PendingEnrollment
    client: Control
    first_prompt: EnrollmentPrompt
    started_at: float


async def _get_enrollment_sessions(request: Request) -> dict[str, _EnrollmentSession]:
    """Return the sessions in progress by id, after discarding the expired ones."""
    sessions: dict[str, _EnrollmentSession] = request.app.state.enrollment_sessions
    for session_id, session in list(sessions.items()):
        if time.monotonic() > session.started_at + ENROLLMENT_SESSION_TTL_S:
            sessions.pop(session_id, None)
    return sessions


EnrollmentSessionsDep = Annotated[dict[str, _EnrollmentSession], Depends(_get_enrollment_sessions)]


@router.post("/enrolments", status_code=201, name="begin_enrolment")
def begin_enrollment(
    context: AppContextDep,
    operator: ReceptionOperator,
    sessions: EnrollmentSessionsDep,
    body: AtADoor,
    if_match: IfMatchDep,
) -> Progress:
    """Start an enrolment. The door makes no decisions until it ends or is idle for 30 s."""
    enrollment = _prepare_enrollment(context, operator, body, if_match)
    client = context.get_door(body.door).create_control_client()
    # The daemon only builds the template. The console stores it, audited as the operator.
    request = EnrollRequest(
        enrollment.person_reference,
        replace=body.replace,
        twin=body.twin,
        one_view=body.one_view,
        draft=True,
    )
    prompt = client.begin_enrollment(request)
    sessions[prompt.enrollment_id] = _EnrollmentSession(
        operator=operator,
        enrollment=enrollment,
        client=client,
        first_prompt=prompt,
        started_at=time.monotonic(),
    )
    return _build_progress(prompt)


@router.post("/enrolments/{id}/views", name="take_view")
def capture_view(
    context: AppContextDep,
    operator: ReceptionOperator,
    sessions: EnrollmentSessionsDep,
    id: BoundedText,
) -> Progress:
    """Capture the next view, waiting up to 10 s. Repeat until the response has `done`."""
    session = _get_operator_session(sessions, id, operator)
    step = session.client.capture_view(session.first_prompt)
    if isinstance(step, EnrollmentPrompt):
        return _build_progress(step)
    if sessions.pop(id, None) is None:
        raise RefusedError("the enrolment was cancelled, and nothing was stored")
    assert isinstance(step, PendingTemplate)
    with context.gallery.open_admin_session(operator.name) as admin:
        person = admin.finish_enrollment(session.enrollment, step)
        return Progress(done=PersonChanged.from_person(person, admin, step.warnings))


@router.delete("/enrolments/{id}", status_code=204, name="cancel_enrolment")
def cancel_enrollment(
    operator: ReceptionOperator, sessions: EnrollmentSessionsDep, id: BoundedText
) -> None:
    session = _get_operator_session(sessions, id, operator)
    sessions.pop(id, None)
    with suppress(RefusedError):  # the enrollment has already ended
        session.client.cancel_enrollment(session.first_prompt)


@router.post("/scans", status_code=201, name="enrol_from_scans")
def enroll_from_scans(
    context: AppContextDep,
    operator: ReceptionOperator,
    body: Annotated[Upload, Form(media_type="multipart/form-data")],
    if_match: IfMatchDep,
    request: Request,
) -> PersonChanged:
    """Enrol from `files`, which are deleted afterwards. Disconnecting cancels the enrolment."""
    enrollment = _prepare_enrollment(context, operator, body, if_match)
    with TemporaryDirectory(prefix="rangegate-") as directory:
        for upload in body.files:
            _save_upload(upload, Path(directory))
        gallery_config = context.gallery.gallery_config
        template = context.worker.run_job(
            jobs.build_pending_template, gallery_config, context.config, enrollment, Path(directory)
        )
    if from_thread.run(_has_client_disconnected, request):
        raise RefusedError("the enrolment was cancelled, and nothing was stored")
    with context.gallery.open_admin_session(operator.name) as admin:
        person = admin.finish_enrollment(enrollment, template)
        return PersonChanged.from_person(person, admin, template.warnings)


async def _has_client_disconnected(request: Request) -> bool:
    """Return whether the client of `request`, whose body has been read, has closed the connection.

    The server stops reading the socket after a large last chunk. `Request.is_disconnected` resumes
    reading, but returns before the server can see the end of the stream.
    """
    with move_on_after(_DISCONNECT_TIMEOUT_S):
        while (await request.receive())["type"] != "http.disconnect":
            pass
        return True
    return False


def _prepare_enrollment(
    context: AppContext, operator: Operator, body: EnrollmentRequestBase, if_match: EntityTags
) -> PendingEnrollment:
    options = EnrollmentOptions(
        replace=body.replace,
        twin=body.twin,
        consent=body.consent,
        valid_until=body.valid_until,
        retain_until=body.retain_until,
        checkpoints=body.checkpoints,
    )
    with context.gallery.open_admin_session(operator.name) as admin:
        enrollment = admin.begin_enrollment(body.person, **options)
        existing_person = enrollment.existing_person
        # The caller may hold a stale name, and not intend a new person with access to all doors.
        if not (existing_person or body.checkpoints) and admin.list_past_holders(enrollment.name):
            raise RefusedError(
                f"{enrollment.name} has been removed or renamed; specify their id, or to add a new"
                " person of that name, specify checkpoints"
            )
    check_if_match(if_match, existing_person.etag if existing_person else None, enrollment.name)
    stored_consent = existing_person.consent if existing_person else None
    if not (body.consent.strip() or (stored_consent and stored_consent.reference)):
        raise ValidationError("consent: say where their consent is on record")
    return enrollment


def _get_operator_session(
    sessions: dict[str, _EnrollmentSession], session_id: str, operator: Operator
) -> _EnrollmentSession:
    if (session := sessions.get(session_id)) is None or session.operator != operator:
        raise NotFoundError("that enrolment is over; start again")
    return session


def _build_progress(prompt: EnrollmentPrompt) -> Progress:
    step = Step(
        id=prompt.enrollment_id,
        view=prompt.view_number,
        views=prompt.view_count,
        say=prompt.instruction,
        problem=prompt.retry_reason,
    )
    return Progress(step=step)


def _save_upload(upload: UploadFile, directory: Path) -> None:
    name = (upload.filename or "").replace("\\", "/").rpartition("/")[2]
    try:
        with (directory / name).open("xb") as file:
            shutil.copyfileobj(upload.file, file)
    except (OSError, ValueError) as error:
        cause = (
            "there are two of that name"
            if isinstance(error, FileExistsError)
            else "it cannot be saved"
        )
        raise ValidationError(f"file '{name[:80]}': {cause}") from error
