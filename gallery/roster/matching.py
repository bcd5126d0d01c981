"""Matches roster rows to enrolled people."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from rangegate.gallery.names import normalize_name, split_name_words
from rangegate.gallery.person_ids import parse_person_id
from rangegate.gallery.repositories.models import Person, Tombstone
from rangegate.gallery.repositories.people import PeopleRepository
from rangegate.gallery.repositories.people_lookup import describe_candidates
from rangegate.gallery.repositories.tombstones import normalize_staff_number
from rangegate.gallery.roster.csv_file import RosterRow

# Titles and particles, which two unrelated names often share.
_TITLES = ("dr", "jr", "mr", "mrs", "ms", "prof", "sr")
_PARTICLES = ("al", "bin", "da", "de", "del", "den", "der", "di", "dos", "el", "la", "van", "von")
_COMMON_WORDS = frozenset((*_TITLES, *_PARTICLES))
_SUMMARY_CELL = re.compile(
    r"""
    (grand\W*|sub\W*)?(totals?|totale|totaal|sum|summe|somme|gesamt(summe)?|(head)?count)
        (\W+(number|of|all|active|employees|staff|people|records|rows))*[\W\d]*
    | (grand\W*|sub\W*)?totals?\W.*
    | \d+\ (employees|people|records|rows).*
    | (report\ )?(generated|printed|exported|created)\b.*\d.*
    | page\ \d+(\ of\ \d+)? | \W*end\ of\ (report|file)\W*
    """,
    re.IGNORECASE | re.VERBOSE,
)

_TRAILING_TOTAL = re.compile(r"\b(sub)?totals?\W*$", re.IGNORECASE)


class RowMatch(NamedTuple):
    """`person` is None if the row has no match, or if `confirmation_reason` is set."""

    person: Person | None = None
    confirmation_reason: str | None = None
    candidates: Sequence[Person] = ()  # possible matches of an unconfirmed row
    disable_candidates: Sequence[Person] = ()  # those to disable if the row is a leaver's


class RowMatcher:
    """Matches by person id, then by staff number, then by name, against a snapshot of `people`."""

    def __init__(self, people: PeopleRepository) -> None:
        self.people_by_id = {person.id: person for person in people.list_people()}
        self._tombstones = people.build_tombstone_index()
        self._by_name: dict[str, list[Person]] = defaultdict(list)
        self._by_staff_number: dict[str, list[Person]] = defaultdict(list)
        for person in self.people_by_id.values():
            self._by_name[normalize_name(person.name).casefold()].append(person)
            if staff_number := person.rules.staff_number:
                self._by_staff_number[normalize_staff_number(staff_number)].append(person)

    def match_row(self, row: RosterRow) -> RowMatch:
        name, id_cell = normalize_name(row.name), row.cells.get("person_id", "")
        person_id = parse_person_id(id_cell) or ""
        if person := self.people_by_id.get(person_id):
            return self._check_name(person, name, f"id {person_id}")
        match = self._match_number_or_name(name, row.staff_number)
        if person_id in self._tombstones.by_id:
            return _require_confirmation(match, f"id {person_id} belongs to an erased person")
        if not person_id and id_cell.lower() not in ("", "none"):
            return RowMatch(
                confirmation_reason=f"person_id '{id_cell[:80]}' is not an id of rangegate's",
                disable_candidates=[match.person] if match.person else match.disable_candidates,
            )
        return match

    def find_by_staff_number(self, staff_number: str | None) -> Person | None:
        """Return the only holder of `staff_number`.

        An exact match takes precedence over one that ignores leading zeros and letter case.
        """
        holders = (
            self._by_staff_number.get(normalize_staff_number(staff_number), [])
            if staff_number
            else []
        )
        holders = [
            person for person in holders if person.rules.staff_number == staff_number
        ] or holders
        return holders[0] if len(holders) == 1 else None

    def is_summary_row(self, row: RosterRow) -> bool:
        """Return whether `row` is a report's total or footer, and not a person of that name."""
        if normalize_name(row.name).casefold() in self._by_name:
            return False
        first_cell = row.first_cell if not row.name or row.name.isdecimal() else ""
        cells = row.name, row.staff_number or "", first_cell
        is_summary = any(_SUMMARY_CELL.fullmatch(cell) for cell in cells if len(cell) < 200)
        if not row.staff_number and _TRAILING_TOTAL.search(row.name):  # as in `Sales Total`
            is_summary = True
        return is_summary and self.match_row(row).person is None

    def find_erased(self, row: RosterRow) -> Tombstone | None:
        """Return the tombstone of the erased person that `row` probably refers to."""
        person_id = parse_person_id(row.cells.get("person_id", "")) or ""
        return self._tombstones.by_id.get(person_id) or self._tombstones.find_match(
            row.name, row.staff_number
        )

    def _match_number_or_name(self, name: str, staff_number: str | None) -> RowMatch:
        if holder := self.find_by_staff_number(staff_number):
            return self._check_name(holder, name, f"staff number {staff_number}")
        match = self._match_name(name, has_staff_number=staff_number is not None)
        if self._tombstones.find_by_staff_number(staff_number):
            return _require_confirmation(
                match, f"staff number {staff_number} is an erased person's"
            )
        return match

    def _check_name(self, person: Person, name: str, key_description: str) -> RowMatch:
        """Accept `person`, whom the row's id or staff number selects, unless `name` disagrees."""
        if not name or name == person.name:
            return RowMatch(person)
        words = split_name_words(name)
        if words and any(words <= split_name_words(known_name) for known_name in person.names):
            return RowMatch(person)
        namesakes = [other for other in self._by_name.get(name.casefold(), []) if other != person]
        shared_words = words & split_name_words(person.name) - _COMMON_WORDS
        if not namesakes and any(len(word) > 1 for word in shared_words):
            return RowMatch(person)
        unnumbered = [other for other in namesakes if not other.rules.staff_number]
        return RowMatch(
            confirmation_reason=(
                f"{key_description} belongs to {person.label}, but the row says '{name}'"
            ),
            candidates=[person, *namesakes],
            disable_candidates=[person, *unnumbered] if len(unnumbered) == 1 else [person],
        )

    def _match_name(self, name: str, *, has_staff_number: bool) -> RowMatch:
        def exclude_other_numbers(people: list[Person]) -> list[Person]:
            return [
                person for person in people if not (has_staff_number and person.rules.staff_number)
            ]

        namesakes = exclude_other_numbers(self._by_name.get(name.casefold(), []))
        namesakes = [person for person in namesakes if person.name == name] or namesakes
        if len(namesakes) == 1:
            return RowMatch(namesakes[0])
        if namesakes:
            confirmation_reason = (
                f"'{name}' matches {len(namesakes)} people: {describe_candidates(namesakes)}"
            )
            return RowMatch(confirmation_reason=confirmation_reason, candidates=namesakes)
        if similar_people := exclude_other_numbers(self._by_words.get(split_name_words(name), [])):
            return RowMatch(
                confirmation_reason=(
                    f"'{name}' is not enrolled, but may be {describe_candidates(similar_people)}"
                ),
                candidates=similar_people,
                disable_candidates=similar_people if len(similar_people) == 1 else [],
            )
        return RowMatch()

    @cached_property
    def _by_words(self) -> dict[frozenset[str], list[Person]]:
        """People by the words of each current and former name, ignoring case, accents and order."""
        index: dict[frozenset[str], list[Person]] = defaultdict(list)
        for person in self.people_by_id.values():
            for words in set(map(split_name_words, person.names)) - {frozenset()}:
                index[words].append(person)
        return index


def _require_confirmation(match: RowMatch, reason: str) -> RowMatch:
    """Mark `match` as unconfirmed, because its row may refer to an erased namesake."""
    if not (candidates := [match.person] if match.person else match.candidates):
        return match
    confirmation_reason = f"{reason}, so the row may not be about {describe_candidates(candidates)}"
    return RowMatch(confirmation_reason=confirmation_reason, candidates=candidates)
