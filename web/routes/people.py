"""Lists, adds, updates and erases people."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import BaseModel, Field, StrictBool, StrictInt

from rangegate.gallery.repositories.people_lookup import PeopleFilter
from rangegate.web.routes.dependencies import (
    AppContextDep,
    GuardOperator,
    IfMatchDep,
    ReceptionOperator,
    has_role,
    set_etag,
)
from rangegate.web.schemas import BoundedText, Changed, PersonChanged, PersonShown, StrictRequest

router = APIRouter(prefix="/people")


class PersonChanges(StrictRequest):
    """A field that is omitted, null or empty is unchanged. Only the text `none` clears a rule."""

    name: BoundedText | None = None
    enabled: StrictBool | None = None
    card: BoundedText | StrictInt | None = None
    staff_number: BoundedText | None = None
    group: BoundedText | None = None
    checkpoints: BoundedText | None = None
    valid_from: BoundedText | None = None
    valid_until: BoundedText | None = None
    schedule: BoundedText | None = None
    time_zone: BoundedText | None = None
    retain_until: BoundedText | None = None


class NewPerson(PersonChanges):
    name: BoundedText


class PeopleFound(BaseModel):
    people: list[PersonShown]
    total: int


class Erasure(Changed):
    erased: str
    remains: list[str] = Field(description="Copies of their data that could not be reached.")
    still_named: int = Field(description="Audit records that were too old to be anonymised.")


@router.get("")
def list_people(
    context: AppContextDep,
    _: GuardOperator,
    search: Annotated[
        BoundedText, Query(description="A prefix of a name, an id, or a staff or card number.")
    ] = "",
    subset: PeopleFilter = "all",
    group: BoundedText | None = None,
    offset: Annotated[int, Query(ge=0, le=10**9)] = 0,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> PeopleFound:
    with context.gallery.open_admin_session() as admin:
        people, total = admin.search(search, subset, group, offset, limit)
    return PeopleFound(people=list(map(PersonShown.from_person, people)), total=total)


@router.post("", status_code=201)
def add_person(
    context: AppContextDep, operator: ReceptionOperator, body: NewPerson, response: Response
) -> PersonChanged:
    """Add a person, who is rejected until they are scanned. Names need not be unique."""
    with context.gallery.open_admin_session(operator.name) as admin:
        person = admin.add(**body.model_dump())
        set_etag(response, person.etag)
        return PersonChanged.from_person(person, admin)


@router.get("/{name:path}", name="show_person")
def get_person(
    context: AppContextDep, _: GuardOperator, name: BoundedText, response: Response
) -> PersonShown:
    """Return a person. In all of these routes `name` may be an id; a shared name gives 409."""
    with context.gallery.open_admin_session() as admin:
        person = admin.person(name)
    set_etag(response, person.etag)
    return PersonShown.from_person(person)


@router.patch("/{name:path}", name="change_person")
def update_person(
    context: AppContextDep,
    operator: ReceptionOperator,
    name: BoundedText,
    changes: PersonChanges,
    if_match: IfMatchDep,
    response: Response,
) -> PersonChanged:
    """Apply the changes atomically. `name` in the body renames the person."""
    with context.gallery.open_admin_session(operator.name) as admin:
        rules = changes.model_dump(exclude={"name"})
        person = admin.set_rules(name, rename=changes.name, if_match=if_match, **rules)
        set_etag(response, person.etag)
        return PersonChanged.from_person(person, admin)


@router.delete("/{name:path}")
def erase_person(
    context: AppContextDep,
    operator: ReceptionOperator,
    name: BoundedText,
    if_match: IfMatchDep,
    anonymise: bool = False,
) -> Erasure:
    """Erase a person.

    `anonymise`, for administrators, also removes their name and card from the audit log. It
    works for a person who was erased earlier too.
    """
    if anonymise and not has_role(operator, "administrator"):
        raise HTTPException(403, "only an administrator may change the audit log")
    with context.gallery.open_admin_session(operator.name) as admin:
        erased_name, remaining_copies, is_in_write_ahead_log, still_named_count = admin.remove(
            name, anonymise=anonymise, if_match=if_match
        )
        if is_in_write_ahead_log:
            remaining_copies = [
                *remaining_copies,
                "the database's journal, until a running backup has finished",
            ]
        lagging_doors = admin.doors_behind()
    if context.anonymization_watcher:
        context.anonymization_watcher.update_dashboards()
    return Erasure(
        erased=erased_name,
        remains=remaining_copies,
        still_named=still_named_count,
        doors_behind=lagging_doors,
    )
