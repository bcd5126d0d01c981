"""The `enroll` and `enroll-live` commands: enrollment from files, or from a daemon's scanner."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click

from rangegate.cli.context import CommandContext, import_matcher
from rangegate.cli.control import control_option, create_control_client, key_option
from rangegate.cli.options import admin_option, context_options, json_option, scan_context_options
from rangegate.cli.output import (
    escape_unprintable,
    print_error,
    print_json,
    print_line,
    show_progress,
    start_logging,
)
from rangegate.daemon.control.messages import (
    EnrollmentPrompt,
    EnrollmentResult,
    EnrollmentStep,
    EnrollRequest,
)
from rangegate.gallery.enrollment import PendingTemplate
from rangegate.gallery.errors import InvalidNameError, RefusedError, StoreError, ValidationError

if TYPE_CHECKING:
    from rangegate.daemon.client import Control

MAX_RETAKES = 5


def enrollment_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the options that `enroll` and `enroll-live` share to `command`."""
    for option in (
        click.option(
            "--checkpoints", metavar="NAMES", help="Where they may pass: lobby,vault or all."
        ),
        click.option("--retain-until", metavar="DATE", help="Erase the person after this date."),
        click.option(
            "--valid-until", metavar="DATE", help="The last day of access, such as `today`."
        ),
        click.option("--consent", metavar="TEXT", help="Where their consent is on record."),
        click.option(
            "--twin", is_flag=True, help="Enroll even a face that is there under another name."
        ),
        click.option("--replace", is_flag=True, help="Discard the person's earlier views."),
    ):
        command = option(command)
    return command


@click.command("enroll")
@click.argument("person", required=False)
@click.argument("scans", metavar="[SCAN]...", nargs=-1)
@click.option(
    "--from",
    "source_directory",
    type=click.Path(exists=True, file_okay=False),
    help="Enroll everyone in a directory with one subdirectory per person.",
)
@enrollment_options
@json_option
@scan_context_options
@admin_option
def enroll_from_files(
    context: CommandContext,
    person: str | None,
    scans: tuple[str, ...],
    source_directory: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Build a person's template from scans, and store it.

    Five views, from one side round to the other, and one with a smile work best. A whole head's
    mesh gives the five. For a known name the views are added, if each matches the enrolled face.
    """
    if source_directory is not None and person is None:
        scans_by_person = _list_person_directories(source_directory)
    elif source_directory is None and person is not None and scans:
        scans_by_person = {person: scans}
    else:
        raise click.UsageError("give either PERSON SCAN... or --from DIR")

    import_matcher()
    from rangegate.daemon.loading import configured_recognizer

    start_logging()
    recognizer, has_failed = configured_recognizer(context.config), False
    if context.config.server is None:
        context.create_gallery()
    with (
        context.open_for_update() as admin,
        show_progress("Enrolling", len(scans_by_person)) as advance,
    ):
        for name, paths in scans_by_person.items():
            try:
                enrolled_person = admin.enrol(
                    name, paths, recognizer, context.config.files, **options
                )
            except (RefusedError, StoreError) as error:
                # Any other invalid value comes from an option, so it would fail for every person.
                if isinstance(error, ValidationError) and not isinstance(error, InvalidNameError):
                    raise
                print_error(f"{name} was not enrolled: {error}")
                has_failed = True
            else:
                if as_json:
                    print_json(
                        {
                            "person": enrolled_person.name,
                            "person_id": enrolled_person.id,
                            "views": enrolled_person.views,
                        }
                    )
                else:
                    escaped_name = escape_unprintable(enrolled_person.name)
                    print_line(f"enrolled {escaped_name} (views: {enrolled_person.views})")
            advance()
    sys.exit(int(has_failed))


def _list_person_directories(source_directory: str) -> dict[str, tuple[str, ...]]:
    paths = {
        name: os.path.join(source_directory, name) for name in sorted(os.listdir(source_directory))
    }
    scans_by_person: dict[str, tuple[str, ...]] = {
        name: (path,) for name, path in paths.items() if os.path.isdir(path) and name[0] != "."
    }
    if not scans_by_person:
        raise click.UsageError(
            f"{escape_unprintable(source_directory)} has no sub-folders; --from takes one a person"
        )
    if {"enroll", "probe"} <= scans_by_person.keys():
        raise click.UsageError(
            f"this is a whole set; give --from {escape_unprintable(paths['enroll'])}"
        )
    return scans_by_person


@click.command("enroll-live")
@click.argument("person")
@click.option(
    "--pause",
    "pause_s",
    type=click.FloatRange(0, 20),
    default=3,
    show_default=True,
    help="Seconds to take up each pose.",
)
@click.option("--one-view", is_flag=True, help="Take one view, as they stand, and ask for no pose.")
@enrollment_options
@json_option
@control_option
@key_option
@context_options
@admin_option
def enroll_from_scanner(
    context: CommandContext,
    person: str,
    pause_s: float,
    one_view: bool,
    endpoint: str | None,
    key_file: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Enroll the person in front of the daemon's scanner. The door decides nothing meanwhile."""
    daemon = create_control_client(context, endpoint, key_file)
    if context.config.server is None:
        result = _capture_views(
            daemon, EnrollRequest(person, **options, one_view=one_view), pause_s
        )
        assert isinstance(result, EnrollmentResult)
    else:  # at a site the daemon only builds the template, and never sees the credential
        with context.open_for_update(on_server=True) as admin:
            enrollment = admin.begin_enrollment(person, **options)
            request = EnrollRequest(
                enrollment.person_reference,
                replace=options["replace"],
                twin=options["twin"],
                one_view=one_view,
                draft=True,
            )
            pending_template = _capture_views(daemon, request, pause_s)
            assert isinstance(pending_template, PendingTemplate)
            stored_person = admin.finish_enrollment(enrollment, pending_template)
            result = EnrollmentResult(
                person=stored_person.name,
                view_count=stored_person.views,
                person_id=stored_person.id,
            )
    if as_json:
        print_json(
            {"person": result.person, "person_id": result.person_id, "views": result.view_count}
        )
    else:
        print_line(f"enrolled {escape_unprintable(result.person)} (views: {result.view_count})")


def _capture_views(
    daemon: Control, request: EnrollRequest, pause_s: float
) -> EnrollmentResult | PendingTemplate:
    """Prompt for each pose and capture it after `pause_s`. Cancel the enrollment on any error."""
    first_prompt = daemon.begin_enrollment(request)
    step: EnrollmentStep = first_prompt
    retake_count = 0
    try:
        while isinstance(step, EnrollmentPrompt):
            retake_count = retake_count + 1 if step.retry_reason else 0
            if retake_count > MAX_RETAKES:
                raise RefusedError(f"gave up on view {step.view_number}: {step.retry_reason}")
            retry_notice = f"Again, because {step.retry_reason}. " if step.retry_reason else ""
            click.echo(
                f"[{step.view_number}/{step.view_count}] {retry_notice}{step.instruction}", err=True
            )
            time.sleep(pause_s)
            step = daemon.capture_view(step)
    except BaseException:
        with suppress(RefusedError):
            daemon.cancel_enrollment(first_prompt)
        raise
    return step


COMMANDS = (enroll_from_files, enroll_from_scanner)
