"""A thread-safe pool of connections to the gallery."""

import queue
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rangegate.common.errors import SetupError
from rangegate.gallery.administration import Administration
from rangegate.gallery.backend import Backend
from rangegate.gallery.errors import StoreError
from rangegate.gallery.location import Location

MAX_CONNECTIONS = 8
DEFAULT_OPERATOR_NAME = "the console"  # for reads, which are not audited


class ConnectionPool:
    """Opens its first connection eagerly, so that an unavailable gallery fails at startup."""

    def __init__(self, gallery_config: Location) -> None:
        self.gallery_config = gallery_config
        self._idle_connections: queue.LifoQueue[Backend] = queue.LifoQueue()
        self._semaphore = threading.BoundedSemaphore(MAX_CONNECTIONS)
        # Opening a connection as root switches the effective user of every thread.
        self._open_lock = threading.Lock()
        self._idle_connections.put(gallery_config.open_backend())

    @contextmanager
    def open_admin_session(self, operator: str = DEFAULT_OPERATOR_NAME) -> Iterator[Administration]:
        """Borrow a connection. Changes are audited under the name `operator`."""
        with self._semaphore:
            backend = self._acquire_connection()
            try:
                yield Administration(backend, operator)
            except StoreError:  # the idle connections have probably lost the server too
                self._idle_connections.put(backend)
                self._close_idle_connections()
                raise
            except BaseException:
                self._idle_connections.put(backend)
                raise
            self._idle_connections.put(backend)

    def _acquire_connection(self) -> Backend:
        with self._open_lock:
            try:
                if self._idle_connections.qsize():
                    return self._idle_connections.get_nowait()
                return self.gallery_config.open_backend()
            except SetupError as error:
                raise StoreError(str(error)) from error

    def _close_idle_connections(self) -> None:
        with self._open_lock:
            while self._idle_connections.qsize():
                self._idle_connections.get_nowait().close()
