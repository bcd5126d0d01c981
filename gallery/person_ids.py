"""Person ids: immutable, unique across galleries, and independent of any personal data."""

import hashlib
import re
import secrets

_ID_PATTERN = re.compile(r"p_[0-9a-f]{20}", re.IGNORECASE)
_MIGRATED_PREFIX = "p_0"


def generate_person_id() -> str:
    """Return a random id for a new person."""
    return f"p_{secrets.choice('123456789abcdef')}{secrets.token_hex(10)[1:]}"


def derive_person_id(*row_identity: object) -> str:
    """Return the id of a row that was stored without one.

    A gallery's backups, server and doors are migrated separately, so the id depends only on
    `row_identity`, which they share.
    """
    digest = hashlib.sha256(" ".join(map(str, row_identity)).encode()).hexdigest()
    return _MIGRATED_PREFIX + digest[:19]


def is_migrated_id(person_id: str) -> bool:
    """Return whether `person_id` came from `derive_person_id`."""
    return person_id.startswith(_MIGRATED_PREFIX)


def parse_person_id(text: str) -> str | None:
    """Return `text` as a person id in lower case, or None if it has another syntax."""
    text = text.strip()
    return text.lower() if _ID_PATTERN.fullmatch(text) else None
