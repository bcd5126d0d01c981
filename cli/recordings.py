"""The `recordings` command, which lists, inspects and replays recorded attempts."""

import sys
from pathlib import Path

import click
import msgspec

from rangegate.cli.context import CommandContext
from rangegate.cli.options import context_options, json_option
from rangegate.cli.output import escape_unprintable, print_json, print_line, start_logging
from rangegate.gallery.errors import RefusedError


@click.command("recordings")
@click.argument("recording_ids", metavar="[ID]...", nargs=-1, type=int)
@click.option(
    "--replay", is_flag=True, help="Decide again, publishing nothing. Exits 1 on a difference."
)
@click.option(
    "-o",
    "image_file",
    metavar="PICTURE.png",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Explain one recording's last frame on a sheet. This is audited.",
)
@json_option
@context_options
def review_recordings(
    context: CommandContext,
    recording_ids: tuple[int, ...],
    replay: bool,
    image_file: Path | None,
    as_json: bool,
) -> None:
    """List recordings, inspect one, or replay them against today's gallery."""
    start_logging()
    if image_file:
        if len(recording_ids) != 1 or replay or image_file.suffix.lower() != ".png":
            raise click.UsageError("-o takes a .png file, one ID, and no --replay")
        _write_inspection_sheet(context, recording_ids[0], image_file)
        return
    with context.open_store(read_only=True) as store:
        selected = [
            entry
            for entry in store.recordings.list_recordings()
            if not recording_ids or entry.id in recording_ids
        ]
        if missing_ids := set(recording_ids) - {entry.id for entry in selected}:
            raise RefusedError(f"there is no recording {min(missing_ids)}; it may have been erased")
        if not replay:
            for entry in selected:
                if as_json:
                    print_json(entry._asdict())
                else:
                    size = f"{entry.bytes / 1e6:6.1f} MB"
                    print_line(
                        f"{entry.id:>6}  {entry.time}  {size}  {entry.reason or ''}".rstrip()
                    )
            return

        from rangegate.daemon.loading import create_recognition_service
        from rangegate.daemon.pipeline import recording

        service, has_difference = create_recognition_service(store, context.config), False
        for entry in selected:
            for frame in recording.replay_recording(store, service, entry.id):
                recorded, replayed = frame.recorded, frame.replayed
                person = replayed.accepted_subject.name if replayed.accepted_subject else None
                has_difference |= not frame.is_unchanged
                if as_json:
                    decision_fields = {
                        "decision": replayed.decision,
                        "person": person,
                        "reason": replayed.reason,
                    }
                    decision_fields["person_id"] = (
                        replayed.accepted_subject.id if replayed.accepted_subject else None
                    )
                    print_json(
                        {
                            "id": entry.id,
                            "scan": recorded.scan,
                            **decision_fields,
                            "same": frame.is_unchanged,
                        }
                    )
                else:
                    comparison = (
                        "as recorded"
                        if frame.is_unchanged
                        else f"WAS {recorded.person or recorded.reason}"
                    )
                    result_text = f"{replayed.decision} {person or replayed.reason}"
                    print_line(
                        escape_unprintable(
                            f"{entry.id:>6}  {recorded.scan}  {result_text}, {comparison}"
                        )
                    )
    sys.exit(int(has_difference))


def _write_inspection_sheet(context: CommandContext, recording_id: int, image_file: Path) -> None:
    from rangegate.daemon.loading import create_recognition_service
    from rangegate.daemon.pipeline.recording import RecordedAttempt, find_claimed_person
    from rangegate.gallery.export import write_audited_export
    from rangegate.reporting.visualization.comparison import render_recorded_frame

    with context.open_store() as store:
        frame = store.recordings.read_last_frame(recording_id)
        service = create_recognition_service(store, context.config)
        recorded = msgspec.msgpack.decode(frame, type=RecordedAttempt)
        claimed_person = find_claimed_person(store, recording_id, recorded)
        png_bytes, depicted_person = render_recorded_frame(
            frame, claimed_person, store.people, service.index, service.operating_point
        )
        with write_audited_export(store, "inspect", depicted_person, image_file) as temporary_file:
            temporary_file.write_bytes(png_bytes)
    print_line(escape_unprintable(f"wrote {image_file}"))


COMMANDS = (review_recordings,)
