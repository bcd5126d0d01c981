"""Searches and exports the audit log of all doors."""

import io
import json
from collections.abc import Iterator
from datetime import datetime, tzinfo
from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, Depends, HTTPException, Query
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from rangegate.common.spreadsheet import write_csv
from rangegate.gallery.access.rule_parser import parse_timestamp
from rangegate.gallery.access.rules import parse_time_zone
from rangegate.gallery.errors import ValidationError
from rangegate.gallery.repositories.history import (
    DECISION_OUTCOMES,
    HISTORY_PAGE_SIZE,
    HistoryCursor,
    HistoryEntry,
    HistoryQuery,
    RecordOutcome,
)
from rangegate.web.live.labels import QUALITY_ISSUE_LABELS, REASON_LABELS
from rangegate.web.routes.dependencies import AppContextDep, GuardOperator, has_role
from rangegate.web.schemas import BoundedText

CSV_COLUMNS = (
    "time",
    "door",
    "result",
    "person",
    "card",
    "reason",
    "hint",
    "source",
    "by",
    "detail",
    "person_id",
)

router = APIRouter()


class EntryShown(BaseModel):
    """An audit record. It is never a grant, and must not open a door."""

    time: str
    door: str | None
    result: RecordOutcome = Field(
        description="Somebody who is `denied` was recognised, but may not pass."
    )
    person: str | None = Field(description="On a reject, for administrators: who it probably was.")
    person_id: str | None
    card: str | None
    reason: str = Field(description="As in events. For a change, its kind.")
    hint: str | None
    says: str = Field(description="The reason and the hint, in words.")
    source: str | None
    by: str | None = Field(description="Who made a change.")
    detail: dict[str, Any] | None = Field(description="What else the record of a change holds.")

    @classmethod
    def from_entry(cls, entry: HistoryEntry, *, include_probable_subject: bool = True) -> Self:
        is_change = entry.result == "change"
        detail = entry.detail

        def get_text(field: str) -> str | None:
            return None if detail.get(field) is None else str(detail[field])

        reason = entry.kind if is_change else get_text("reason") or ""
        hint = get_text("hint")
        is_named = include_probable_subject or entry.result != "rejected"
        quality_issue = (
            QUALITY_ISSUE_LABELS.get(hint or "") if detail.get("stage") != "locate" else None
        )
        return cls(
            time=entry.cursor.time,
            door=get_text("checkpoint"),
            result=entry.result,
            person=entry.person if is_named else None,
            person_id=entry.person_id if is_named else None,
            card=None if is_change else get_text("card"),
            reason=reason,
            hint=hint,
            says=": ".join(filter(None, [REASON_LABELS.get(reason, reason), quality_issue])),
            source=get_text("source"),
            by=get_text("by") or get_text("client"),
            detail=detail if is_change else None,
        )

    def to_csv_row(self, time_zone: tzinfo | None) -> list[object]:
        local_time = (
            datetime.fromisoformat(self.time).astimezone(time_zone).isoformat(" ", "seconds")
        )
        detail = json.dumps(self.detail, ensure_ascii=False) if self.detail else None
        cells = self.model_dump() | {"time": local_time, "detail": detail}
        return [cells[column] for column in CSV_COLUMNS]


class HistoryPage(BaseModel):
    entries: list[EntryShown]
    next: str | None = Field(description="Pass it as `before` to get the next, older page.")


