"""Reads and writes rosters: CSV files of people and their access rules."""

import csv
import difflib
import io
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import BinaryIO, NamedTuple, TextIO

from rangegate.common.errors import ErrorCode
from rangegate.common.spreadsheet import unescape_formula, write_csv
from rangegate.gallery.access.rule_parser import RULE_FIELDS, format_rules, parse_boolean
from rangegate.gallery.errors import RefusedError, ValidationError
from rangegate.gallery.names import split_name_words
from rangegate.gallery.repositories.models import Person

# A row that gives every rule is about 200 bytes, and a gallery holds up to 100,000 people.
MAX_ROSTER_BYTES = 32 << 20
MAX_ROWS = 200_000
MAX_LINES = 2**20 + 1  # empty ones included: a whole Excel sheet
MAX_COLUMNS = 2**14  # Excel's limit
MAX_TITLE_ROWS = 50
# Distinct values per column that are collected for display to the operator.
MAX_SAMPLE_VALUES = 12
MAX_MAPPABLE_VALUES = 2000

ROSTER_COLUMNS = ("person", *RULE_FIELDS, "person_id")
NAME_PART_COLUMNS = ("first_name", "middle_name", "last_name")  # in joining order
IDENTIFYING_COLUMNS = ("person", "person_id", *NAME_PART_COLUMNS)
# `leaver` is the opposite of `enabled`, except that its `no` never enables a person.
TARGET_COLUMNS = (*ROSTER_COLUMNS, *NAME_PART_COLUMNS, "leaver")
_MAPPABLE_TARGETS = ("leaver", "enabled", "group", "checkpoints", "schedule")
_KEY_TARGETS = {*IDENTIFYING_COLUMNS, "staff_number"}
_TARGETS_BY_HEADING = {column.replace("_", ""): column for column in TARGET_COLUMNS}
_TARGETS_BY_HEADING |= {"name": "person", "fullname": "person", "active": "enabled"}
_TARGETS_BY_HEADING |= dict.fromkeys(("givenname", "forename"), "first_name")
_TARGETS_BY_HEADING |= dict.fromkeys(("surname", "familyname"), "last_name")
_TARGETS_BY_HEADING |= dict.fromkeys(("cardnumber", "cardno"), "card")
_TARGETS_BY_HEADING |= dict.fromkeys(
    ("employeeid", "employeenumber", "staffid", "staffno"), "staff_number"
)


class ColumnMapping(NamedTuple):
    """Case-insensitive overrides for the headings and values of an HR system's export."""

    columns: Sequence[tuple[str, str]] = ()  # (heading, one of TARGET_COLUMNS)
    values: Sequence[tuple[str, str, str]] = ()  # (target, cell value, replacement)


class RosterColumn(NamedTuple):
    heading: str
    target: str | None  # None if it is skipped
    values: dict[str, None]  # its distinct cells in order, or a sample if they cannot be mapped


class RosterRow(NamedTuple):
    number: int  # as the spreadsheet shows it
    cells: dict[str, str]  # by target column
    layout_error: str | None  # set if the cells may be misaligned with the headings
    first_cell: str  # the first that is not empty, even in a column that is skipped

    @property
    def name(self) -> str:
        return self.cells.get("person", "")

    @property
    def staff_number(self) -> str | None:
        number = self.cells.get("staff_number", "")
        return None if number.lower() in ("", "none") else number

    @property
    def is_disable_request(self) -> bool:
        return parse_boolean(self.cells.get("enabled", "")) is False


class Roster(NamedTuple):
    columns: list[RosterColumn]
    rows: list[RosterRow]
    header_errors: list[tuple[int, str]]  # (row number of the header, message)

    def raise_for_header_errors(self) -> Roster:
        """Raise RefusedError if the header has errors. An unread column may hold a restriction."""
        if self.header_errors:
            raise RefusedError("; ".join(error for _, error in self.header_errors))
        return self


def export_roster(people: Iterable[Person], file: TextIO) -> None:
    """Write `people` to `file`. An unset rule is `none`, since an empty cell changes nothing."""
    file.write("\ufeff")  # without a byte order mark, Excel corrupts non-ASCII names
    rows = ([person.name, *format_rules(person.rules).values(), person.id] for person in people)
    write_csv(
        file, ROSTER_COLUMNS, (["none" if cell is None else cell for cell in row] for row in rows)
    )


