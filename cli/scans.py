"""The `identify` and `inspect` commands, which process scan files without a daemon."""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from rangegate.cli.context import CommandContext, import_matcher
from rangegate.cli.options import json_option, scan_context_options, scans_argument
from rangegate.cli.output import (
    escape_unprintable,
    log_info,
    print_decision,
    print_error,
    print_json,
    print_line,
    show_progress,
    start_logging,
)
from rangegate.common.errors import SetupError
from rangegate.common.files import atomic_write

if TYPE_CHECKING:
    from rangegate.daemon.tracking.attempt import Outcome
    from rangegate.drivers.rendering.views import ScanView
    from rangegate.gallery.repositories.models import Person
    from rangegate.gallery.repositories.people import PeopleRepository
    from rangegate.matcher.detection.face import Face
    from rangegate.matcher.recognizer import Recognizer

MAX_CONTACT_SHEET_SCANS = 200
_NO_FACE_FIELDS: dict[str, object] = {"face": False, "anchors": {}, "pose": None, "quality": None}


@click.command("identify")
@scans_argument
@click.option("--claim", metavar="PERSON", help="Compare with this person only.")
@json_option
@scan_context_options
def identify_scans(
    context: CommandContext, scans: tuple[str, ...], claim: str | None, as_json: bool
) -> None:
    """Decide on scan files as the daemon would, recording and publishing nothing."""
    start_logging()
    with context.open_store(read_only=True) as store:
        claimed_person = _find_claimed_person(store.people, claim)

        import_matcher()
        from rangegate.daemon.loading import create_recognition_service
        from rangegate.daemon.tracking.attempt import Claim
        from rangegate.drivers.formats import expand_scan_paths, read_frame

        service = create_recognition_service(store, context.config)
        paths = expand_scan_paths(scans)
        with show_progress("Identifying", len(paths)) as advance:
            for path in paths:
                frame = read_frame(path, context.config.files)
                started_at = time.monotonic()
                outcome = service.decide_offline(
                    frame, Claim(claimed_person) if claimed_person else None
                )
                elapsed_ms = round((time.monotonic() - started_at) * 1000, 1)
                person = outcome.accepted_subject.name if outcome.accepted_subject else None
                if as_json:
                    result = {"scan": frame.label, "person": person, "elapsed_ms": elapsed_ms}
                    print_json(result | _serialize_outcome(outcome, store.people))
                else:
                    print_decision(frame.label, person, outcome.reason, outcome.hint, elapsed_ms)
                advance()
    sys.exit(int(service.failure_count > 0))


@click.command("inspect")
@scans_argument
@click.option(
    "-o",
    "image_file",
    metavar="PICTURE",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Explain one scan on a sheet, or draw several on a contact sheet, as .png or .jpg.",
)
@click.option("--claim", metavar="PERSON", help="On the sheet, compare with this person only.")
@json_option
@scan_context_options
def inspect_scans(
    context: CommandContext,
    scans: tuple[str, ...],
    image_file: Path | None,
    claim: str | None,
    as_json: bool,
) -> None:
    """Find the face in scan files: anchors, pose and quality. Needs no gallery.

    With one, the sheet of a single scan shows the decision too, and is audited.
    """
    import_matcher()
    from rangegate.daemon.loading import configured_recognizer
    from rangegate.drivers.formats import expand_scan_paths, make_scan_label, read_view
    from rangegate.drivers.protocol import UnreadableScanError
    from rangegate.matcher.detection.diagnostics import diagnose_scan
    from rangegate.reporting.visualization.scan_image import (
        build_contact_sheet,
        encode_image,
        render_scan_tile,
    )

    paths = expand_scan_paths(scans)
    if image_file:
        _validate_image_path(image_file, paths)
    if claim is not None and not (image_file and len(paths) == 1):
        raise click.UsageError("--claim needs one scan and -o; for several, use identify")
    start_logging()
    recognizer, tiles = configured_recognizer(context.config), []
    has_failed = False
    with show_progress("Inspecting", len(paths)) as advance:
        for path in paths:
            label = make_scan_label(path)
            try:
                view = read_view(path, context.config.files)
            except UnreadableScanError as error:
                print_error(f"{label}: {error}")
                has_failed = True
                if as_json:
                    print_json({"scan": label, **_NO_FACE_FIELDS, "error": str(error)})
            else:
                face = next(iter(recognizer.locate_faces(view.scan)), None)
                decision, cause = {}, diagnose_scan(view.scan, face, recognizer.model)
                if image_file and len(paths) == 1:
                    decision = _write_inspection_sheet(
                        context, recognizer, view, label, claim, image_file
                    )
                    has_failed = decision.get("reason") == "error"
                elif image_file:
                    tiles.append(render_scan_tile(view.scan, face, escape_unprintable(label)))
                if as_json:
                    measurements = _serialize_face(face, view) if face else _NO_FACE_FIELDS
                    print_json(
                        {"scan": label, **measurements, **decision}
                        | ({"cause": str(cause)} if cause else {})
                    )
                else:
                    print_line(f"{escape_unprintable(label)}: {_describe_face(face, view)}")
                    if cause:
                        print_line(f"  likely cause: {cause}")
                    if decision:
                        print_line(escape_unprintable(f"{decision['decision']}: {decision['why']}"))
            advance()
    if image_file and tiles:
        with atomic_write(image_file) as temporary_file:
            temporary_file.write_bytes(encode_image(build_contact_sheet(tiles), image_file.suffix))
    sys.exit(int(has_failed))


