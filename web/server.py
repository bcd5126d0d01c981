"""Runs the HTTP server."""

import asyncio
import os
import signal
import socket
import ssl
import threading
from collections.abc import Callable
from types import FrameType

import uvicorn

from rangegate.common.errors import SetupError
from rangegate.common.hosts import is_loopback
from rangegate.daemon.config import ConsoleSettings
from rangegate.gallery.errors import UnavailableError
from rangegate.web.app import create_app
from rangegate.web.context import AppContext
from rangegate.web.routes.pages import ReadOnlyView

NICE_INCREMENT = 10  # a daemon on this host has CPU priority
AnnounceCallback = Callable[[str, str], None]  # the sign-in URL and the read-only view's URL


def run_server(context: AppContext, settings: ConsoleSettings, announce: AnnounceCallback) -> None:
    """Serve until SIGINT or SIGTERM. Call `announce` once the socket is listening."""
    uses_tls = settings.certificate is not None
    read_only_view = ReadOnlyView()
    if not (uses_tls or is_loopback(settings.host)):
        raise SetupError(
            f"passwords and names would cross the network unencrypted; to listen on"
            f" {settings.host}, set console.certificate and console.private_key"
        )
    config = uvicorn.Config(
        create_app(context, read_only_view, uses_tls=uses_tls),
        ssl_certfile=settings.certificate,
        ssl_keyfile=settings.private_key,
        lifespan="off",
        ws="none",
        proxy_headers=False,  # otherwise a client could spoof its address and evade throttling
        server_header=False,
        access_log=False,  # a URL may contain a name, or the read-only view's token
        log_level="error",
        timeout_graceful_shutdown=2,
    )
    try:
        config.load()
    except (OSError, ssl.SSLError) as error:
        raise SetupError(f"console.certificate or console.private_key: {error}") from error

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            context.is_stopping = self.should_exit = True

    async def serve_requests(listener: socket.socket) -> None:
        for door in context.doors:
            door.start()
        if context.anonymization_watcher:
            threading.Thread(target=context.anonymization_watcher.poll_forever, daemon=True).start()
        host = socket.gethostname() if settings.host in ("0.0.0.0", "::") else settings.host
        host = f"[{host}]" if ":" in host else host
        base_url = f"{'https' if uses_tls else 'http'}://{host}:{listener.getsockname()[1]}"
        announce(f"{base_url}/", base_url + read_only_view.relative_url)
        await server.serve([listener])

    server = Server(config)
    os.nice(NICE_INCREMENT)
    for signal_number in signal.SIGINT, signal.SIGTERM:
        signal.signal(signal_number, server.handle_exit)
    try:
        with _open_listener(settings.host, settings.port) as listener:
            asyncio.run(serve_requests(listener))
    finally:
        context.worker.close()


def _open_listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise UnavailableError(f"cannot listen on port {port}: {error.strerror}") from error
    # Nagle's algorithm would delay each response by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
