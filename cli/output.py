"""Terminal output: results on stdout, diagnostics on stderr, with untrusted text escaped."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

import click
import msgspec


def escape_unprintable(text: str) -> str:
    """Escape the control characters in `text`, which a terminal would interpret."""
    if text.isprintable():
        return text
    joiners = "\u200c\u200d"  # ordinary spelling in Persian and Indic names
    return "".join(
        char if char.isprintable() or char in joiners else ascii(char)[1:-1] for char in text
    )


def print_line(text: str) -> None:
    # sys.stdout is resolved on each call, because a progress bar wraps it while it runs.
    click.echo(text, file=sys.stdout)


def print_json(result: object) -> None:
    click.echo(msgspec.json.encode(result).decode(), file=get_utf8_stdout())


def get_utf8_stdout() -> TextIO:
    """Return stdout reconfigured to UTF-8, for JSON and CSV regardless of the locale."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    return sys.stdout


def print_decision(
    scan: str,
    person: str | None,
    reason: str,
    hint: str | None,
    elapsed_ms: float,
    *,
    is_historical: bool = False,
) -> None:
    """Print one decision: an accept of `person`, or a reject if `person` is None.

    With `is_historical`, the label is lowercase and unstyled, to set it apart from a live one.
    """
    if person is None:
        label = click.style("REJECT", fg="red")
        detail = f"{reason} ({hint})" if hint else reason
    else:
        label = click.style("ACCEPT", fg="green", bold=True)
        detail = escape_unprintable(person)
    if is_historical:
        label = click.unstyle(label).lower()
    print_line(f"{label}  {detail:<26} {elapsed_ms:6.1f} ms  {escape_unprintable(scan)}")


def print_error(message: str) -> None:
    click.echo(f"Error: {escape_unprintable(message)}", file=sys.stderr)


def print_warning(message: str) -> None:
    click.echo(f"Warning: {escape_unprintable(message)}", file=sys.stderr)


def start_logging() -> None:
    from rangegate.daemon.system.logs import configure_logging

    configure_logging()


def log_info(event: str, **fields: object) -> None:
    import structlog

    start_logging()
    structlog.get_logger().info(event, **fields)


@contextmanager
def show_progress(description: str, total: int) -> Iterator[Callable[[], None]]:
    """Yield a callback that advances a progress bar of `total` items, shown only on a terminal."""
    if total < 2 or not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True, soft_wrap=True)
    with Progress(console=console, transient=True, redirect_stdout=sys.stdout.isatty()) as progress:
        task = progress.add_task(description, total=total)
        yield lambda: progress.advance(task)
