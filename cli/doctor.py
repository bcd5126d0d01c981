"""The `doctor` command, which diagnoses an installation and suggests remedies."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from rangegate.cli.context import CommandContext
from rangegate.cli.options import json_option, lazy_context_options
from rangegate.cli.output import escape_unprintable, print_json, print_line
from rangegate.common.errors import SetupError
from rangegate.daemon.config import Config

if TYPE_CHECKING:
    from rangegate.daemon.diagnostics.checks import CheckResult

LEVEL_COLORS = {"ok": "green", "warning": "yellow", "problem": "red"}


@click.command("doctor")
@click.option(
    "--wait",
    "timeout_s",
    metavar="SECONDS",
    type=click.FloatRange(0.1, 600),
    default=20,
    show_default=True,
    help="How long the scanner may take over a frame.",
)
@json_option
@lazy_context_options
def diagnose_installation(context: CommandContext, timeout_s: float, as_json: bool) -> None:
    """Check the settings, gallery, clock, disk, embedding model and scanner, and say what to do.

    Exit status: 0 no problem, 1 some problem, 2 the settings cannot be used. A running daemon is
    asked about its scanner; otherwise one frame is captured and discarded.
    """
    sys.exit(report_findings(context, timeout_s, as_json))


def report_findings(context: CommandContext, wait_s: float, as_json: bool) -> int:
    """Print each check's result and return the exit status. `wait_s` is the frame timeout."""
    exit_status = 0
    for result in _run_checks(context, wait_s):
        if result.level == "problem":
            exit_status = max(exit_status, 2 if result.check == "config" else 1)
        if as_json:
            print_json(result)
            continue
        level = click.style(f"{result.level:<8}", fg=LEVEL_COLORS[result.level])
        print_line(f"{level} {result.check:<12} {escape_unprintable(result.found)}")
        if result.remedy:
            print_line(f"{'':<21} to do: {escape_unprintable(result.remedy)}")
    return exit_status


def _run_checks(context: CommandContext, wait_s: float) -> Iterator[CheckResult]:
    from rangegate.daemon.diagnostics import checks
    from rangegate.daemon.diagnostics.checks import CheckResult
    from rangegate.daemon.diagnostics.scanner import check_scanner
    from rangegate.daemon.loading import configured_recognizer

    state_directory, config, recognizer = context.state_directory, Config(), None
    try:
        config = context.config
        recognizer = configured_recognizer(config)
    except SetupError as error:
        yield CheckResult("config", "problem", str(error), "correct it, and run doctor again")
    else:
        yield CheckResult("config", "ok", str(context.config_file or "the defaults"))
    yield from checks.check_gallery(state_directory, context.key_file)
    yield from checks.check_permissions(state_directory, context.key_file, context.config_file)
    yield checks.check_disk(state_directory, config)
    yield checks.check_cache()
    if config.server:
        yield checks.check_server(
            config.server.url,
            config.checkpoint,
            context.door_credential_file,
            context.gallery_config,
        )
    if recognizer:
        yield checks.check_networks(recognizer, config, context.gallery_config)
        yield from check_scanner(config.scanner, state_directory, context.socket_directory, wait_s)


COMMANDS = (diagnose_installation,)
