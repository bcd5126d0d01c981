"""Manages sessions and operators."""

from typing import Self

from fastapi import APIRouter, HTTPException, Request
from pydantic import BaseModel, Field

from rangegate.gallery.access.permissions import Role
from rangegate.gallery.errors import RefusedError
from rangegate.gallery.repositories.operators import MAX_PASSWORD_LENGTH, Operator
from rangegate.web.context import AppContext
from rangegate.web.routes.dependencies import (
    AdminOperator,
    AppContextDep,
    AuthenticatedOperator,
    BearerTokenDep,
    GuardOperator,
    make_unauthorized_error,
)
from rangegate.web.schemas import BoundedText, StrictRequest
from rangegate.web.sessions import ThrottledError

router = APIRouter()


class SignIn(StrictRequest):
    name: BoundedText
    password: str = Field(max_length=MAX_PASSWORD_LENGTH)


class NewPassword(StrictRequest):
    current: str = Field(max_length=MAX_PASSWORD_LENGTH)
    new: str


class NewOperator(StrictRequest):
    name: BoundedText
    role: Role
    password: str | None = Field(None, description="Without one they get a token.")
    door: BoundedText | None = Field(None, description="For a display.")


class OperatorShown(BaseModel):
    name: str
    role: Role
    door: str | None
    has_password: bool
    token: str | None = Field(None, description="Present only on creation.")

    @classmethod
    def from_operator(cls, operator: Operator, token: str | None = None) -> Self:
        return cls(
            name=operator.name,
            role=operator.role,
            door=operator.door,
            has_password=bool(operator.password_hash),
            token=token,
        )


@router.post("/session", status_code=201)
def sign_in(context: AppContextDep, request: Request, body: SignIn) -> OperatorShown:
    """Create a 12-hour session. Five wrong passwords start a backoff, with status 429."""
    token, operator = _create_session(context, request, body.name, body.password)
    return OperatorShown.from_operator(operator, token)


@router.get("/session", name="show_session")
def get_session(operator: AuthenticatedOperator) -> OperatorShown:
    return OperatorShown.from_operator(operator)


@router.delete("/session", status_code=204)
def sign_out(context: AppContextDep, _: AuthenticatedOperator, token: BearerTokenDep) -> None:
    assert context.sessions
    context.sessions.sign_out(token)


@router.put("/session/password", status_code=204)
def change_password(
    context: AppContextDep, request: Request, operator: GuardOperator, body: NewPassword
) -> None:
    """Change the operator's own password, which ends all of their sessions."""
    try:
        _create_session(context, request, operator.name, body.current)
    except HTTPException as error:
        if error.status_code == 401:
            raise RefusedError("the current password is wrong") from None
        raise
    with context.gallery.open_admin_session(operator.name) as admin:
        admin.operators.set_password(operator.name, body.new)


@router.get("/operators")
def list_operators(context: AppContextDep, _: AdminOperator) -> list[OperatorShown]:
    with context.gallery.open_admin_session() as admin:
        return [
            OperatorShown.from_operator(operator) for operator in admin.operators.list_operators()
        ]


@router.post("/operators", status_code=201)
def add_operator(
    context: AppContextDep, operator: AdminOperator, body: NewOperator
) -> OperatorShown:
    with context.gallery.open_admin_session(operator.name) as admin:
        token = admin.operators.add_operator(body.name, body.role, body.password, body.door)
    return OperatorShown(
        name=body.name, role=body.role, door=body.door, has_password=not token, token=token
    )


@router.delete("/operators/{name:path}", status_code=204)
def revoke_operator(context: AppContextDep, operator: AdminOperator, name: BoundedText) -> None:
    """Revoke operator `name`, which ends their sessions."""
    with context.gallery.open_admin_session(operator.name) as admin:
        if admin.operators.find_by_name(name) == operator:
            raise RefusedError("another administrator has to revoke you, so that one is left")
        admin.operators.revoke_operator(name)


def _create_session(
    context: AppContext, request: Request, name: str, password: str
) -> tuple[str, Operator]:
    _ = context.gallery  # raises StoreError if there is no gallery
    assert context.sessions
    try:
        session = context.sessions.sign_in(
            name, password, request.client.host if request.client else ""
        )
    except ThrottledError as error:
        raise HTTPException(429, str(error), {"Retry-After": str(error.retry_after_s)}) from None
    if session is None:
        raise make_unauthorized_error("wrong name or password")
    return session
