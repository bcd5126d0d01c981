"""Exports all data that is held about one person, as a ZIP archive."""

import io
import zipfile
from datetime import UTC

from fastapi import APIRouter, Response

from rangegate.daemon.events.reasons import Reason
from rangegate.gallery.errors import RefusedError
from rangegate.gallery.repositories.history import DECISION_OUTCOMES, HistoryQuery
from rangegate.web import jobs
from rangegate.web.routes.dependencies import AdminOperator, AppContextDep
from rangegate.web.routes.frequent_rejects import collect_recordings, list_door_names
from rangegate.web.routes.history import EntryShown, format_csv
from rangegate.web.schemas import BoundedText, PersonShown

# In any other recording the face may be somebody else's, and must not be disclosed.
RECOGNIZED_REASONS = (Reason.MATCH, Reason.NOT_AUTHORIZED, Reason.OUT_OF_SYNC)
ARCHIVE_README = """\
person.json      Name, consent and access rules.
history.csv      Each decision and change that the audit log puts down to this person, in UTC.
                 On a row that says `rejected`, the face was only claimed or thought to be theirs.
face.ply         The enrolled face, in millimetres. There may also be smile.ply and pictures.
added-views/     The same, with the views that each door has added.
recordings.json  The recordings in which they were claimed or were the best candidate.
recordings/      The last frame of each in which they were recognised, as x y z and colour.
"""

router = APIRouter()


@router.get(
    "/disclosure",
    response_class=Response,
    responses={200: {"content": {"application/zip": {}}}},
    name="download_person",
)
def export_person_data(
    context: AppContextDep, operator: AdminOperator, person: BoundedText
) -> Response:
    """Return a ZIP archive of `person`'s data, with the face unencrypted. This is audited."""
    with context.gallery.open_admin_session() as admin:
        person_id = admin.person(person).id
    search_result = collect_recordings(context, person_id)
    frames = {}
    missing_items = [
        f"the recordings at {door}: {reason}" for door, reason in search_result.unreached.items()
    ]
    for recording in search_result.recordings:
        if recording.reason in RECOGNIZED_REASONS:
            try:
                client = context.get_door(recording.door).create_control_client()
                frame = client.get_recorded_frame(person_id, recording.id).frame
                frames[f"recordings/{recording.door}-{recording.id}"] = frame
            except RefusedError as error:
                missing_items.append(f"recording {recording.id} at {recording.door}: {error}")
    templates = {}  # by the prefix of their files
    for door_name in list_door_names(context):
        try:
            client = context.get_door(door_name).create_control_client()
            if updated_template := client.get_template_update(person_id):
                templates[f"added-views/{door_name}/"] = updated_template
        except RefusedError as error:
            missing_items.append(f"any views added at {door_name}: {error}")
    with context.gallery.open_admin_session(operator.name) as admin:
        template = admin.export_template(person_id, "download")
        stored_person = admin.person(person_id)
        query = HistoryQuery((*DECISION_OUTCOMES, "change"), stored_person.id)
        entries = [EntryShown.from_entry(entry) for entry in admin.history.iter_entries(query)]
    if template is None:
        missing_items.append("the enrolled face, which is damaged")
    else:
        templates[""] = template
    files: dict[str, str | bytes] = {
        "README.txt": ARCHIVE_README + "".join(f"\nMISSING: {item}" for item in missing_items),
        "person.json": PersonShown.from_person(stored_person).model_dump_json(indent=2),
        "history.csv": "\ufeff" + format_csv(entries, UTC, include_header=True),
        "recordings.json": search_result.model_dump_json(indent=2),
    }
    if templates or frames:
        files.update(context.worker.run_job(jobs.export_face_files, templates, frames))
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return Response(buffer.getvalue(), media_type="application/zip")
