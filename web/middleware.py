"""Validates each request's host, origin and size, and adds security headers to each response.

No cookie authenticates an operator, so cross-site request forgery is impossible.
"""

from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rangegate.common.hosts import is_loopback
from rangegate.web.error_body import build_status_body

MAX_BODY_BYTES = 64 << 10
MAX_UPLOAD_BYTES = 256 << 20  # for authenticated uploads of scans
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self' blob:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "Cache-Control": "no-store",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class SecurityMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        *,
        uses_tls: bool,
        is_upload_allowed: Callable[[Headers], Awaitable[bool]],
    ) -> None:
        self._app = app
        self._uses_tls = uses_tls
        self._is_upload_allowed = is_upload_allowed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(SECURITY_HEADERS)
            await send(message)

        handler = self._app
        if rejection := await self._check_request(Headers(scope=scope)):
            status, detail = rejection
            handler = JSONResponse(build_status_body(status, detail), status)
        await handler(scope, receive, send_with_headers)

    async def _check_request(self, headers: Headers) -> tuple[int, str] | None:
        """Return the status and detail with which to reject the request, or None to accept it."""
        host = headers.get("host", "")
        # DNS rebinding: the Host header still carries the attacker's name. Under TLS the
        # certificate check prevents it. The port is ignored, since a tunnel may change it.
        if not (self._uses_tls or is_loopback(_parse_hostname(host))):
            return 403, "without TLS, the console answers only as 127.0.0.1 or localhost"
        if headers.get("origin", f"//{host}").partition("//")[2] != host:
            return 403, "requests from other sites are refused"
        if "transfer-encoding" in headers:
            return 411, "specify Content-Length instead of Transfer-Encoding"
        # FastAPI reads the body before the route authenticates the sender.
        content_length = int(headers.get("content-length", 0))
        if content_length > MAX_UPLOAD_BYTES:
            return 413, f"Content-Length is {content_length}, maximum {MAX_UPLOAD_BYTES >> 20} MB"
        if content_length > MAX_BODY_BYTES and not await self._is_upload_allowed(headers):
            return 413, f"only reception may send over {MAX_BODY_BYTES >> 10} KB; sign in again"
        return None


def _parse_hostname(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""
