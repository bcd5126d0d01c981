"""Option decorators that commands share, and the check for repeated options."""

import functools
from collections.abc import Callable
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any, get_args

import click

from rangegate.cli.context import CommandContext
from rangegate.daemon.system.paths import unset_unsafe_cache_paths
from rangegate.drivers.file_settings import Axes, RotationDegrees, Units

_ParseArgs = Callable[[click.Context, list[str]], list[str]]

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
scans_argument = click.argument("scans", metavar="SCAN...", nargs=-1, required=True)


def lazy_context_options(command: Callable[..., None]) -> Callable[..., None]:
    """Like `context_options`, but leave loading the configuration, and its errors, to `command`."""

    @click.option(
        "--checkpoint", metavar="NAME", help="Use the state, settings and key of rangegate@NAME."
    )
    @click.option(
        "--state",
        "state_directory",
        type=click.Path(file_okay=False, readable=False, path_type=Path),
        metavar="DIR",
        help="Where the gallery is.  [default: $RANGEGATE_STATE, or your data directory]",
    )
    @click.option(
        "--config",
        "config_file",
        type=click.Path(dir_okay=False, path_type=Path),
        help="Settings, in TOML.",
    )
    @functools.wraps(command)
    def invoke_with_context(
        checkpoint: str | None,
        state_directory: Path | None,
        config_file: Path | None,
        **arguments: Any,
    ) -> None:
        if checkpoint is not None and state_directory is not None:
            raise click.UsageError("give either --checkpoint or --state")
        context = CommandContext(checkpoint, state_directory, config_file)
        unset_unsafe_cache_paths()
        command(context, **arguments)

    return invoke_with_context


def context_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add --checkpoint, --state and --config, and pass them to `command` as a CommandContext."""

    @functools.wraps(command)
    def invoke_with_config(context: CommandContext, **arguments: Any) -> None:
        context.config = context.read_config()  # fail early on an invalid file
        command(context, **arguments)

    return lazy_context_options(invoke_with_config)


def scan_context_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add `context_options`, plus --units, --axes and --rotate, which override [files]."""

    @click.option(
        "--units", type=click.Choice(get_args(Units)), help="Of meshes and clouds.  [default: auto]"
    )
    @click.option(
        "--axes",
        type=click.Choice(get_args(Axes)),
        help="y-up faces +z, and y-down faces -z.  [default: auto]",
    )
    @click.option(
        "--rotate",
        type=click.Choice(get_args(RotationDegrees)),
        help="Rotate a sensor's scan clockwise.",
    )
    @functools.wraps(command)
    def invoke_with_file_settings(context: CommandContext, **arguments: Any) -> None:
        overrides = {name: arguments.pop(name) for name in ("units", "axes", "rotate")}
        context.file_setting_overrides = {
            name: value for name, value in overrides.items() if value is not None
        }
        context.config = context.read_config()
        command(context, **arguments)

    return lazy_context_options(invoke_with_file_settings)


def admin_option(command: Callable[..., None]) -> Callable[..., None]:
    """Add --admin, for a `command` that may use a site's server. Apply below `context_options`."""

    @click.option(
        "--admin",
        "admin_credential_file",
        type=click.Path(dir_okay=False, path_type=Path),
        envvar="RANGEGATE_ADMIN",
        help="The administrator's credential, where doors share a server.",
    )
    @functools.wraps(command)
    def invoke_with_admin_credential(
        context: CommandContext, admin_credential_file: Path | None, **arguments: Any
    ) -> None:
        context.admin_credential_file = admin_credential_file or context.admin_credential_file
        command(context, **arguments)

    return invoke_with_admin_credential


def reject_repeated_options(command: click.Command) -> None:
    """Make `command`, or each of its subcommands, reject conflicting values of one option.

    By default, click silently keeps the last value of `--person ada --person bob`.
    """
    if isinstance(command, click.Group):
        for subcommand in command.commands.values():
            reject_repeated_options(subcommand)
    else:
        command.parse_args = partial(_parse_unique_options, command, command.parse_args)  # type: ignore[method-assign]


def _parse_unique_options(
    command: click.Command, parse_args: _ParseArgs, ctx: click.Context, args: list[str]
) -> list[str]:
    """Check `args` for conflicting values of a single-value option, then call `parse_args`."""
    options = [copy(param) for param in command.params if isinstance(param, click.Option)]
    single_value_options = [option for option in options if not option.multiple]
    for option in single_value_options:
        option.multiple = True
    parsed_values, _, _ = (
        click.Command(None, params=[*options]).make_parser(ctx).parse_args(list(args))
    )
    for option in single_value_options:
        if len(set(parsed_values.get(option.name or "", ()))) > 1:
            names = " or ".join([*option.opts, *option.secondary_opts])
            raise click.UsageError(f"give {names} only once", ctx)
    return parse_args(ctx, args)
