"""Records of enrolled and erased people, their validation, and optimistic concurrency checks."""

import hashlib
import unicodedata
from collections.abc import Collection
from typing import Literal, NamedTuple, Self

import msgspec

from rangegate.gallery.access.rules import Rules
from rangegate.gallery.errors import InvalidNameError, PreconditionFailedError, ValidationError
from rangegate.gallery.names import validate_name
from rangegate.gallery.person_ids import generate_person_id, parse_person_id

MAX_CONSENT_LENGTH = 1000

# After `anonymised`, the audit log no longer identifies the person either.
ErasureKind = Literal["removed", "anonymised"]
# One `etag` or several acceptable ones, where "*" is any. None makes a change unconditional.
EntityTags = str | Collection[str] | None


class Consent(msgspec.Struct, frozen=True):
    """The operator who enrolled a person, and a reference to the consent record."""

    time: str
    by: str
    reference: str | None  # such as the number of a signed form; None if none was given


class FormerName(NamedTuple):
    name: str
    until: str


class Person(NamedTuple):
    id: str  # immutable, and equal in every copy of the gallery
    name: str  # a label, which can change and can be shared
    rules: Rules
    row_id: int = 0  # the key of their template in this database; 0 until they are stored
    revision: int = 0  # the gallery's revision at their latest change of any kind
    template_revision: int = 0  # the same for their latest template
    enrolled: str = ""  # when they were added
    changed: str = ""  # increases with each change, and is equal in every copy
    views: int = 0  # 0 until they have been scanned, and their template is empty
    consent: Consent | None = None  # None for those enrolled under store format 1
    former_names: tuple[FormerName, ...] = ()  # oldest first
    # The row failed MAC verification. Enabling the person writes a new MAC.
    is_tampered: bool = False

    @classmethod
    def create(cls, name: str, rules: Rules) -> Self:
        """Return an unsaved person with a new id. Raises InvalidNameError for a bad `name`."""
        return cls(generate_person_id(), validate_person_name(name), rules)

    @property
    def card(self) -> int | None:
        return self.rules.card

    @property
    def names(self) -> list[str]:
        """The former names and the current name, oldest first."""
        return [*(former.name for former in self.former_names), self.name]

    @property
    def label(self) -> str:
        """The name and id, for a message that must tell namesakes apart."""
        return f"{self.name} ({self.id})"

    @property
    def etag(self) -> str:
        """Identifies this version. Unlike `revision`, it cannot repeat after a restore."""
        return compute_etag(
            self.id, self.changed, self.name, self.rules, self.views, self.is_tampered
        )


class ErasedDigests(msgspec.Struct, frozen=True, omit_defaults=True):
    """Keyed digests by which an import or a restore recognizes an erased person."""

    name_words: bytes | None = None
    staff_number: bytes | None = None
    former_names: tuple[tuple[bytes, str], ...] = ()  # the digest, and until when it was in use
    other_digests: tuple[bytes, ...] = ()  # of names and numbers from another copy of the gallery
    sealed_key: bytes | None = None  # their encrypted key, if they come from another gallery


class Tombstone(NamedTuple):
    """What remains of an erased person."""

    id: str
    changed: str
    kind: ErasureKind
    name_digest: bytes | None
    digests: ErasedDigests
    history_key: str | None  # None once the audit log no longer holds their name
    retention_ended: str | None  # the retention date, if that was the reason for the erasure


class PersonChange(NamedTuple):
    row_id: int
    revision: int
    has_template: bool  # False if erased or not yet scanned
    is_erased: bool = False


def compute_etag(*values: object) -> str:
    return hashlib.sha256(msgspec.json.encode(values)).hexdigest()[:16]


def validate_person_name(name: str) -> str:
    """Like `validate_name`, and refuse a `name` that a lookup would read as a person id."""
    name = validate_name(name)
    if parse_person_id(name):
        raise InvalidNameError(f"a name must not have the syntax of a person id, as '{name}' has")
    return name


def validate_consent_reference(text: str) -> str:
    if len(text) > MAX_CONSENT_LENGTH or any(
        unicodedata.category(character) == "Cs" for character in text
    ):
        raise ValidationError(
            f"consent must be UTF-8 text of at most {MAX_CONSENT_LENGTH} characters"
        )
    return text.strip()


def check_if_match(if_match: EntityTags, current_etag: str | None, subject: str) -> None:
    """Raise PreconditionFailedError unless `if_match` holds for `current_etag`.

    `current_etag` is None if `subject`, which the message names, no longer exists.
    """
    if if_match is None:
        return
    expected = {if_match} if isinstance(if_match, str) else set(if_match)
    if current_etag is None:
        raise PreconditionFailedError(f"{subject} was removed meanwhile; nothing was changed")
    if expected.isdisjoint(("*", current_etag)):
        raise PreconditionFailedError(
            f"{subject} was changed by someone else meanwhile; nothing was changed"
        )
