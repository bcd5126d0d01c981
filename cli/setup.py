"""The `setup` command, which configures and starts a checkpoint from the installed package."""

import os
import pwd
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import click

from rangegate.bridges.osdp.card_format import CardFormat
from rangegate.bridges.osdp.scbk import create_base_key
from rangegate.cli.context import CommandContext
from rangegate.cli.doctor import report_findings
from rangegate.cli.osdp import BAUD_RATES
from rangegate.cli.output import escape_unprintable, print_line, print_warning
from rangegate.common.errors import ErrorCode, SetupError
from rangegate.daemon.system import installer
from rangegate.daemon.system.paths import Checkpoint, unset_unsafe_cache_paths
from rangegate.gallery.errors import RefusedError

BRIDGE_USER = "rangegate-osdp"
DEFAULT_CONSOLE_SETTINGS = {"console.port": 8470}
_EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command("setup")
@click.argument("name")
@click.option("--driver", metavar="NAME", help="The scanner's driver, such as realsense.")
@click.option(
    "--folder",
    "scan_directory",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Instead, watch this directory for scans.",
)
@click.option(
    "--network",
    "model_files",
    multiple=True,
    type=_EXISTING_FILE,
    help="Take a pretrained network from this file. Give it once for each.",
)
@click.option(
    "--server", "server_url", metavar="URL", help="For one of a site's doors: the server."
)
@click.option(
    "--door", "door_credential_file", type=_EXISTING_FILE, help="And this door's credential."
)
@click.option("--console", "enable_console", is_flag=True, help="Also start the console.")
@click.option("--panel", "port", metavar="DEVICE", help="Also start the bridge, on this port.")
@click.option("--baud", type=click.Choice(BAUD_RATES), help="The panel's speed.")
@click.option("--address", type=click.IntRange(0, 126), help="The bridge's address.")
@click.option("--format", metavar="NAME", help="The card format.  [default: H10301]")
@click.option("--facility", type=int, help="The facility code.")
@click.option("--reader", metavar="DEVICE", help="The serial port of an OSDP card reader.")
@click.option("--keyboard", metavar="DEVICE", help="The input device of a keyboard-wedge reader.")
@click.option(
    "--pair", "enable_pairing", is_flag=True, help="Let the panel set its own key, for ten minutes."
)
def set_up_checkpoint(
    name: str,
    driver: str | None,
    scan_directory: Path | None,
    model_files: tuple[Path, ...],
    server_url: str | None,
    door_credential_file: Path | None,
    enable_console: bool,
    enable_pairing: bool,
    **bridge_options: Any,
) -> None:
    """Make the checkpoint NAME, start it and check it. Run it as root.

    It can be run again: it keeps the settings, keys and people that are there.
    """
    checkpoint = Checkpoint.from_name(name)
    if (driver and scan_directory) or (bridge_options["reader"] and bridge_options["keyboard"]):
        raise click.UsageError("give only one scanner, and only one card reader")
    if bool(server_url) != bool(door_credential_file):
        raise click.UsageError("give both --server and --door")
    if bridge_options["port"]:
        CardFormat(
            bridge_options["format"] or "H10301", bridge_options["facility"]
        )  # validate before writing any file
    elif enable_pairing or any(value is not None for value in bridge_options.values()):
        raise click.UsageError("the bridge's options need --panel")
    installer.check_prerequisites()
    unset_unsafe_cache_paths()
    os.umask(0o022)  # the services must be able to read the files created here

    requested_settings = {
        "scanner.driver": "folder" if scan_directory else driver,
        "scanner.options.folder": str(scan_directory) if scan_directory else None,
        "require_card": bool(bridge_options["reader"] or bridge_options["keyboard"]),
        "server.url": server_url,
    }
    context = _write_configuration(
        checkpoint,
        {setting: value for setting, value in requested_settings.items() if value},
        enable_console,
    )
    if scan_directory:
        scan_directory.mkdir(parents=True, exist_ok=True)
    if door_credential_file:
        installer.write_door_credential(checkpoint, door_credential_file)
    _install_networks(context, model_files)
    _start_daemon(context, f"rangegate@{name}")
    exit_status = report_findings(context, wait_s=20, as_json=False)
    if bridge_options["port"]:
        _start_bridge(context, checkpoint, bridge_options, enable_pairing)
    if enable_console:
        _start_console(context, name)
    raise SystemExit(exit_status)