def read_roster(
    file: BinaryIO,
    encoding: str = "utf-8",
    ignore: Collection[str] = (),
    column_mapping: ColumnMapping = ColumnMapping(),  # noqa: B008 (it is immutable)
) -> Roster:
    """Parse the CSV `file`, skipping the columns whose headings are in `ignore`."""
    mapped_targets = [target for _, target in column_mapping.columns]
    mapped_targets += [target for target, _, _ in column_mapping.values]
    for target in mapped_targets:
        if target not in TARGET_COLUMNS:
            raise ValidationError(f"'{target}' is none of {', '.join(TARGET_COLUMNS)}")
    text = _read_text(file, encoding)
    if max(text.count("\n"), text.count("\r")) > MAX_LINES:
        raise RefusedError(f"the file has over {MAX_LINES:,} lines")
    column_overrides: dict[str, str | None] = {
        _normalize_heading(heading): target for heading, target in column_mapping.columns
    }
    column_overrides |= dict.fromkeys(map(_normalize_heading, ignore))
    value_overrides = {
        (target, cell.strip().casefold()): value for target, cell, value in column_mapping.values
    }
    try:
        delimiter, header_row_number, headings = _find_header(text, column_overrides)
        targets, errors = _map_headings(headings, column_overrides)
        errors += [
            f"there is no column '{heading}'"
            for heading, _ in column_mapping.columns
            if _normalize_heading(heading) not in map(_normalize_heading, headings)
        ]
        columns = [
            RosterColumn(heading, target, values={})
            for heading, target in zip(headings, targets, strict=False)
        ]
        # A name's parts are joined in the order in which they were mapped.
        column_order = sorted(
            range(len(columns)),
            key=lambda index: _get_mapping_index(headings[index], column_overrides),
        )
        rows: list[RosterRow] = []
        numbered_rows = enumerate(_create_reader(text, delimiter), 1)
        for row_number, cells in islice(numbered_rows, header_row_number, None):
            if len(cells) > MAX_COLUMNS or len(rows) > MAX_ROWS:
                raise RefusedError(
                    f"the file has over {MAX_ROWS:,} rows or {MAX_COLUMNS:,} columns"
                )
            if "".join(cells).strip() and cells != headings:
                stripped_cells = [cell.strip() for cell in cells]
                row = _parse_row(row_number, stripped_cells, columns, column_order, value_overrides)
                rows.append(row)
    except csv.Error as error:
        raise RefusedError(f"the file is not valid CSV ({error}); check its quotes") from error
    return Roster(columns, rows, [(header_row_number, message) for message in errors])


def _parse_row(
    row_number: int,
    cells: list[str],
    columns: list[RosterColumn],
    column_order: list[int],
    value_overrides: dict[tuple[str, str], str],
) -> RosterRow:
    layout_error = None
    cells_by_target: dict[str, str] = {}
    unlabeled_cells = [
        cell for column, cell in zip(columns, cells, strict=False) if column.target == ""
    ]
    if len(cells) < len(columns):
        layout_error = f"it has {len(cells)} cells for {len(columns)} headings; add the empty ones"
    elif extra_cell := next(filter(None, [*unlabeled_cells, *cells[len(columns) :]]), None):
        layout_error = f"'{extra_cell[:80]}' is under no heading; quote cells that hold commas"
    for index in column_order:
        if index < len(cells):
            _, target, distinct_values = columns[index]
            cell = unescape_formula(cells[index])
            limit = MAX_MAPPABLE_VALUES if target in _MAPPABLE_TARGETS else MAX_SAMPLE_VALUES
            if cell and len(distinct_values) < limit:
                distinct_values[cell] = None
            if target:
                cell = value_overrides.get((target, cell.casefold()), cell)
                if target in cells_by_target:
                    cell = f"{cells_by_target[target]} {cell}".strip()
                cells_by_target[target] = cell
    cells_by_target["person"] = _join_name(cells_by_target)
    # An invalid `leaver` cell is retained, so that it is reported with the row's other errors.
    if (is_leaver := _parse_leaver(cells_by_target.get("leaver") or "no")) is not None:
        cells_by_target.pop("leaver", None)
        if is_leaver:
            cells_by_target["enabled"] = "no"
    return RosterRow(
        row_number, cells_by_target, layout_error, first_cell=next(filter(None, cells))
    )


