"""Serves the static files and the read-only view. All personal data comes from the API."""

import secrets
from importlib.resources import files
from pathlib import PurePath
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Request, Response

from rangegate.web.routes.dependencies import AppContextDep
from rangegate.web.routes.live import LiveQuery, build_live_response

COOKIE_NAME = "rangegate-console"
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_STATIC_FILES = {
    file.name: file.read_bytes() for file in (files("rangegate.web") / "static").iterdir()
}
_FILE_NAMES_BY_PATH = {"": "console.html", "display": "display.html"}

router = APIRouter(include_in_schema=False)


@router.get("/")
@router.get("/{name}")
async def get_static_file(name: str = "") -> Response:
    if (name := _FILE_NAMES_BY_PATH.get(name, name)) not in _STATIC_FILES:
        raise HTTPException(404)
    return Response(_STATIC_FILES[name], media_type=_MEDIA_TYPES[PurePath(name).suffix])


class ReadOnlyView:
    """Serves the live page to whoever has the URL that the console prints.

    The token arrives once in the URL, and afterwards in a cookie. Browsers send a cookie to
    every port of its host, so it is scoped to a random path, which hides it from other users'
    servers on this host.
    """

    def __init__(self) -> None:
        self._path = f"/{secrets.token_hex(8)}"
        self._token = secrets.token_urlsafe(32)
        self.relative_url = f"{self._path}/?token={self._token}"
        self.router = APIRouter(
            prefix=self._path, dependencies=[Depends(self._check_token)], include_in_schema=False
        )

        @self.router.get("/events")
        async def poll_dashboard(
            request: Request, context: AppContextDep, query: Annotated[LiveQuery, Depends()]
        ) -> Response:
            return self._add_cookie(request, await build_live_response(context, query))

        @self.router.get("/")
        @self.router.get("/{name}")
        async def get_file(request: Request, name: str = "") -> Response:
            return self._add_cookie(request, await get_static_file(name))

    async def _check_token(self, request: Request) -> None:
        token = request.query_params.get("token") or request.cookies.get(COOKIE_NAME, "")
        if not secrets.compare_digest(token.encode(errors="replace"), self._token.encode()):
            raise HTTPException(403, "Open the address that `rangegate console` printed.")

    def _add_cookie(self, request: Request, response: Response) -> Response:
        if "token" in request.query_params:
            is_secure = request.url.scheme == "https"
            path = f"{self._path}/"
            response.set_cookie(
                COOKIE_NAME,
                self._token,
                path=path,
                secure=is_secure,
                httponly=True,
                samesite="strict",
            )
        return response
