"""Compare a scan or a recorded frame with the gallery, and render its inspection sheet."""

import time
from typing import NamedTuple

import msgspec
from PIL import Image

from rangegate.daemon.events.reasons import Reason
from rangegate.daemon.pipeline.recording import RecordedAttempt
from rangegate.gallery.errors import RefusedError
from rangegate.gallery.index import GalleryIndex
from rangegate.gallery.repositories.models import Person
from rangegate.gallery.repositories.people import PeopleRepository
from rangegate.matcher.explanation import MatchExplanation, explain_match
from rangegate.matcher.scan import Scan
from rangegate.matcher.scoring.thresholds import Budget
from rangegate.matcher.warmup import warm_up_recognizer
from rangegate.reporting.visualization.inspection_sheet import render_inspection_sheet
from rangegate.reporting.visualization.scan_image import encode_image


class ComparisonSheet(NamedTuple):
    explanation: MatchExplanation
    candidate_names: dict[int, str]  # of the candidates, by row id
    image: Image.Image
    displayed_person: Person | None  # whose enrolled face the sheet shows


def render_comparison_sheet(
    scan: Scan,
    label: str,
    people: PeopleRepository,
    index: GalleryIndex,
    budget: Budget,
    claimed: Person | None,
    reason: str | None = None,
) -> ComparisonSheet:
    """Match `scan` against `index`, and render the result.

    `reason` is the daemon's, which includes the access rules. If None, the matcher's is shown.
    """
    row_id = claimed.row_id if claimed else None
    explanation = index.search(
        lambda gallery: explain_match(
            scan,
            index.recognizer,
            time.perf_counter,
            None if reason == Reason.ERROR else gallery,
            budget,
            row_id,
        )
    )
    candidates = {
        row_id: _get_candidate(people, row_id)
        for trace in explanation.stage_traces
        for row_id in trace.result.top_subject_ids
    }
    names = {row_id: person.name for row_id, person in candidates.items()}
    displayed_person = (
        candidates[explanation.stage_traces[-1].result.best_id]
        if explanation.stage_traces
        else None
    )
    context = f"{len(index.gallery):,} enrolled, false-accept budget {budget.target_fpir:g}"
    if claimed:
        context = f"against a claim, false-accept budget {budget.target_fmr:g}"
    reason = reason or (explanation.decision.reason if explanation.decision else None)
    return ComparisonSheet(
        explanation,
        names,
        render_inspection_sheet(explanation, label, context, reason, names),
        displayed_person,
    )


def render_recorded_frame(
    frame: bytes,
    claimed: Person | None,
    people: PeopleRepository,
    index: GalleryIndex,
    budget: Budget,
) -> tuple[bytes, Person | None]:
    """Return a PNG of `frame`, and the person whose reference it shows.

    The current gallery is used, so the decision may differ from the recorded one.
    """
    recorded = msgspec.msgpack.decode(frame, type=RecordedAttempt)
    scan = recorded.to_frame().scan
    assert isinstance(scan, Scan)
    warm_up_recognizer(index.recognizer)  # excludes loading time from the timings
    label = f"recorded {recorded.time[:16].replace('T', ' ')} UTC as {recorded.reason}"
    sheet = render_comparison_sheet(scan, label, people, index, budget, claimed)
    return encode_image(sheet.image, ".png"), sheet.displayed_person


def _get_candidate(people: PeopleRepository, row_id: int) -> Person:
    if (person := people.find_by_row_id(row_id)) is None:
        raise RefusedError("a candidate was removed meanwhile; try again")
    return person
