"""Structured logs on stderr: readable on a terminal, JSON anywhere else."""

import sys
from contextlib import suppress

import structlog


class _StderrLogger:
    """Ignores write errors, as on a full disk, so that logging cannot stop the daemon."""

    def write(self, line: str) -> None:
        with suppress(OSError):
            # Looked up on each use, because a progress bar wraps stderr while it runs.
            print(line, file=sys.stderr, flush=True)

    info = warning = error = write


def configure_logging(level: str = "info") -> None:
    # repr keeps control characters in a name from reaching the terminal.
    console_renderer = structlog.dev.ConsoleRenderer(
        repr_native_str=True, exception_formatter=structlog.dev.plain_traceback
    )
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            # Plain text: a traceback that shows local variables would print scans and keys.
            structlog.processors.format_exc_info,
            console_renderer if sys.stderr.isatty() else structlog.processors.JSONRenderer(),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda *_: _StderrLogger(),
    )
