"""The state that all routes share."""

from dataclasses import dataclass, field

from rangegate.daemon.config import Config
from rangegate.gallery.errors import NotFoundError, StoreError
from rangegate.web.connection_pool import ConnectionPool
from rangegate.web.jobs import SheetRenderer
from rangegate.web.live.dashboard import AnonymizationWatcher
from rangegate.web.live.display_texts import DisplayTexts
from rangegate.web.live.door_monitor import DoorMonitor
from rangegate.web.sessions import SessionManager
from rangegate.web.worker import WorkerProcess


@dataclass
class AppContext:
    config: Config
    doors: list[DoorMonitor]  # the doors that the console subscribes to
    connection_pool: ConnectionPool | None  # without a gallery there is only the read-only view
    sheet_renderer: SheetRenderer
    worker: WorkerProcess = field(default_factory=WorkerProcess)
    is_stopping: bool = False

    def __post_init__(self) -> None:
        self.sessions = SessionManager(self.connection_pool) if self.connection_pool else None
        self.display_texts = DisplayTexts(self.config.console.display)
        dashboards = [door.dashboard for door in self.doors]
        self.anonymization_watcher = (
            AnonymizationWatcher(self.connection_pool, dashboards) if self.connection_pool else None
        )

    @property
    def gallery(self) -> ConnectionPool:
        if self.connection_pool is None:
            raise StoreError("this console has no gallery, so it only shows the read-only view")
        return self.connection_pool

    def get_door(self, name: str | None) -> DoorMonitor:
        """Return the monitor of door `name`, or of the first door if `name` is None."""
        for door in self.doors:
            if name in (None, door.name):
                return door
        target = f"door {name}" if name else "any door"
        raise NotFoundError(
            f"the console has no link to {target}; add it under [console.doors] in the settings"
        )
