"""Assembles the ASGI application, and maps exception types to HTTP status codes."""

from functools import partial
from importlib.metadata import version

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from rangegate.common.errors import CodedError, SetupError
from rangegate.daemon.client import NoAnswerError
from rangegate.gallery.errors import (
    NotFoundError,
    PreconditionFailedError,
    RefusedError,
    StoreError,
    ValidationError,
)
from rangegate.web.context import AppContext
from rangegate.web.error_body import build_error_body, build_status_body
from rangegate.web.middleware import SecurityMiddleware
from rangegate.web.routes import (
    data_export,
    doors,
    enrollments,
    events,
    frequent_rejects,
    groups,
    history,
    live,
    operators,
    pages,
    people,
    roster,
    settings,
)
from rangegate.web.routes.dependencies import is_upload_allowed
from rangegate.web.routes.pages import ReadOnlyView

API_PREFIX = "/api/v1"
# The tags are public, as are the operationIds (each route's `name`) and the model class names.
_ROUTERS_BY_TAG = {
    "operators": operators.router,
    "people": people.router,
    "enrolments": enrollments.router,
    "groups": groups.router,
    "roster": roster.router,
    "struggles": frequent_rejects.router,
    "disclosures": data_export.router,
    "history": history.router,
    "doors": doors.router,
    "live": live.router,
    "events": events.router,
    "settings": settings.router,
}
_STATUS_BY_ERROR_TYPE: dict[type[Exception], int] = {
    NotFoundError: 404,
    RefusedError: 409,
    PreconditionFailedError: 412,
    ValidationError: 422,
    UnicodeError: 422,  # JSON can encode a lone surrogate, which no database accepts
    NoAnswerError: 503,
    StoreError: 503,
    SetupError: 503,
}


def create_app(context: AppContext, read_only_view: ReadOnlyView, *, uses_tls: bool) -> ASGIApp:
    app = FastAPI(
        title="rangegate",
        version=version("rangegate"),
        description=(
            'A failure\'s body is `{"detail": "what is wrong"}`. It also has `code`, for programs,'
            " and `cause`, which is `detail` without the advice for the command line."
        ),
        openapi_url=f"{API_PREFIX}/openapi.json",
        docs_url=None,  # both documentation pages load third-party scripts
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.context = context
    app.state.enrollment_sessions = {}
    for tag, router in _ROUTERS_BY_TAG.items():
        app.include_router(router, prefix=API_PREFIX, tags=[tag])
    app.include_router(read_only_view.router)
    app.include_router(pages.router)
    for error_type, status in _STATUS_BY_ERROR_TYPE.items():
        app.add_exception_handler(error_type, partial(_handle_error, status))
    app.add_exception_handler(RequestValidationError, _handle_validation_error)
    app.add_exception_handler(HTTPException, _handle_http_error)
    return SecurityMiddleware(
        app, uses_tls=uses_tls, is_upload_allowed=partial(is_upload_allowed, context)
    )


async def _handle_error(status: int, _: Request, error: Exception) -> JSONResponse:
    if isinstance(error, CodedError):
        return JSONResponse(build_error_body(error.fault), status)
    return JSONResponse(build_status_body(status, str(error)), status)


async def _handle_http_error(_: Request, error: Exception) -> JSONResponse:
    assert isinstance(error, HTTPException)
    body = build_status_body(error.status_code, error.detail)
    return JSONResponse(body, error.status_code, error.headers)


async def _handle_validation_error(request: Request, error: Exception) -> JSONResponse:
    """Report only field names and messages: FastAPI's default body echoes any password."""
    assert isinstance(error, RequestValidationError)
    messages = (f"{item['loc'][-1]}: {item['msg']}" for item in error.errors())
    return await _handle_error(422, request, ValueError("; ".join(messages)))