def _write_configuration(
    checkpoint: Checkpoint, settings: dict[str, Any], enable_console: bool
) -> CommandContext:
    """Create the configuration and key files. An existing configuration must contain `settings`."""
    if checkpoint.config_file.exists():
        print_line(escape_unprintable(f"kept the settings in {checkpoint.config_file}"))
        if missing_settings := installer.find_missing_settings(checkpoint, settings):
            raise SetupError(
                f"first put this in {checkpoint.config_file}: {'; '.join(missing_settings)}"
            )
    elif "scanner.driver" not in settings:
        raise click.UsageError("give --driver realsense, or --folder DIR")
    else:
        installer.write_settings(
            checkpoint, settings | (DEFAULT_CONSOLE_SETTINGS if enable_console else {})
        )
        print_line(escape_unprintable(f"wrote {checkpoint.config_file}"))
    if installer.write_key(checkpoint):
        print_line(escape_unprintable(f"wrote {checkpoint.key_file}; keep a copy in a safe place"))
    return CommandContext(checkpoint.name, None, None)


def _install_networks(context: CommandContext, model_files: tuple[Path, ...]) -> None:
    from rangegate.daemon.system import model_files as networks

    installed_paths: list[Path] = []
    try:
        installed_paths.extend(networks.fetch_networks(context.config, model_files))
    except RefusedError as error:
        if model_files:
            raise
        # The embedding model comes first.
        warning = (
            networks.MISSING_DETECTOR_WARNING if installed_paths else networks.MISSING_MODEL_WARNING
        )
        cause = str(error)
        if error.code == ErrorCode.DOWNLOAD_FAILED:
            cause = f"{error.cause}; download it elsewhere, and give --network FILE"
        print_warning(f"{cause}. Until then {warning}")


def _start_daemon(context: CommandContext, unit: str) -> None:
    from rangegate.daemon.loading import configured_recognizer
    from rangegate.matcher.warmup import warm_up_recognizer

    config = context.config
    driver = config.scanner.driver if config.scanner else None
    if driver not in ("folder", "replay"):
        installer.add_drop_in(unit, "devices.conf")
    if config.server or config.network:
        installer.add_drop_in(unit, "network.conf")
    installer.run_systemctl("daemon-reload")
    print_line(f"compiling the matcher and starting {unit}; this takes about a minute")
    with ThreadPoolExecutor() as pool:
        # The service and root each compile for themselves: root must not run the service's code.
        start_future = pool.submit(installer.start_unit, unit)
        warm_up_recognizer(configured_recognizer(config))
        start_future.result()


def _start_bridge(
    context: CommandContext, checkpoint: Checkpoint, options: dict[str, Any], enable_pairing: bool
) -> None:
    from rangegate.gallery.sqlite.clients import Client

    unit, uid = f"rangegate-osdp@{checkpoint.name}", pwd.getpwnam(BRIDGE_USER).pw_uid
    if options["format"] and os.path.exists(options["format"]):
        options["format"] = os.path.abspath(options["format"])
    installer.write_bridge_options(checkpoint, options)
    if not (key_file := installer.get_bridge_file_path(checkpoint, "scbk")).exists():
        create_base_key(key_file)
    if options["keyboard"]:
        installer.add_drop_in(unit, "keyboard.conf")
    with context.open_store() as store, store.database.transaction():
        if all(client.uid != uid for client in store.clients.list_clients()):
            store.clients.add_client(Client(BRIDGE_USER, frozenset({"present"}), uid=uid))
    installer.run_systemctl("daemon-reload")
    installer.start_unit(unit)
    if enable_pairing:
        installer.run_systemctl("kill", "--signal=USR1", unit)
        print_line("add the reader in the panel within ten minutes, and let the panel set its key")
    else:
        print_line(
            escape_unprintable(
                f"add the reader in the panel, with the Secure Channel key in {key_file}"
            )
        )


def _start_console(context: CommandContext, name: str) -> None:
    unit = f"rangegate-console@{name}"
    if context.config.server or context.config.console.certificate:
        installer.add_drop_in(unit, "network.conf")
        installer.run_systemctl("daemon-reload")
    installer.start_unit(unit)
    print_line(f"started {unit}; its address is in /run/rangegate-console-{name}.address")


COMMANDS = (set_up_checkpoint,)
