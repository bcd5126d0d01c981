"""FastAPI dependencies: the application context, authentication, roles and conditional requests."""

from collections.abc import Awaitable, Callable
from typing import Annotated

from fastapi import Depends, Header, HTTPException, Request, Response, Security
from fastapi.concurrency import run_in_threadpool
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from starlette.datastructures import Headers

from rangegate.gallery.access.permissions import ROLES, Role
from rangegate.gallery.errors import StoreError
from rangegate.gallery.repositories.operators import Operator
from rangegate.web.context import AppContext

_bearer_scheme = HTTPBearer(auto_error=False, description="An API token, or a session's.")


async def _get_context(request: Request) -> AppContext:
    context: AppContext = request.app.state.context
    return context


async def _get_bearer_token(
    credentials: Annotated[HTTPAuthorizationCredentials | None, Depends(_bearer_scheme)],
) -> str:
    if credentials is None:
        raise make_unauthorized_error()
    return credentials.credentials


AppContextDep = Annotated[AppContext, Depends(_get_context)]
BearerTokenDep = Annotated[str, Depends(_get_bearer_token)]


def make_unauthorized_error(detail: str = "sign in, or specify an API token") -> HTTPException:
    return HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


def has_role(operator: Operator, min_role: Role) -> bool:
    return ROLES.index(operator.role) >= ROLES.index(min_role)


async def is_upload_allowed(context: AppContext, headers: Headers) -> bool:
    token = headers.get("authorization", "").partition(" ")[2]
    try:
        operator = await _authenticate_operator(context, token, allow_cached=True)
    except StoreError:
        return False
    return operator is not None and has_role(operator, "reception")


async def _authenticate_operator(
    context: AppContext, token: str, *, allow_cached: bool
) -> Operator | None:
    if context.sessions is None:
        return None
    cached_operator = context.sessions.get_cached_operator(token) if allow_cached else None
    return cached_operator or await run_in_threadpool(context.sessions.authenticate_token, token)


def _require_role(
    min_role: Role, *, allow_cached: bool = False
) -> Callable[..., Awaitable[Operator]]:
    """Build a dependency that requires at least `min_role`.

    `allow_cached` skips the gallery query, for routes that are polled many times a second.
    """

    async def check_role(context: AppContextDep, token: BearerTokenDep) -> Operator:
        operator = await _authenticate_operator(context, token, allow_cached=allow_cached)
        if operator is None:
            raise make_unauthorized_error()
        if not has_role(operator, min_role):
            raise HTTPException(
                403, f"this requires the role {min_role}, and you have {operator.role}"
            )
        return operator

    return check_role


# The scopes put the minimum role into the OpenAPI document.
AuthenticatedOperator = Annotated[
    Operator, Security(_require_role("display", allow_cached=True), scopes=["display"])
]
LiveViewOperator = Annotated[
    Operator, Security(_require_role("guard", allow_cached=True), scopes=["guard"])
]
GuardOperator = Annotated[Operator, Security(_require_role("guard"), scopes=["guard"])]
ReceptionOperator = Annotated[Operator, Security(_require_role("reception"), scopes=["reception"])]
AdminOperator = Annotated[
    Operator, Security(_require_role("administrator"), scopes=["administrator"])
]


async def _parse_if_match(
    if_match: Annotated[
        str | None, Header(description="The `ETag` that was read. A stale one gives 412.")
    ] = None,
) -> list[str] | None:
    """Return the entity tags in `if_match` (RFC 9110, section 13.1.1)."""
    if if_match is None:
        return None
    # A proxy that compresses the body marks its tag as weak, though the version is the same.
    return [tag.strip().removeprefix("W/").strip('"') for tag in if_match.split(",")]


IfMatchDep = Annotated[list[str] | None, Depends(_parse_if_match)]


def set_etag(response: Response, etag: str) -> None:
    response.headers["ETag"] = f'"{etag}"'