def _join_name(cells: dict[str, str]) -> str:
    """Return the cell `person`, completed by the NAME_PART_COLUMNS that it does not contain."""
    name = cells.get("person", "")
    first, middle, last = (cells.get(part, "") for part in NAME_PART_COLUMNS)
    if name and (first or last):
        words = split_name_words(name)
        first, last = ("" if split_name_words(part) <= words else part for part in (first, last))
        middle = middle if first or last else ""
    parts = (first, name, middle, last) if last else (first, middle, name)
    return " ".join(filter(None, parts))


def _parse_leaver(cell: str) -> bool | None:
    """Parse a `leaver` cell. Status words have the inverse of their value under `enabled`."""
    is_status_word = cell.lower() in ("leaver", "active", "inactive", "enabled", "disabled")
    return None if (answer := parse_boolean(cell)) is None else answer != is_status_word


def _get_mapping_index(heading: str, column_overrides: dict[str, str | None]) -> int:
    normalized = _normalize_heading(heading)
    return list(column_overrides).index(normalized) if normalized in column_overrides else 0


def _read_text(file: BinaryIO, encoding: str) -> str:
    data = file.read(MAX_ROSTER_BYTES + 1)
    if len(data) > MAX_ROSTER_BYTES:
        raise RefusedError(f"the file is larger than {MAX_ROSTER_BYTES >> 20} MB")
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except LookupError:
        raise RefusedError(f"there is no encoding called {encoding}") from None
    except UnicodeDecodeError as error:
        row_number = len(data[: error.start + 1].splitlines())
        excerpt = data.splitlines()[row_number - 1][:80].decode("ascii", "backslashreplace")
        raise RefusedError(
            f"row {row_number}: '{excerpt}' is not {encoding.upper()}; save the file as CSV UTF-8",
            code=ErrorCode.WRONG_ENCODING,
            advice=", or name its encoding, as in --encoding cp1252 or --encoding utf-16",
        ) from None


def _create_reader(text: str, delimiter: str, *, strict: bool = True) -> Iterator[list[str]]:
    lines = io.StringIO(text, newline="")
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)


def _find_header(text: str, column_overrides: dict[str, str | None]) -> tuple[str, int, list[str]]:
    """Return the delimiter, number and cells of the first row with an identifying column.

    If there is none, return the first of the widest rows, so that its headings can be mapped.
    """
    candidates = []
    for delimiter in ",;\t|":
        first_rows = islice(
            _create_reader(text[: 1 << 16], delimiter, strict=False), MAX_TITLE_ROWS
        )
        for row_number, cells in enumerate(first_rows, 1):
            headings = map(_normalize_heading, cells)
            targets = {
                column_overrides.get(heading) or _TARGETS_BY_HEADING.get(heading)
                for heading in headings
            } - {None}
            width = sum(map(bool, cells))
            if width > 1:
                if targets & _KEY_TARGETS:
                    penalty = 1.0 if len(targets) == 1 else 0.0
                else:
                    penalty = 2 + 1 / width
                candidates.append((penalty, row_number, delimiter, cells))
    if not candidates:
        raise RefusedError(f"no header row; it needs person, and any of {', '.join(RULE_FIELDS)}")
    _, row_number, delimiter, cells = min(candidates)
    return delimiter, row_number, cells


def _map_headings(
    headings: list[str], column_overrides: dict[str, str | None]
) -> tuple[list[str | None], list[str]]:
    """Return the target of each of `headings`, and the error messages.

    The target is None for a skipped column, and "" for a column without a heading.
    """
    targets: list[str | None] = []
    errors = []
    for heading in headings:
        normalized = _normalize_heading(heading)
        target = column_overrides.get(normalized, _TARGETS_BY_HEADING.get(normalized, ""))
        is_name_part = target == "person" and normalized in column_overrides
        if target == "" and heading.strip():
            suggestions = difflib.get_close_matches(heading.lower(), ROSTER_COLUMNS, 1)
            advice = (
                f"rename it to {suggestions[0]}"
                if suggestions
                else f"give --column '{heading}=COLUMN'"
            )
            errors.append(f"unknown column '{heading}'; {advice}, or give --ignore '{heading}'")
            target = None
        elif target and target in targets and not is_name_part:
            errors.append(f"two columns give the {target}; drop or --ignore '{heading}'")
            target = None
        targets.append(target)
    if _KEY_TARGETS.isdisjoint(targets):
        errors.insert(0, "no header row has a column for the person or their staff_number")
    while targets[-1] == "":  # a separator at the end of the header
        targets.pop()
    return targets, errors


def _normalize_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())
