"""Group a dataset's attempts by a column of truth.csv."""

import math
from collections.abc import Sequence

import numpy as np

from rangegate.matcher.arrays import BoolArray
from rangegate.matcher.detection.face import ANCHOR_NAMES
from rangegate.reporting.evaluation.dataset import Dataset, DatasetError
from rangegate.reporting.evaluation.metrics import assign_terciles

_BLANK_LABEL = "(blank)"
_NON_CONDITION_COLUMNS = (
    "scan",
    "person",
    "enrolled",
    *(f"{anchor}_{axis}" for anchor in ANCHOR_NAMES for axis in "xyz"),
)


def select_breakdown_columns(dataset: Dataset, requested_columns: Sequence[str] = ()) -> list[str]:
    """Return `requested_columns` or, if empty, all columns that describe capture conditions."""
    columns = [name.casefold() for name in requested_columns]
    for name in columns:
        if name not in dataset.columns:
            available = ", ".join(dataset.columns) or "none"
            raise DatasetError(f"truth.csv has no column {name}; the set's columns: {available}")
    return columns or [name for name in dataset.columns if name not in _NON_CONDITION_COLUMNS]


def group_attempts(dataset: Dataset, column: str) -> dict[str, BoolArray]:
    """Return an attempt mask per value of `column`, or per tercile if it is numeric."""
    cells = [[row.get(column, "") for row in attempt.labels] for attempt in dataset.attempts]
    numbers = {
        cell: _parse_number(cell) for attempt_cells in cells for cell in attempt_cells if cell
    }
    finite_values = {value for value in numbers.values() if math.isfinite(value)}
    # Non-numeric cells in a numeric column, such as "n/a", form separate groups.
    is_numeric = len(finite_values) > max(3, len(numbers) / 2)
    labels = np.array(
        [(texts[0] or _BLANK_LABEL) if len(set(texts)) == 1 else "(mixed)" for texts in cells],
        object,
    )
    groups: dict[str, BoolArray] = {}
    ungrouped = np.ones(len(cells), np.bool_)
    values = np.array(
        [np.mean([numbers.get(cell, np.nan) for cell in attempt_cells]) for attempt_cells in cells]
    )
    if is_numeric and np.isfinite(values).any():
        ungrouped = ~np.isfinite(values)
        # Most rates are over mated attempts, so those define the tercile boundaries.
        mated = ~ungrouped & dataset.is_mated
        terciles = assign_terciles(values, values[mated if mated.any() else ~ungrouped])
        for members in (terciles == tercile for tercile in np.unique(terciles[~ungrouped])):
            groups[f"{values[members].min():zg} to {values[members].max():zg}"] = members
    return groups | {
        label: ungrouped & (labels == label) for label in sorted(set(labels[ungrouped]))
    }


def _parse_number(cell: str) -> float:
    """Parse `cell`, which may have a decimal comma. Return NaN if it is not numeric."""
    try:
        return float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return math.nan
