"""The location of a gallery, and the factory methods that open it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rangegate.common.errors import SetupError
from rangegate.common.optional_dependencies import require_extra
from rangegate.common.privileges import run_as_owner
from rangegate.gallery.administration import Administration
from rangegate.gallery.backend import Backend
from rangegate.gallery.errors import StoreError
from rangegate.gallery.sqlite.store import DATABASE_FILE, Store, create_store

if TYPE_CHECKING:
    from rangegate.gallery.postgres.server import Server


@dataclass(frozen=True)
class Location:
    state: Path | None = None  # a checkpoint's state directory
    key_file: Path | None = None  # set if the master key is outside `state`
    server_url: str | None = None  # a site's server, which a door also stores
    admin_file: Path | None = None  # the administrator's credential for that server

    def administer(self, operator: str, *, read_only: bool = False) -> Administration:
        """Open the site's server if there is one, else the local store, on behalf of `operator`.

        With `read_only`, fall back to the door's replica if the server is unreachable.
        """
        if not (read_only and self.has_store() and self.get_server_url()):
            return Administration(self.open_backend(read_only=read_only), operator)
        cause = f"no administrator's credential at {self.admin_file}"
        if self.admin_file and os.access(self.admin_file, os.R_OK):
            try:
                return Administration(self.open_server(), operator)
            except StoreError as error:
                cause = str(error)
        staleness_warning = f"this is the door's copy, which may be out of date: {cause}"
        return Administration(self.open_store(read_only=True), operator, staleness_warning)

    def open_backend(self, *, read_only: bool = False) -> Backend:
        return self.open_server() if self.get_server_url() else self.open_store(read_only=read_only)

    def create(self) -> bool:
        """Create an empty gallery in `state` unless one exists. Return whether it was created."""
        with run_as_owner(self._state_directory):
            return create_store(self._state_directory, self.key_file)

    def has_store(self) -> bool:
        return self.state is not None and os.path.exists(self.state / DATABASE_FILE)

    def open_store(self, *, read_only: bool = False) -> Store:
        with run_as_owner(self._state_directory):
            return Store(self._state_directory, self.key_file, read_only=read_only)

    def open_server(self) -> Server:
        if (url := self.server_url or self.get_server_url()) is None:
            raise SetupError("there is no server; set server.url in --config")
        require_extra("postgres", "psycopg")
        from rangegate.gallery.postgres.credential import Credential
        from rangegate.gallery.postgres.server import Server

        if self.admin_file is None or not self.admin_file.exists():
            raise SetupError(
                f"no administrator's credential at {self.admin_file}; give --admin FILE"
            )
        open_door_store = self.open_store if self.has_store() else None
        return Server(url, Credential.read_file(self.admin_file), open_door_store)

    def get_server_url(self) -> str | None:
        """Return `server_url`, or else the URL stored in the door's replica.

        The stored URL prevents a command without a configuration from modifying the replica.
        """
        if not self.has_store():
            return self.server_url
        with self.open_store(read_only=True) as store:
            if self.server_url:
                store.replica.check_no_local_people()
            return self.server_url or store.replica.get_server_url()

    @property
    def _state_directory(self) -> Path:
        if self.state is None:
            raise SetupError("no state directory was specified")
        return self.state
