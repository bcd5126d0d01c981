"""The `models` commands, which fetch the two pretrained networks. Neither is shipped."""

from pathlib import Path

import click

from rangegate.cli.context import CommandContext
from rangegate.cli.options import context_options
from rangegate.cli.output import escape_unprintable, print_line


@click.group("models")
def manage_models() -> None:
    """Get the embedding model and the image detector, which real faces on a depth camera need."""


@manage_models.command("fetch")
@click.option(
    "--from",
    "source_files",
    metavar="FILE",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Copy this file instead of going online. Give it once for each network.",
)
@context_options
def fetch_models(context: CommandContext, source_files: tuple[Path, ...]) -> None:
    """Download SFace (11 MB) and YuNet from OpenCV's pages at huggingface.co, and check them.

    From then on they are used with no setting. Run this as root for a checkpoint under systemd.
    """
    from rangegate.daemon.system.model_files import fetch_networks

    for model_path in fetch_networks(context.config, source_files):
        print_line(f"installed {escape_unprintable(str(model_path))}")
    print_line("restart any running daemon")


COMMANDS = (manage_models,)
