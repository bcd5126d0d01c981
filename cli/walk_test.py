"""The `walk-test` command: labeled attempts at a live door, one subject at a time."""

import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from rangegate.cli.context import CommandContext
from rangegate.cli.control import create_control_client
from rangegate.cli.evaluation import print_conclusions, print_tables, report_option
from rangegate.cli.options import context_options
from rangegate.cli.output import escape_unprintable, print_line
from rangegate.common.timestamps import get_current_timestamp
from rangegate.daemon.control.messages import WalkTestRequest, WalkTestResult
from rangegate.gallery.errors import RefusedError

if TYPE_CHECKING:
    from rangegate.daemon.client import Control
    from rangegate.gallery.repositories.models import Person

LEASE_RENEWAL_INTERVAL_S = 1.0
POLL_INTERVAL_S = 0.1
PANEL_DELIVERY_TIMEOUT_S = 3.0  # by then an accept has expired


@click.command("walk-test", context_settings={"show_default": True})
@click.argument("people", metavar="PERSON...", nargs=-1, required=True)
@click.option(
    "--stranger",
    "impostors",
    metavar="NAME",
    multiple=True,
    help="Somebody who is not enrolled. May be repeated.",
)
@click.option(
    "--tries", "attempt_count", type=click.IntRange(1, 100), default=3, help="Attempts per person."
)
@click.option(
    "--seconds",
    "timeout_s",
    type=click.FloatRange(0.5, 60),
    default=10,
    help="The timeout of each attempt.",
)
@report_option
@context_options
def run_walk_test(
    context: CommandContext,
    people: tuple[str, ...],
    impostors: tuple[str, ...],
    attempt_count: int,
    timeout_s: float,
    report_file: Path | None,
) -> None:
    """Test a door with enrolled people and impostors. Meanwhile nobody else can pass."""
    subjects = [(name, False) for name in people] + [(name, True) for name in impostors]
    with context.open_store(read_only=True) as store:
        enrolled = {name: store.people.find_person(name) for name, _ in subjects}
        for name, is_impostor in subjects:
            if bool(enrolled[name]) == is_impostor:
                raise RefusedError(f"{name} is {'' if is_impostor else 'not '}enrolled")
    daemon, stop_event = create_control_client(context, None, None), threading.Event()
    daemon.send_walk_test_step(WalkTestRequest("hold"))
    lease_thread = threading.Thread(target=_renew_lease, args=(daemon, stop_event), daemon=True)
    lease_thread.start()
    results = []
    try:
        for name, is_impostor in subjects:
            completed_count = 0
            while completed_count < attempt_count:
                _wait_for_enter(
                    f"{name}, try {completed_count + 1} of {attempt_count}: "
                    "stand clear, press Enter, then walk up"
                )
                result = _run_attempt(daemon, name, is_impostor, timeout_s)
                print_line(
                    escape_unprintable(f"{name}: {_describe_result(result, enrolled[name])}")
                )
                if result.reason is not None:
                    completed_count += 1
                    results.append((name, enrolled[name], result))
        _wait_for_enter("Press Enter when everybody has left the scanner")
    finally:
        # After an interruption, let the lease expire: an impostor may still be at the scanner.
        stop_event.set()
        lease_thread.join()
    daemon.send_walk_test_step(WalkTestRequest("end"))
    _report_results(results, daemon.status().checkpoint, report_file)


def _report_results(
    results: list[tuple[str, Person | None, WalkTestResult]],
    checkpoint: str,
    report_file: Path | None,
) -> None:
    from rangegate.reporting.evaluation import walk_test

    attempts = [
        walk_test.WalkAttempt(name, person.id if person else None, result)
        for name, person, result in results
    ]
    conclusions = walk_test.build_walk_conclusions(attempts)
    tables = [walk_test.build_walk_table(attempts)]
    if report_file:
        from rangegate.reporting.evaluation.html_report import render_html_page

        description = f"The test at {checkpoint} that ended at {get_current_timestamp()}."
        page = render_html_page("a walk test", description, conclusions, tables)
        report_file.write_text(page, "utf-8")
    print_conclusions(conclusions)
    print_tables(tables)


def _wait_for_enter(text: str) -> None:
    click.prompt(
        escape_unprintable(text), default="", show_default=False, prompt_suffix=" ", err=True
    )


def _renew_lease(daemon: Control, stop_event: threading.Event) -> None:
    while not stop_event.wait(LEASE_RENEWAL_INTERVAL_S):
        with suppress(RefusedError):  # the next step reports the error
            daemon.send_walk_test_step(WalkTestRequest("hold"))


def _run_attempt(daemon: Control, name: str, is_impostor: bool, timeout_s: float) -> WalkTestResult:
    request = WalkTestRequest("begin", person=name, is_impostor=is_impostor)
    result = daemon.send_walk_test_step(request)
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline and not result.accepted_name:
        time.sleep(POLL_INTERVAL_S)
        result = daemon.send_walk_test_step(WalkTestRequest("hold"))
    deadline = time.monotonic() + PANEL_DELIVERY_TIMEOUT_S
    while (
        time.monotonic() < deadline
        and result.accepted_name
        and result.is_delivered_to_panel is False
    ):
        time.sleep(POLL_INTERVAL_S)
        result = daemon.send_walk_test_step(WalkTestRequest("hold"))
    return daemon.send_walk_test_step(WalkTestRequest("finish"))


def _describe_result(result: WalkTestResult, expected_person: Person | None) -> str:
    if result.reason is None:
        return "nobody was seen, so this try does not count"
    if not result.accepted_name:
        return f"rejected as {result.reason}" + (f" ({result.hint})" if result.hint else "")
    if expected_person is None or result.accepted_id != expected_person.id:
        return f"WRONGLY TAKEN FOR {result.accepted_name}; no grant was published"
    if result.is_delivered_to_panel is None:
        return "accepted; no bridge is running"
    if result.is_delivered_to_panel:
        return "accepted; the card reached the panel"
    return "accepted; NO CARD REACHED THE PANEL"


COMMANDS = (run_walk_test,)
