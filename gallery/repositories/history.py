"""Searches the audit log, newest first, in time independent of the log's size."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, Literal, NamedTuple

import msgspec

from rangegate.gallery.person_ids import parse_person_id
from rangegate.gallery.repositories.database import SqlDatabase
from rangegate.gallery.repositories.models import Person
from rangegate.gallery.repositories.people_lookup import PeopleLookup, build_search_condition

# `denied`: recognized, but refused by the access rules. `change`: any record but a decision.
RecordOutcome = Literal["accepted", "denied", "rejected", "change"]
SqlCondition = tuple[str, list[object]]

DECISION_OUTCOMES: tuple[RecordOutcome, ...] = ("accepted", "denied", "rejected")
HISTORY_PAGE_SIZE = 500
# Up to this many people are looked up by index. For more, the log is scanned backwards.
MAX_INDEXED_PERSON_IDS = 2000
MAX_COUNTED_REJECTS = 20_000  # the latest rejects that `list_frequent_rejects` counts
# Ordering by this expression keeps the query planner from scanning the whole time index.
_UNINDEXED_TIME = "time || ''"


class HistoryCursor(NamedTuple):
    """A record's position in the sort order, for keyset pagination."""

    time: str
    id: int
    mac: bytes  # two doors can have the same time and id


class HistoryEntry(NamedTuple):
    cursor: HistoryCursor
    result: RecordOutcome
    kind: str
    person: str | None  # on a reject, the claimed identity or the rank-1 candidate
    person_id: str | None
    detail: dict[str, Any]


class HistoryQuery(NamedTuple):
    results: Sequence[RecordOutcome] = DECISION_OUTCOMES
    person: str | None = None  # the id or name of exactly one person, who may have been erased
    search: str = ""  # matched against current and former names
    door: str | None = None
    since: str | None = None
    until: str | None = None
    before: HistoryCursor | None = None


class RejectSummary(NamedTuple):
    person: Person
    accept_count: int
    recent_rejects: list[HistoryEntry]  # the latest, newest first
    reject_count: int


