"""CSV output that is escaped against spreadsheet formula injection."""

import csv
import re
from collections.abc import Iterable
from typing import TextIO

# Leading apostrophes match too, so that `unescape_formula` exactly inverts `escape_formula`.
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def escape_formula(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    text = "" if value is None else str(value)
    return f"'{text}" if _FORMULA.match(text) else text


def unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def write_csv(file: TextIO, header: Iterable[str] | None, rows: Iterable[Iterable[object]]) -> None:
    if header:
        csv.writer(file).writerow(header)
    # Quoted, because some locales split on a semicolon, which could start a cell inside a name.
    csv.writer(file, quoting=csv.QUOTE_ALL).writerows(map(escape_formula, row) for row in rows)
