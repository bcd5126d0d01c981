"""The `demo` command: enrollment and recognition of synthetic people, in a temporary directory."""

import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import click

from rangegate.cli.console import CONSOLE_DEPENDENCIES
from rangegate.cli.context import CommandContext
from rangegate.cli.options import context_options, json_option
from rangegate.cli.output import print_json, print_line, show_progress
from rangegate.cli.service import print_event
from rangegate.common.optional_dependencies import require_extra

if TYPE_CHECKING:
    from rangegate.daemon.client import Received

ENROLLED_NAMES = ("ada", "grace", "alan", "katherine")
IMPOSTOR_NAMES = ("stranger-1", "stranger-2")
CLI_COMMAND = (sys.executable, "-m", "rangegate.cli")


@click.command("demo")
@click.option(
    "--console",
    "use_console",
    is_flag=True,
    help="Run a synthetic office in a browser, until Ctrl-C.",
)
@json_option
@context_options
def run_demo(_: CommandContext, use_console: bool, as_json: bool) -> None:
    """Enroll synthetic people, run the daemon on their scans, and show what a subscriber gets.

    It uses default settings and a temporary gallery and socket, whatever --state and --config say.
    """
    print_result = print_json if as_json else print_event
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that cleanup runs
    with TemporaryDirectory(prefix="rangegate-") as temporary_path:
        directory = Path(temporary_path)
        if use_console:
            require_extra("console", *CONSOLE_DEPENDENCIES)
            from rangegate.cli import demo_console

            demo_console.run_console_demo(directory, print_result)
            return
        _print_progress(
            f"Simulating {len(ENROLLED_NAMES)} people and {len(IMPOSTOR_NAMES)} strangers."
        )
        _simulate_dataset(directory)
        _print_progress(
            "Enrolling five views of each person. The first run compiles, for about a minute."
        )
        _enroll_subjects(directory)
        _print_progress("Starting the daemon on other scans of everybody, and subscribing to it.\n")
        events = []
        for event in _replay_probes(directory):
            print_result(event)
            events.append(event)
    if not as_json:
        print_line(_format_summary(events))


def _print_progress(text: str) -> None:
    click.echo(text, err=True)


def _simulate_dataset(directory: Path) -> None:
    from rangegate.lab.simulator import load_heads, write_dataset

    with show_progress("Simulating", len(ENROLLED_NAMES + IMPOSTOR_NAMES)) as advance:
        write_dataset(
            directory,
            load_heads(None),
            enrolled_count=len(ENROLLED_NAMES),
            impostor_count=len(IMPOSTOR_NAMES),
            on_progress=advance,
        )
    for subset in "enroll", "probe":
        for subject_directory, name in zip(
            sorted((directory / subset).iterdir()), ENROLLED_NAMES + IMPOSTOR_NAMES, strict=False
        ):
            subject_directory.rename(subject_directory.with_name(name))


def _enroll_subjects(directory: Path) -> None:
    from rangegate.daemon.config import Config
    from rangegate.daemon.loading import configured_recognizer
    from rangegate.gallery.location import Location

    location, recognizer = Location(directory / "state"), configured_recognizer(Config())
    location.create()
    with (
        location.administer("demo") as admin,
        show_progress("Enrolling", len(ENROLLED_NAMES)) as advance,
    ):
        for name in ENROLLED_NAMES:
            admin.enrol(name, [directory / "enroll" / name], recognizer)
            advance()


def _replay_probes(directory: Path) -> Iterator[Received]:
    """Run a daemon on the probe scans in `directory`, and yield its decisions."""
    from rangegate.daemon.client import Received, Subscriber

    endpoint, log_file = f"ipc://{directory}/demo.sock", directory / "daemon.log"
    command = [*CLI_COMMAND, "run", "--state", "state", "--replay", "probe", "--fast"]
    command += ["--publish", endpoint, "--wait-for-subscriber"]
    with (
        log_file.open("w") as stderr,
        Subscriber(endpoint) as subscriber,
        subprocess.Popen(command, cwd=directory, stderr=stderr) as daemon,
    ):
        try:
            while (event := subscriber.receive(timeout_s=0.5)) or daemon.poll() is None:
                if isinstance(event, Received):
                    yield event
        finally:
            daemon.terminate()
    if daemon.returncode:
        raise click.ClickException(f"the daemon failed:\n{log_file.read_text()}")


def _format_summary(events: list[Received]) -> str:
    labeled_results = [(Path(event.scan).parent.name, event.person) for event in events]
    mated_accepts = [person == name for name, person in labeled_results if name in ENROLLED_NAMES]
    impostor_accepts = [
        person is not None for name, person in labeled_results if name in IMPOSTOR_NAMES
    ]
    misidentified_count = sum(
        person not in (None, name) for name, person in labeled_results if name in ENROLLED_NAMES
    )
    return (
        f"\nAccepted {sum(mated_accepts)} of {len(mated_accepts)} scans of enrolled people and "
        f"{sum(impostor_accepts)} of {len(impostor_accepts)} scans of strangers. "
        f"Mistaken identities: {misidentified_count}."
    )


COMMANDS = (run_demo,)
