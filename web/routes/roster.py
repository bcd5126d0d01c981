"""Imports a personnel system's CSV file, and exports the roster."""

import hashlib
import io
from typing import Annotated

from fastapi import APIRouter, Form, Response, UploadFile
from pydantic import BaseModel, Field, Json

from rangegate.gallery.access.rule_parser import DateOrder
from rangegate.gallery.errors import RefusedError
from rangegate.gallery.repositories.models import Person
from rangegate.gallery.roster.csv_file import ColumnMapping, export_roster, read_roster
from rangegate.gallery.roster.planner import ImportOptions, ImportPlan, RowError
from rangegate.web.routes.dependencies import AppContextDep, ReceptionOperator
from rangegate.web.schemas import BoundedText, Changed, StrictRequest

router = APIRouter(prefix="/roster")


class Mapping(StrictRequest):
    columns: tuple[tuple[BoundedText, BoundedText], ...] = Field(
        default=(), description="Heading, and column."
    )
    values: tuple[tuple[BoundedText, BoundedText, BoundedText], ...] = Field(
        default=(), description="Column, cell, meaning."
    )
    ignore: tuple[BoundedText, ...] = ()
    skip: tuple[int, ...] = Field(default=(), description="The numbers of rows to leave out.")
    matches: dict[int, BoundedText] = Field(
        default={}, description="By row number, the id of the person whom it means, or `new`."
    )


class Import(StrictRequest):
    file: UploadFile
    mapping: Json[Mapping] | None = None
    add: bool = Field(False, description="Add people who are not known.")
    enable: bool = Field(False, description="Let `yes` under `enabled` lift a suspension.")
    dates: DateOrder | None = None
    encoding: BoundedText = "utf-8"
    dry_run: bool = False
    previewed: BoundedText | None = Field(
        None, description="A dry run's `digest`: apply exactly those changes, or none."
    )


class ColumnRead(BaseModel):
    heading: str
    target: str | None
    values: list[str] = Field(description="Its distinct cells, or a few if they cannot be mapped.")


class ChangeShown(BaseModel):
    row: int
    person: str
    person_id: str | None = Field(description="Null for a new person.")
    name_in_file: str | None = Field(description="If the row has another name for them.")
    new: bool
    rules: dict[str, tuple[str | None, str | None]] = Field(description="Old and new values.")
    widened: list[str] = Field(description="The rules that give an existing person more access.")


class MatchCandidate(BaseModel):
    id: str
    name: str
    staff_number: str | None


class RowFault(BaseModel):
    code: str
    cause: str = Field(description="The text, without the advice for the command line.")


class RowProblem(BaseModel):
    row: int
    message: str
    faults: list[RowFault] = Field(description="The parts of `message`, in order.")
    candidates: list[MatchCandidate] | None = Field(
        description="Not null if `matches` can resolve it, with one of these or with `new`."
    )


class Imported(Changed):
    columns: list[ColumnRead]
    changes: list[ChangeShown] = Field(description="Only in a dry run.")
    changed: int
    unchanged: int
    unknown_leavers: list[str] = Field(description="They match nobody here.")
    kept_disabled: list[str] = Field(description="Whom the file would enable, given `enable`.")
    summary_rows: list[int] = Field(description="Totals and footers, which are skipped.")
    problems: list[str]
    row_problems: list[RowProblem] = Field(description="The same in parts, only in a dry run.")
    digest: str


@router.get("", response_class=Response, responses={200: {"content": {"text/csv": {}}}})
def download_roster(context: AppContextDep, _: ReceptionOperator) -> Response:
    buffer = io.StringIO()
    with context.gallery.open_admin_session() as admin:
        export_roster(admin.people(), buffer)
    return Response(buffer.getvalue(), media_type="text/csv")


@router.post("")
def import_roster(
    context: AppContextDep,
    operator: ReceptionOperator,
    body: Annotated[Import, Form(media_type="multipart/form-data")],
) -> Imported:
    """Import a CSV file. Rows with errors are skipped, but a leaver is always disabled."""
    mapping = body.mapping or Mapping()
    column_mapping = ColumnMapping(mapping.columns, mapping.values)
    roster = read_roster(body.file.file, body.encoding, mapping.ignore, column_mapping)
    options = ImportOptions(
        dates=body.dates,
        add=body.add,
        enable=body.enable,
        skipped_rows=mapping.skip,
        matches=mapping.matches,
    )
    with context.gallery.open_admin_session(operator.name) as admin:
        plan = admin.plan_roster(
            roster if body.dry_run else roster.raise_for_header_errors(), options
        )
        changes = _describe_changes(plan)
        digest = hashlib.sha256(
            repr([change.model_dump() for change in changes]).encode()
        ).hexdigest()
        if body.previewed not in (None, digest):
            raise RefusedError("people have changed since the preview; look at it again")
        if body.dry_run:
            changed_count = len(plan.preview)
            unchanged_count = plan.unchanged_count
            problems = plan.error_messages
        else:
            changed_count, unchanged_count, problems = admin.apply_roster(plan)
        return Imported(
            columns=[
                ColumnRead(heading=heading, target=target, values=list(values))
                for heading, target, values in roster.columns
            ],
            changes=changes if body.dry_run else [],
            changed=changed_count,
            unchanged=unchanged_count,
            unknown_leavers=plan.unknown_leavers,
            kept_disabled=[person.name for person in plan.kept_disabled],
            summary_rows=plan.summary_rows,
            problems=problems,
            row_problems=_describe_problems(plan.row_errors) if body.dry_run else [],
            digest=digest,
            doors_behind={} if body.dry_run else admin.doors_behind(),
        )


def _describe_changes(plan: ImportPlan) -> list[ChangeShown]:
    return [
        ChangeShown(
            row=change.row_number,
            person=change.person.name,
            person_id=None if change.is_new else change.person.id,
            name_in_file=change.name_in_file,
            new=change.is_new,
            widened=change.widened_rules,
            rules={
                rule: (_format_value(old), _format_value(new))
                for rule, (old, new) in change.differences.items()
            },
        )
        for change in plan.preview
    ]


def _describe_problems(problems: list[RowError]) -> list[RowProblem]:
    def describe_candidate(person: Person) -> MatchCandidate:
        return MatchCandidate(
            id=person.id, name=person.name, staff_number=person.rules.staff_number
        )

    return [
        RowProblem(
            row=problem.row_number,
            message=problem.message,
            faults=[RowFault(code=code, cause=cause) for code, cause, _ in problem.list_faults()],
            candidates=None
            if problem.candidates is None
            else list(map(describe_candidate, problem.candidates)),
        )
        for problem in sorted(problems, key=lambda problem: problem.row_number)
    ]


def _format_value(value: object) -> str | None:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return None if value is None else str(value)
