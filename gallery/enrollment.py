"""The state of an enrollment in progress. Its template may be built on another machine."""

from datetime import datetime
from typing import NamedTuple, TypedDict

import msgspec

from rangegate.gallery.repositories.models import Person
from rangegate.gallery.repositories.people import PeopleRepository


class EnrollmentOptions(TypedDict, total=False):
    replace: bool  # discard the person's earlier views
    twin: bool  # allow a face that is enrolled under another name
    consent: str | None  # a reference to the consent record
    valid_until: str | None  # a date
    retain_until: str | None  # a date
    checkpoints: str | None  # all, none, or comma-separated names


class PendingEnrollment(NamedTuple):
    """A validated enrollment for which nothing is stored yet."""

    name: str
    existing_person: Person | None  # as read when the enrollment began
    options: EnrollmentOptions
    started_at: datetime  # the reference time for relative dates such as `today`

    @property
    def person_reference(self) -> str:
        """The person's id, or the name of a new person."""
        return self.existing_person.id if self.existing_person else self.name


class PendingTemplate(msgspec.Struct, frozen=True, tag="draft"):
    """An unsaved template. At a site, a door builds it and an administrator stores it."""

    template: bytes
    index_version: str = msgspec.field(name="version")
    index_features: bytes = msgspec.field(name="signature")
    view_count: int = msgspec.field(name="views")
    # The result of `get_template_version` on the machine that built the template.
    base_template_version: str = msgspec.field(name="basis")
    warnings: tuple[str, ...] = ()  # for the operator: the views that are left out or doubtful


def get_template_version(people: PeopleRepository, person: Person | None) -> str:
    """Identify the current template of `person`. A replica and its server give the same value."""
    if person is None or not person.views:
        return ""
    return f"{person.row_id}:{people.templates.compute_fingerprint(person)}"
