"""Resolve the checkpoint, configuration and gallery that a command operates on."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import platformdirs

from rangegate.cli.output import log_info, print_warning
from rangegate.common.errors import SetupError
from rangegate.common.privileges import create_service_directory, get_os_user
from rangegate.daemon.config import Config, load_config
from rangegate.daemon.events.endpoints import get_event_endpoint
from rangegate.daemon.system.paths import (
    Checkpoint,
    find_door_credential,
    find_key_file,
    get_default_admin_credential_path,
)
from rangegate.gallery.errors import StoreError

if TYPE_CHECKING:
    from rangegate.gallery.administration import Administration
    from rangegate.gallery.location import Location
    from rangegate.gallery.postgres.server import Server
    from rangegate.gallery.sqlite.store import Store


class CommandContext:
    """The paths, configuration and gallery selected by --checkpoint, --state and --config."""

    def __init__(
        self, checkpoint_name: str | None, state_directory: Path | None, config_file: Path | None
    ) -> None:
        self._is_selected_by_name = checkpoint_name is not None
        self.config_file = config_file
        self.file_setting_overrides: dict[str, object] = {}  # of [files], from the command line
        self.admin_credential_file = get_default_admin_credential_path()
        self.checkpoint: Checkpoint | None
        if checkpoint_name is not None:
            self.checkpoint = Checkpoint.get_installed(checkpoint_name)
            self._state_directory = self.checkpoint.state_directory
            if config_file is None and self.checkpoint.config_file.exists():
                self.config_file = self.checkpoint.config_file
        else:
            environment_directory = os.environ.get("RANGEGATE_STATE") or os.environ.get(
                "STATE_DIRECTORY"
            )
            self._state_directory = state_directory or Path(
                environment_directory or platformdirs.user_data_path("rangegate")
            )
            self.checkpoint = Checkpoint.find_by_state_directory(self._state_directory)
        # An environment variable is not an explicit choice: it may be stale, or another unit's.
        self._is_explicit = bool(self.checkpoint or state_directory)

    @property
    def state_directory(self) -> Path:
        """The state directory. Raises SetupError if a default could bypass an installed one."""
        if not self._is_explicit and (installed_checkpoints := Checkpoint.list_installed()):
            choices = " or ".join(
                f"--checkpoint {checkpoint.name}" for checkpoint in installed_checkpoints
            )
            raise SetupError(f"say which gallery: give {choices}, or --state DIR for another")
        return self._state_directory

    @property
    def socket_directory(self) -> Path:
        """The directory of the default IPC endpoints."""
        if self.checkpoint and (
            self._is_selected_by_name or self.checkpoint.socket_directory.exists()
        ):
            return self.checkpoint.socket_directory
        state_directory = self.state_directory
        return Path(os.environ.get("RUNTIME_DIRECTORY") or state_directory).absolute()

    @property
    def key_file(self) -> Path | None:
        """The master key's path, or None if the key is in the state directory."""
        return find_key_file(self.checkpoint)

    @cached_property
    def config(self) -> Config:
        return self.read_config()

    def read_config(self) -> Config:
        """Read the configuration file again. `checkpoint` defaults to the unit's instance name."""
        config = load_config(self.config_file, self.checkpoint.name if self.checkpoint else None)
        file_settings = msgspec.structs.replace(config.files, **self.file_setting_overrides)
        return msgspec.structs.replace(config, files=file_settings)

    def get_events_endpoint(self, *, live: bool) -> str:
        configured_endpoint = (
            self.config.events.publish_live if live else self.config.events.publish_replay
        )
        return configured_endpoint or get_event_endpoint(self.socket_directory, is_live=live)

    @property
    def door_credential_file(self) -> Path:
        return find_door_credential(self.checkpoint, self.state_directory)

    @property
    def gallery_config(self) -> Location:
        from rangegate.gallery.location import Location

        url = self.config.server.url if self.config.server else None
        return Location(self.state_directory, self.key_file, url, self.admin_credential_file)

    def create_directories(self) -> None:
        """Create an installed checkpoint's state and socket directories, as systemd would."""
        if self.checkpoint:
            create_service_directory(self.state_directory, 0o700)
            create_service_directory(self.checkpoint.socket_directory, 0o750)

    def create_gallery(self) -> None:
        """Create an empty gallery in the state directory, unless one exists."""
        self.create_directories()
        if self.gallery_config.create():
            log_info("created a gallery", state=str(self.state_directory.absolute()))

    def has_local_store(self) -> bool:
        """Return whether gallery.db exists. It does not on a machine that only uses a server."""
        return os.path.exists(self._state_directory / "gallery.db")

    def open_store(self, *, read_only: bool = False) -> Store:
        return self.gallery_config.open_store(read_only=read_only)

    def open_server(self) -> Server:
        return self.get_server_gallery_config().open_server()

    def open_read_only(self) -> Administration:
        admin = self.gallery_config.administer(get_os_user(), read_only=True)
        if admin.staleness_warning:
            log_info(admin.staleness_warning)
        return admin

    @contextmanager
    def open_for_update(self, *, on_server: bool = False) -> Iterator[Administration]:
        """Open the gallery for writing. On exit, even after an error, warn of lagging doors."""
        location = self.get_server_gallery_config() if on_server else self.gallery_config
        with location.administer(get_os_user()) as admin:
            try:
                # Store the retention, so that a command without this config purges nothing early.
                admin.set_retention(self.config.retention, may_shorten=False)
                yield admin
            finally:
                with suppress(StoreError):  # do not mask the command's own result
                    for door, reason in admin.doors_behind().items():
                        print_warning(f"door {door} lacks the latest change: {reason}")

    def get_server_gallery_config(self) -> Location:
        """Return the server's location. With `server.url` set, no state directory is needed."""
        from rangegate.gallery.location import Location

        server = self.config.server
        url = server.url if server else self.gallery_config.get_server_url()
        if url:
            return Location(server_url=url, admin_file=self.admin_credential_file)
        raise SetupError("there is no server; set server.url in --config")


def import_matcher() -> None:
    """Import the matcher with garbage collection off, which saves a fifth of the import time."""
    gc.disable()
    try:
        import_module("rangegate.daemon.loading")
        import_module("rangegate.drivers.formats")
    finally:
        gc.freeze()
        gc.enable()
