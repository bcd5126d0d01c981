"""Manages groups, whose members share doors and a schedule."""

from typing import Annotated, Self

from fastapi import APIRouter, Header, Response
from pydantic import BaseModel, Field

from rangegate.gallery.access.rule_parser import format_rules
from rangegate.gallery.access.rules import Rules
from rangegate.gallery.errors import NotFoundError
from rangegate.gallery.repositories.groups import GroupMembership
from rangegate.web.routes.dependencies import (
    AdminOperator,
    AppContextDep,
    GuardOperator,
    IfMatchDep,
    set_etag,
)
from rangegate.web.schemas import BoundedText, Changed, StrictRequest

router = APIRouter(prefix="/groups")


class GroupRules(StrictRequest):
    """As for a person. A new group needs `checkpoints`."""

    checkpoints: BoundedText = ""
    schedule: BoundedText = ""
    time_zone: BoundedText = ""


class GroupShown(BaseModel):
    name: str
    etag: str = Field(description="Identifies this revision, for `If-Match`.")
    checkpoints: str
    schedule: str | None
    time_zone: str | None
    members: int
    behind: int = Field(description="Members whom a change did not reach. Setting it again does.")

    @classmethod
    def from_membership(cls, membership: GroupMembership) -> Self:
        group, member_count, outdated_count = membership
        rules = format_rules(group.apply_to_rules(Rules()))
        return cls(
            name=group.name, etag=group.etag, members=member_count, behind=outdated_count, **rules
        )


@router.get("")
def list_groups(context: AppContextDep, _: GuardOperator) -> list[GroupShown]:
    with context.gallery.open_admin_session() as admin:
        return list(map(GroupShown.from_membership, admin.groups.all()))


@router.get("/{name:path}", name="show_group")
def get_group(
    context: AppContextDep, _: GuardOperator, name: BoundedText, response: Response
) -> GroupShown:
    with context.gallery.open_admin_session() as admin:
        group, memberships = admin.groups.find_group(name), admin.groups.all()
    for membership in memberships:
        if group and membership.group.name == group.name:
            set_etag(response, membership.group.etag)
            return GroupShown.from_membership(membership)
    raise NotFoundError(f"there is no group {name}")


@router.put("/{name:path}")
def set_group(
    context: AppContextDep,
    operator: AdminOperator,
    name: BoundedText,
    rules: GroupRules,
    if_match: IfMatchDep,
    response: Response,
    if_none_match: Annotated[
        str | None, Header(pattern=r"^\*$", description="With `*`, an existing group gives 412.")
    ] = None,
) -> Changed:
    """Create or update group `name`, and apply its rules to its members."""
    with context.gallery.open_admin_session(operator.name) as admin:
        group = admin.groups.set(
            name, **rules.model_dump(), if_match=if_match, create_only=if_none_match is not None
        )
        set_etag(response, group.etag)
        return Changed(doors_behind=admin.doors_behind())


@router.delete("/{name:path}", status_code=204)
def remove_group(
    context: AppContextDep, operator: AdminOperator, name: BoundedText, if_match: IfMatchDep
) -> None:
    with context.gallery.open_admin_session(operator.name) as admin:
        admin.groups.remove(name, if_match=if_match)
