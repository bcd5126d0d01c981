"""Keyed digests by which an erased person is recognized, although their name is gone."""

from collections.abc import Iterator

from msgspec.structs import replace

from rangegate.gallery.crypto.keys import MasterKey
from rangegate.gallery.names import build_history_key, normalize_name, split_name_words
from rangegate.gallery.repositories.models import ErasedDigests, Person, Tombstone


def normalize_staff_number(number: str) -> str:
    """Drop leading zeros and letter case, which spreadsheets and personnel systems change."""
    return number.lstrip("0").casefold()


def digest_staff_number(key: MasterKey, number: str | None) -> bytes | None:
    return key.digest_name(f"\0number {normalize_staff_number(number)}") if number else None


def digest_name_words(key: MasterKey, name: str) -> bytes | None:
    """Return a digest of `name` that ignores letter case, accents and word order."""
    words = " ".join(sorted(split_name_words(name)))
    return key.digest_name(f"\0words {words}") if words else None


def list_name_digests(key: MasterKey, name: str) -> list[bytes]:
    """Return the digests under which a tombstone may hold `name`."""
    digests = key.digest_name(normalize_name(name)), digest_name_words(key, name)
    return list(filter(None, digests))


def build_tombstone(key: MasterKey, person: Person, changed: str) -> Tombstone:
    """Return the tombstone for a plain removal of `person` at the time `changed`."""
    digests = ErasedDigests(
        name_words=digest_name_words(key, person.name),
        staff_number=digest_staff_number(key, person.rules.staff_number),
        former_names=tuple((key.digest_name(name), until) for name, until in person.former_names),
    )
    return Tombstone(
        id=person.id,
        changed=changed,
        kind="removed",
        name_digest=key.digest_name(person.name),
        digests=digests,
        history_key=build_history_key(person.names),
        retention_ended=None,
    )


def iter_digests(tombstone: Tombstone) -> Iterator[bytes]:
    """Yield the digest of every name and staff number in `tombstone`."""
    digests = tombstone.digests
    yield from filter(None, (tombstone.name_digest, digests.name_words, digests.staff_number))
    yield from (digest for digest, _ in digests.former_names)
    yield from digests.other_digests


def combine_tombstones(tombstone: Tombstone, other: Tombstone) -> Tombstone:
    """Add to `tombstone` the names and staff number that only `other`, of the same person, has."""
    known_digests = set(iter_digests(tombstone))
    new_digests = [digest for digest in iter_digests(other) if digest not in known_digests]
    digests = replace(
        tombstone.digests, other_digests=(*tombstone.digests.other_digests, *new_digests)
    )
    names = f"{tombstone.history_key or ''}{other.history_key or ''}".split("|")
    history_key = None if tombstone.kind == "anonymised" else build_history_key(names)
    return tombstone._replace(digests=digests, history_key=history_key)


def export_tombstone(tombstone: Tombstone, wrapped_key: bytes) -> Tombstone:
    """Return `tombstone` for another gallery, which can decrypt its digest key `wrapped_key`."""
    digests = ErasedDigests(
        staff_number=tombstone.digests.staff_number,
        other_digests=tuple(iter_digests(tombstone)),
        sealed_key=wrapped_key,
    )
    return tombstone._replace(name_digest=None, digests=digests)


class TombstoneIndex:
    """Finds tombstones by id, staff number or name. `key` is that of their gallery."""

    def __init__(self, tombstones: list[Tombstone], key: MasterKey) -> None:
        self.by_id = {tombstone.id: tombstone for tombstone in tombstones}
        self._by_digest: dict[bytes, list[Tombstone]] = {}
        for tombstone in tombstones:
            for digest in iter_digests(tombstone):
                self._by_digest.setdefault(digest, []).append(tombstone)
        wrapped_keys = {tombstone.digests.sealed_key for tombstone in tombstones}
        self._keys = [
            key,
            *(key.with_digest_key(wrapped_key) for wrapped_key in wrapped_keys if wrapped_key),
        ]

    def find_by_staff_number(self, staff_number: str | None) -> Tombstone | None:
        for key in self._keys if staff_number else ():
            if tombstones := self._by_digest.get(digest_staff_number(key, staff_number) or b""):
                return tombstones[-1]
        return None

    def find_match(self, name: str, staff_number: str | None) -> Tombstone | None:
        """Match by `staff_number`, or else by `name` unless the two have different numbers."""
        if tombstone := self.find_by_staff_number(staff_number):
            return tombstone
        for key in self._keys:
            for digest in list_name_digests(key, name):
                for tombstone in self._by_digest.get(digest, []):
                    if not (staff_number and tombstone.digests.staff_number):
                        return tombstone
        return None