def _validate_image_path(image_file: Path, paths: list[str]) -> None:
    from rangegate.drivers.formats import find_image_files
    from rangegate.gallery.export import check_output_directory

    check_output_directory(image_file)
    if image_file.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise click.UsageError("-o must name a .png or .jpg file")
    if len(paths) > MAX_CONTACT_SHEET_SCANS:
        raise click.UsageError(
            f"-o draws at most {MAX_CONTACT_SHEET_SCANS} scans, not {len(paths)}"
        )
    input_files = (
        input_file
        for path in map(Path, paths)
        for input_file in [path, *(find_image_files(path) or [])]
    )
    if image_file.exists() and any(
        input_file.exists() and input_file.samefile(image_file) for input_file in input_files
    ):
        raise click.UsageError("-o would overwrite a part of the scan")


def _write_inspection_sheet(
    context: CommandContext,
    recognizer: Recognizer,
    view: ScanView,
    label: str,
    claim: str | None,
    image_file: Path,
) -> dict[str, object]:
    """Write the sheet for `view` to `image_file`. Return the decision, or {} without a gallery."""
    from rangegate.daemon.pipeline.recognition import RecognitionService
    from rangegate.daemon.tracking.attempt import Claim
    from rangegate.drivers.protocol import Frame
    from rangegate.gallery.export import write_audited_export
    from rangegate.matcher.explanation import explain_match
    from rangegate.reporting.visualization.comparison import render_comparison_sheet
    from rangegate.reporting.visualization.decision_text import describe_decision
    from rangegate.reporting.visualization.inspection_sheet import render_inspection_sheet
    from rangegate.reporting.visualization.scan_image import encode_image

    try:
        store = context.open_store()
    except SetupError as error:
        if claim is not None:
            raise
        log_info("the sheet compares with nobody", cause=str(error))
        explanation = explain_match(view.scan, recognizer, time.perf_counter)
        reason = explanation.decision.reason if explanation.decision else None
        subtitle = "no gallery: give --checkpoint or --state to compare"
        sheet = render_inspection_sheet(explanation, label, subtitle, reason, {})
        with atomic_write(image_file) as temporary_file:
            temporary_file.write_bytes(encode_image(sheet, image_file.suffix))
        return {}
    with store:
        claimed_person = _find_claimed_person(store.people, claim)
        service = RecognitionService(store, recognizer, context.config)
        outcome = service.decide_offline(
            Frame(label, view.scan), Claim(claimed_person) if claimed_person else None
        )
        explanation, names, sheet, depicted_person = render_comparison_sheet(
            view.scan,
            label,
            store.people,
            service.index,
            service.operating_point,
            claimed_person,
            outcome.reason,
        )
        # The scan and its residuals against a template disclose the enrolled face: audit it.
        with (
            write_audited_export(store, "inspect", depicted_person, image_file)
            if depicted_person
            else atomic_write(image_file) as temporary_file
        ):
            temporary_file.write_bytes(encode_image(sheet, image_file.suffix))
        person = outcome.accepted_subject.name if outcome.accepted_subject else None
        description = describe_decision(explanation, outcome.reason, names)._asdict()
        return {"person": person, **_serialize_outcome(outcome, store.people), **description}


def _find_claimed_person(people: PeopleRepository, name: str | None) -> Person | None:
    person = None if name is None else people.find_person(name)
    if name is not None and person is None:
        raise click.UsageError(f"--claim: {escape_unprintable(name)} is not enrolled")
    return person


def _serialize_outcome(outcome: Outcome, people: PeopleRepository) -> dict[str, object]:
    return {
        "person_id": outcome.accepted_subject.id if outcome.accepted_subject else None,
        "decision": outcome.decision,
        "reason": outcome.reason,
        "stage": outcome.stage,
        "hint": outcome.hint,
        "candidates": [
            {"person": person.name, "person_id": person.id, "score": round(score, 3)}
            for row_id, score in outcome.candidates
            if (person := people.find_by_row_id(row_id))
        ],
    }


def _serialize_face(face: Face, view: ScanView) -> dict[str, object]:
    from rangegate.matcher.scan import Channel

    return {
        "face": True,
        "anchors": {
            name: [round(coordinate_mm, 2) for coordinate_mm in view.transform_to_file_frame(point)]
            for name, point in face.anchors_in_camera_frame.items()
        },
        "pose": {name: round(float(angle), 1) for name, angle in face.pose._asdict().items()},
        "quality": {name: round(float(value), 3) for name, value in face.quality._asdict().items()},
        "covered": face.covered_region,
        "images": {
            channel.name.lower(): image.defect or "good"
            for channel in Channel
            if (image := face.get_image(channel))
        },
    }


def _describe_face(face: Face | None, view: ScanView) -> str:
    if face is None:
        return "no face"
    pose, quality = face.pose, face.quality
    location = (
        "in a model"
        if view.model
        else f"at {face.anchors_in_camera_frame['nose_tip'][2] / 1000:.2f} m"
    )
    return (
        f"face {location}, "
        f"yaw {pose.yaw:z.0f}, pitch {pose.pitch:z.0f}, roll {pose.roll:z.0f}; "
        f"coverage {quality.coverage:.0%}, spacing {quality.spacing_mm:.1f} mm, "
        f"noise {quality.noise_mm:.2f} mm"
    )


COMMANDS = (identify_scans, inspect_scans)
