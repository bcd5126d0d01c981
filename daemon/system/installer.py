"""Installs a checkpoint's files and systemd units. It never replaces settings or a key."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

from rangegate.common.errors import SetupError
from rangegate.common.files import atomic_write, replace_private_file, write_private_file
from rangegate.daemon.config import get_setting, load_config
from rangegate.daemon.system.paths import Checkpoint, get_system_directory
from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.errors import RefusedError


def write_settings(checkpoint: Checkpoint, settings: dict[str, object]) -> None:
    """Write `settings`, which has dotted keys. If one is invalid, raise SetupError instead."""
    checkpoint.config_file.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(checkpoint.config_file, 0o644) as temporary_path:
        lines = [f"{_format_toml_line(key, value)}\n" for key, value in settings.items()]
        temporary_path.write_text("".join(lines), "utf-8")
        load_config(temporary_path)


def find_missing_settings(checkpoint: Checkpoint, settings: dict[str, object]) -> list[str]:
    """Return the TOML lines of `settings` that differ from the checkpoint's configuration."""
    config = load_config(checkpoint.config_file)
    return [
        _format_toml_line(key, value)
        for key, value in settings.items()
        if get_setting(config, key) != value
    ]


def write_key(checkpoint: Checkpoint) -> bool:
    """Generate the key of `checkpoint`, and return whether one was written.

    An existing gallery gets none, because it would shadow the key in the state directory.
    """
    if checkpoint.key_file.exists() or (checkpoint.state_directory / "gallery.db").exists():
        return False
    write_private_file(checkpoint.key_file, MasterKey.generate_secret(), exclusive=True)
    return True


def write_door_credential(checkpoint: Checkpoint, source: Path) -> None:
    replace_private_file(checkpoint.config_file.with_suffix(".door"), source.read_bytes())


def write_bridge_options(checkpoint: Checkpoint, options: dict[str, object]) -> None:
    arguments = [f"--{name}={value}" for name, value in options.items() if value is not None]
    if unsafe_arguments := [
        argument for argument in arguments if not re.fullmatch(r"[\w@+=:,./-]+", argument)
    ]:
        raise SetupError(
            f"{unsafe_arguments[0]} has a space or a character that systemd would misread"
        )
    _write_text_file(get_bridge_file_path(checkpoint, "conf"), f"OPTIONS={' '.join(arguments)}\n")


def get_bridge_file_path(checkpoint: Checkpoint, extension: str) -> Path:
    return get_system_directory("etc") / "osdp" / f"{checkpoint.name}.{extension}"


def add_drop_in(unit: str, name: str) -> None:
    directory = get_system_directory("etc").parent / f"systemd/system/{unit}.service.d"
    if not (directory / name).exists():
        _write_text_file(directory / name, (get_system_directory("usr/share") / name).read_text())


def check_prerequisites() -> None:
    if os.geteuid() != 0:
        raise SetupError("run this as root")
    if not (get_system_directory("usr/share").is_dir() and shutil.which("systemctl")):
        raise SetupError("install the package first; `make deb` builds it")


def run_systemctl(*arguments: str) -> None:
    if subprocess.run(["systemctl", "--quiet", *arguments]).returncode:
        raise RefusedError(f"systemctl {arguments[0]} failed; see `journalctl -u {arguments[-1]}`")


def start_unit(unit: str) -> None:
    """Enable `unit` at boot, restart it, and block until it is ready."""
    run_systemctl("enable", unit)
    run_systemctl("restart", unit)


def _write_text_file(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path, 0o644) as temporary_path:
        temporary_path.write_text(text, "utf-8")


def _format_toml_line(key: str, value: object) -> str:
    return f"{key} = {json.dumps(value, ensure_ascii=False)}"  # also valid TOML for these types
