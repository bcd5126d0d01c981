"""Request and response models that several routes share.

The class name of every model, here and in the routes, is its public OpenAPI schema name.
"""

from collections.abc import Sequence
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from rangegate.gallery.access.rule_parser import MAX_VALUE_LENGTH, format_rules
from rangegate.gallery.administration import Administration
from rangegate.gallery.repositories.models import Person


def _reject_nul_character(text: str) -> str:
    if "\0" in text:
        raise ValueError("it contains a NUL character")
    return text


BoundedText = Annotated[
    str, Field(max_length=MAX_VALUE_LENGTH), AfterValidator(_reject_nul_character)
]


class StrictRequest(BaseModel):
    """Rejects unknown fields, since a misspelled one would silently drop an access limit."""

    model_config = ConfigDict(extra="forbid")


class ConsentGiven(BaseModel):
    time: str
    by: str
    reference: str | None


class PersonShown(BaseModel):
    id: str = Field(description="It never changes, and works wherever a name does.")
    etag: str = Field(description="Identifies this revision, for `If-Match`.")
    name: str
    former_names: list[str]
    enrolled: str = Field(description="When they were added.")
    views: int = Field(description="0 until they have been scanned.")
    consent: ConsentGiven | None
    enabled: bool
    altered: bool = Field(
        description="The row failed MAC verification. Enabling the person authenticates it again."
    )
    card: str | None = Field(description="A string, since JavaScript integers have only 53 bits.")
    staff_number: str | None
    group: str | None
    checkpoints: str = Field(description="all, none, or comma-separated door names.")
    valid_from: str | None
    valid_until: str | None
    schedule: str | None
    time_zone: str | None
    retain_until: str | None

    @classmethod
    def from_person(cls, person: Person) -> Self:
        consent = None
        if person.consent:
            consent = ConsentGiven(
                time=person.consent.time, by=person.consent.by, reference=person.consent.reference
            )
        rules = format_rules(person.rules)
        rules["card"] = None if person.card is None else str(person.card)
        return cls(
            id=person.id,
            etag=person.etag,
            name=person.name,
            former_names=[former_name.name for former_name in person.former_names],
            enrolled=person.enrolled,
            views=person.views,
            altered=person.is_tampered,
            consent=consent,
            **rules,
        )


class Changed(BaseModel):
    doors_behind: dict[str, str] = Field(description="The doors that lack the change, and why.")


class PersonChanged(Changed):
    person: PersonShown
    warnings: list[str] = Field(description="After an enrolment, the views left out or doubtful.")

    @classmethod
    def from_person(
        cls, person: Person, admin: Administration, warnings: Sequence[str] = ()
    ) -> Self:
        return cls(
            person=PersonShown.from_person(person),
            doors_behind=admin.doors_behind(),
            warnings=list(warnings),
        )
