"""Read a labeled dataset from a directory or from walk test recordings.

A dataset directory holds enroll/PERSON, probe/PERSON and an optional truth.csv.
"""

import csv
import io
import os
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from rangegate.daemon.events.reasons import Reason
from rangegate.daemon.pipeline.recording import RecordedAttempt
from rangegate.drivers.formats import find_scans
from rangegate.gallery.sqlite.store import Store
from rangegate.matcher.arrays import BoolArray
from rangegate.matcher.scan import Scan

Labels = dict[str, str]


class DatasetError(ValueError):
    """The dataset is malformed or cannot be evaluated."""


class Attempt(NamedTuple):
    """One recognition attempt: a single scan, or the scans of a multi-frame attempt."""

    person: str
    scan_paths: tuple[str, ...]
    labels: tuple[Labels, ...]  # each scan's row of truth.csv


@dataclass(frozen=True)
class Dataset:
    name: str  # for display
    enrollment_paths: dict[str, list[str]]
    attempts: list[Attempt]
    columns: list[str]
    # A walk test has no files. Templates are keyed by person, and captures by scan name.
    templates: dict[str, bytes] = field(default_factory=dict)
    captures: dict[str, Scan] = field(default_factory=dict)

    @property
    def is_mated(self) -> BoolArray:
        """Mask of the attempts whose subject has enrollment data, even if enrollment fails."""
        return np.array([attempt.person in self.enrollment_paths for attempt in self.attempts])


def read_dataset(directory: Path, frames_per_attempt: int = 1) -> Dataset:
    """Read `directory`, grouping `frames_per_attempt` consecutive probes into each attempt."""
    enrollment_paths, probe_paths = (
        _find_scans_by_person(directory / "enroll"),
        _find_scans_by_person(directory / "probe"),
    )
    ground_truth = (
        read_ground_truth(directory / "truth.csv") if (directory / "truth.csv").exists() else {}
    )
    rows = {
        scan: ground_truth.get(_normalize_path(os.path.relpath(scan, directory)), {})
        for scan_paths in probe_paths.values()
        for scan in scan_paths
    }
    if ground_truth and not any(rows.values()):
        raise DatasetError(
            f"truth.csv names no probe; its scan column needs paths from {directory}"
        )
    attempts = []
    for person, scan_paths in probe_paths.items():
        if len(scan_paths) % frames_per_attempt:
            raise DatasetError(
                f"{person} has {len(scan_paths)} probes,"
                f" so approaches of {frames_per_attempt} would mix people"
            )
        for start in range(0, len(scan_paths), frames_per_attempt):
            group = tuple(scan_paths[start : start + frames_per_attempt])
            attempts.append(Attempt(person, group, tuple(rows[scan] for scan in group)))
    return Dataset(
        directory.resolve().name,
        enrollment_paths,
        attempts,
        list(next(iter(ground_truth.values()), {})),
    )


def read_ground_truth(path: Path) -> dict[str, Labels]:
    """Return each scan's case-folded row of the comma-, semicolon- or tab-delimited `path`."""
    try:
        text = path.read_text("utf-8-sig").casefold()
        for delimiter in ",;\t":
            lines = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            rows = [[cell.strip() for cell in line] for line in lines]
            for row_index, row in enumerate(rows):
                if "scan" in row:
                    return _index_rows_by_scan(row, rows[row_index + 1 :], row_index + 2)
    except UnicodeDecodeError as error:
        raise DatasetError(f"{path} is not UTF-8; save it as CSV UTF-8") from error
    except (OSError, csv.Error, DatasetError) as error:
        raise DatasetError(f"{path}: {error}") from error
    raise DatasetError(f"{path} has no column named scan")


def _index_rows_by_scan(
    header: list[str], rows: list[list[str]], first_row_number: int
) -> dict[str, Labels]:
    names = [name for name in header if name]
    if len(set(names)) < len(names):
        raise DatasetError("two columns have the same name")
    ground_truth: dict[str, Labels] = {}
    for row_number, row in enumerate(rows, first_row_number):
        if any(row[len(header) :]):
            raise DatasetError(f"row {row_number} has more cells than the header")
        cells = dict(zip(header, row, strict=False))
        labels = {name: cells.get(name, "") for name in names}
        if (
            labels["scan"]
            and ground_truth.setdefault(_normalize_path(labels["scan"]), labels) != labels
        ):
            raise DatasetError(f"row {row_number} contradicts an earlier row for {labels['scan']}")
    return ground_truth


def _normalize_path(path: str) -> str:
    return os.path.normpath(unicodedata.normalize("NFC", path.casefold().replace("\\", "/")))


def _find_scans_by_person(directory: Path) -> dict[str, list[str]]:
    paths_by_person: dict[str, list[str]] = {}
    for scan in find_scans(str(directory)):
        person, *subpath = Path(scan).relative_to(directory).parts or [""]
        if not subpath:
            raise DatasetError(f"{scan} is not in a person's folder")
        name = os.fsencode(person).decode(errors="backslashreplace").strip()
        paths_by_person.setdefault(unicodedata.normalize("NFC", name), []).append(scan)
    if not paths_by_person:
        raise DatasetError(
            f"no scans in {directory}; a set has enroll/PERSON and probe/PERSON folders"
        )
    return paths_by_person


def read_walk_tests(store: Store) -> Dataset:
    """Decrypt the walk test recordings in `store` into an in-memory dataset.

    The gallery consists of the test subjects and their top candidates.
    """
    dataset = Dataset("the walk test", {}, [], [])
    for recording in store.recordings.list_recordings():
        if recording.reason != Reason.WALK_TEST:
            continue
        recorded = msgspec.msgpack.decode(
            store.recordings.read_last_frame(recording.id), type=RecordedAttempt
        )
        if recorded.test_subject is None:  # an ordinary recording, of a rejected attempt
            continue
        names: dict[int | str, str] = {}
        for row_id, person_id in store.recordings.get_person_ids(recording.id).items():
            if person := store.people.find_by_id(person_id):
                label = names[row_id] = store.people.describe_person(person)
                dataset.enrollment_paths[label] = []
                if template := store.people.templates.try_read_template(person):
                    dataset.templates[label] = template
        test_subject = names.get(
            recorded.test_subject, f"{str(recorded.test_subject).casefold()} (stranger)"
        )
        name, scan = f"recording {recording.id}", recorded.to_frame().scan
        assert isinstance(scan, Scan)
        dataset.captures[name] = scan
        dataset.attempts.append(Attempt(test_subject, (name,), ({},)))
    if not dataset.attempts:
        raise DatasetError("no walk test has been made here, or its captures have expired")
    return dataset