class HistoryFilter:
    """The history routes' query parameters, restricted to what the operator's role may see."""

    def __init__(
        self,
        context: AppContextDep,
        operator: GuardOperator,
        person: Annotated[
            BoundedText | None, Query(description="Exactly one, by id or name.")
        ] = None,
        search: Annotated[BoundedText, Query(description="Prefixes of the words of a name.")] = "",
        door: BoundedText | None = None,
        result: Literal["accepted", "denied", "rejected", "refused", "change"] | None = None,
        since: Annotated[
            BoundedText | None, Query(description="A date, a time or `today`.")
        ] = None,
        until: BoundedText | None = None,
        time_zone: Annotated[
            BoundedText | None, Query(description="By default, the gallery's.")
        ] = None,
    ) -> None:
        self.includes_probable_subjects = has_role(operator, "administrator")
        if result == "change" and not self.includes_probable_subjects:
            raise HTTPException(403, "only an administrator may see changes")
        results: tuple[RecordOutcome, ...]
        if result is None:
            results = DECISION_OUTCOMES
        elif result == "refused":
            results = ("denied", "rejected")
        else:
            results = (result,)
        # Filtering rejects by person would reveal their probable subjects.
        if (person or search.strip()) and not self.includes_probable_subjects:
            results = tuple(outcome for outcome in results if outcome != "rejected")
        if not time_zone:
            with context.gallery.open_admin_session() as admin:
                time_zone = admin.get_settings().time_zone
        try:
            self.time_zone = parse_time_zone(time_zone) if time_zone else None
            start = parse_timestamp(since, self.time_zone) if since else None
            end = parse_timestamp(until, self.time_zone, is_period_end=True) if until else None
        except ValueError as error:
            raise ValidationError(f"since, until or time_zone {error}") from None
        self.query = HistoryQuery(
            results=results, person=person or None, search=search, door=door, since=start, until=end
        )


@router.get("/history")
def search_history(
    context: AppContextDep,
    search: Annotated[HistoryFilter, Depends()],
    before: Annotated[
        str | None, Query(pattern=r"^[\w:.+-]{1,40}~\d{1,18}~([0-9a-f]{2})+$")
    ] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> HistoryPage:
    """Return a page of records, newest first. `refused` matches `denied` and `rejected`."""
    query = search.query
    if before:
        time, record_id, mac = before.split("~")
        query = query._replace(before=HistoryCursor(time, int(record_id), bytes.fromhex(mac)))
    with context.gallery.open_admin_session() as admin:
        entries = admin.history.get_page(query, limit + 1)
    last_cursor = entries[limit - 1].cursor if len(entries) > limit else None
    return HistoryPage(
        entries=[
            EntryShown.from_entry(entry, include_probable_subject=search.includes_probable_subjects)
            for entry in entries[:limit]
        ],
        next=f"{last_cursor.time}~{last_cursor.id}~{last_cursor.mac.hex()}"
        if last_cursor
        else None,
    )


@router.get(
    "/history.csv", response_class=StreamingResponse, responses={200: {"content": {"text/csv": {}}}}
)
def download_history(
    context: AppContextDep, search: Annotated[HistoryFilter, Depends()]
) -> StreamingResponse:
    """Return all matching records as CSV, in local time."""

    def fetch_page(before: HistoryCursor | None) -> list[HistoryEntry]:
        with context.gallery.open_admin_session() as admin:  # a slow client holds no connection
            return admin.history.get_page(search.query._replace(before=before), HISTORY_PAGE_SIZE)

    def generate_chunks(entries: list[HistoryEntry]) -> Iterator[str]:
        # Excel needs the byte order mark to detect UTF-8.
        yield "\ufeff" + format_csv([], search.time_zone, include_header=True)
        while entries:
            yield format_csv(
                [
                    EntryShown.from_entry(
                        entry, include_probable_subject=search.includes_probable_subjects
                    )
                    for entry in entries
                ],
                search.time_zone,
            )
            entries = fetch_page(entries[-1].cursor)

    return StreamingResponse(generate_chunks(fetch_page(None)), media_type="text/csv")


def format_csv(
    entries: list[EntryShown], time_zone: tzinfo | None, *, include_header: bool = False
) -> str:
    buffer = io.StringIO()
    header = CSV_COLUMNS if include_header else None
    write_csv(buffer, header, (entry.to_csv_row(time_zone) for entry in entries))
    return buffer.getvalue()