class HistoryRepository:
    """The history of a standalone checkpoint, whose one table holds decisions and changes."""

    def __init__(self, database: SqlDatabase, people: PeopleLookup) -> None:
        self._database, self._people = database, people

    def get_page(self, query: HistoryQuery, limit: int) -> list[HistoryEntry]:
        with self._database.snapshot():
            return self._select_page(query, limit)

    def iter_entries(self, query: HistoryQuery) -> Iterator[HistoryEntry]:
        """Yield the matches of `query` page by page, so that no read transaction stays open."""
        while page := self.get_page(query, HISTORY_PAGE_SIZE):
            yield from page
            query = query._replace(before=page[-1].cursor)

    def list_frequent_rejects(self, since: str, limit: int = 30) -> list[RejectSummary]:
        """Return up to `limit` people with two or more rejects `since`, by descending count."""
        [table] = self._list_tables("rejected", HistoryQuery())
        summaries: list[RejectSummary] = []
        with self._database.snapshot():
            latest_rows = self._database.run(
                f"SELECT person_id FROM {table} WHERE result = 'rejected' AND time >= ?"
                " ORDER BY time DESC LIMIT ?",
                since,
                MAX_COUNTED_REJECTS,
            )
            reject_counts = Counter(person_id for (person_id,) in latest_rows if person_id)
            for person_id, reject_count in reject_counts.most_common():
                if reject_count < 2 or len(summaries) == limit:
                    break
                if person := self._people.find_by_id(person_id):
                    recent_condition: SqlCondition = (
                        "person_id = ? AND time >= ?",
                        [person_id, since],
                    )
                    where, values = _join_conditions("accepted", [recent_condition])
                    [(accept_count,)] = self._database.run(
                        f"SELECT count(*) FROM {table} WHERE {where}", *values
                    )
                    rejects = self._select_entries(table, "rejected", [recent_condition], 50)
                    summaries.append(RejectSummary(person, accept_count, rejects, reject_count))
        return summaries

    def _select_page(self, query: HistoryQuery, limit: int) -> list[HistoryEntry]:
        """Merge one query per outcome, so that each query can scan an index in order."""
        bounds = {"time >= ?": query.since, "time <= ?": query.until}
        common_conditions: list[SqlCondition] = [
            (bound, [time]) for bound, time in bounds.items() if time
        ]
        common_conditions += [self._build_door_filter(query.door)] if query.door else []
        if ("FALSE", []) in common_conditions:
            return []
        if (person_filter := self._build_person_filter(query)) is None:
            return []
        person_condition, has_id_list = person_filter
        pages = []
        for result in query.results:
            for table in self._list_tables(result, query):
                conditions, order = [person_condition, *common_conditions], "time"
                if has_id_list:
                    order = _UNINDEXED_TIME
                    conditions += self._find_page_lower_bound(
                        table, result, conditions, query.before, limit
                    )
                if query.before:
                    cursor_condition = "time <= ? AND (time, id, mac) < (?, ?, ?)"
                    conditions.append((cursor_condition, [query.before.time, *query.before]))
                pages.append(self._select_entries(table, result, conditions, limit, order))
        merged = heapq.merge(*pages, key=lambda entry: entry.cursor, reverse=True)
        return list(islice(merged, limit))

    def _build_person_filter(self, query: HistoryQuery) -> tuple[SqlCondition, bool] | None:
        """Return the condition and whether it lists several ids, or None for no match."""
        text = query.search.strip()
        if reference := query.person or parse_person_id(text):
            subject = self._people.find_audit_subject(reference)
            return (("person_id = ?", [subject.id]), False) if subject else None
        if not text:
            return ("TRUE", []), False
        where, values = build_search_condition("history_key", text)
        matches = f"SELECT person_id FROM people WHERE {where}"
        rows = self._database.run(f"{matches} LIMIT ?", *values, MAX_INDEXED_PERSON_IDS + 1)
        if len(rows) > MAX_INDEXED_PERSON_IDS:  # `|| ''` disables the index on `person_id`
            return (f"person_id || '' IN ({matches})", values), False
        person_ids: list[object] = [person_id for (person_id,) in rows]
        placeholders = ", ".join("?" * len(person_ids))
        return ((f"person_id IN ({placeholders})", person_ids), True) if person_ids else None

    def _find_page_lower_bound(
        self,
        table: str,
        result: RecordOutcome,
        conditions: list[SqlCondition],
        before: HistoryCursor | None,
        limit: int,
    ) -> list[SqlCondition]:
        """Return a condition on the page's earliest time, found by an index-only scan."""
        cursor_condition: list[SqlCondition] = [("time < ?", [before.time])] if before else []
        where, values = _join_conditions(result, conditions + cursor_condition)
        oldest_rows = self._database.run(
            f"SELECT time FROM {table} WHERE {where}"
            f" ORDER BY {_UNINDEXED_TIME} DESC LIMIT 1 OFFSET ?",
            *values,
            limit,
        )
        return [("time >= ?", [time]) for (time,) in oldest_rows]

    def _select_entries(
        self,
        table: str,
        result: RecordOutcome,
        conditions: list[SqlCondition],
        limit: int,
        order: str = "time",
    ) -> list[HistoryEntry]:
        where, values = _join_conditions(result, conditions)
        rows = self._database.run(
            f"SELECT time, id, mac, kind, person, person_id, detail FROM {table} WHERE {where}"
            f" ORDER BY {order} DESC, id DESC, mac DESC LIMIT ?",
            *values,
            limit,
        )
        return [
            HistoryEntry(
                HistoryCursor(*position), result, kind, person, person_id, parse_detail(detail)
            )
            for *position, kind, person, person_id, detail in rows
        ]

    def _list_tables(self, result: RecordOutcome, query: HistoryQuery) -> list[str]:
        return ["audit"]

    def _build_door_filter(self, door: str) -> SqlCondition:
        """Return the condition for `door`, which matches local decisions under former names too."""
        latest_entries = self._select_page(HistoryQuery(), 1)
        if latest_entries and latest_entries[0].detail.get("checkpoint") == door:
            return "TRUE", []
        return "FALSE", []


def _join_conditions(result: RecordOutcome, conditions: list[SqlCondition]) -> SqlCondition:
    where = " AND ".join(["result = ?", *(condition for condition, _ in conditions)])
    return where, [result, *(value for _, values in conditions for value in values)]


def parse_detail(text: str) -> dict[str, Any]:
    """Parse a record's JSON detail. Invalid `text` is returned under the key `unreadable`."""
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(text, type=dict[str, Any])
    return {"unreadable": text}
