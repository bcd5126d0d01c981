"""Assemble the `rangegate` command, and map exceptions to exit statuses."""

import io
import os
import sys
from importlib import import_module

import click

from rangegate.cli.options import reject_repeated_options
from rangegate.cli.output import print_error
from rangegate.common.errors import SetupError
from rangegate.gallery.errors import RefusedError, StoreError, ValidationError
from rangegate.matcher.workers import keep_freed_memory

# Each module exports its commands as COMMANDS.
COMMAND_MODULES = (
    "clients",
    "console",
    "control",
    "demo",
    "doctor",
    "enroll",
    "lab",
    "evaluation",
    "models",
    "osdp",
    "people",
    "recordings",
    "audit_backup",
    "retention",
    "scans",
    "server",
    "service",
    "groups",
    "operators",
    "roster",
    "forwarding",
    "keys",
    "setup",
    "walk_test",
    "settings",
)
COMMAND_GROUPS = {
    "Trying it out": "demo simulate identify inspect",
    "At reception": "console add enroll enroll-live people rules groups roster remove audit",
    "Installing a door": (
        "setup doctor walk-test models run status osdp osdp-key operators clients server clock"
    ),
    "Looking after the data": "backup restore key settings tidy recordings export reset-views",
    "Integrating": "watch trigger present webhook webhook-key mqtt",
    "Measuring accuracy": "evaluate calibrate train",
}


class _SectionedGroup(click.Group):
    """A group whose help lists the commands in the sections of COMMAND_GROUPS."""

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        name_width = max(map(len, self.commands))
        for section_title, names in COMMAND_GROUPS.items():
            with formatter.section(section_title):
                formatter.write_dl(
                    (name.ljust(name_width), self.commands[name].get_short_help_str(limit=200))
                    for name in names.split()
                )


@click.group(
    cls=_SectionedGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="rangegate")
def rangegate() -> None:
    """Decide who may pass a checkpoint from a 3D face scan.

    Exit status: 0 done (a reject is a result), 1 some input could not be used or something was
    busy, 2 wrong usage or configuration.
    """


for module_name in COMMAND_MODULES:
    for command in import_module(f"rangegate.cli.{module_name}").COMMANDS:
        rangegate.add_command(command)
reject_repeated_options(rangegate)


def main() -> None:
    # The matrices are small, so BLAS threads only add latency. numpy reads this on import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may be unable to encode a name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        rangegate(prog_name="rangegate")
    except (SetupError, ValidationError) as error:
        print_error(str(error))
        sys.exit(2)
    except (RefusedError, StoreError, OSError) as error:
        print_error(str(error))
        sys.exit(1)
