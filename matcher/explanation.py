"""Runs one scan through the cascade, and records each stage's result for display."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rangegate.matcher.arrays import FloatArray
from rangegate.matcher.detection import quality
from rangegate.matcher.detection.diagnostics import diagnose_scan
from rangegate.matcher.detection.face import Face
from rangegate.matcher.geometry.block_statistics import compute_region_means
from rangegate.matcher.geometry.icp import compute_radial_residuals
from rangegate.matcher.recognizer import Recognizer, check_references_exist, select_primary_face
from rangegate.matcher.results import Diagnosis, MatchResult
from rangegate.matcher.scan import Scan
from rangegate.matcher.scoring.cascade import MatchDecision, StageTrace, run_cascade
from rangegate.matcher.scoring.score_table import ScoreTable
from rangegate.matcher.scoring.thresholds import Budget
from rangegate.matcher.search.gallery import Gallery
from rangegate.matcher.templates.alignment import compute_block_residuals


class QualityLimit(NamedTuple):
    name: str
    value: float
    limit: float
    unit: str
    is_minimum: bool = False  # whether the limit is a lower bound

    @property
    def is_met(self) -> bool:
        return self.value >= self.limit if self.is_minimum else self.value <= self.limit


class ResidualDistances(NamedTuple):
    """Distances from the probe to a template, in mm. NaN where they do not overlap."""

    point_distances_mm: FloatArray
    region_rms_mm: FloatArray  # RMS over each region's blocks


@dataclass(frozen=True)
class MatchExplanation:
    scan: Scan
    face: Face | None  # the nearest
    decision: MatchDecision | None  # None for a usable face without a gallery
    score_table: ScoreTable | None  # None if no comparison was made
    stage_traces: list[StageTrace]
    timings_ms: dict[str, float]
    diagnosis: Diagnosis | None  # a misconfiguration that would explain a failure


def explain_match(
    scan: Scan,
    recognizer: Recognizer,
    clock: Callable[[], float],
    gallery: Gallery | None = None,
    budget: Budget = Budget(),  # noqa: B008 (it is immutable)
    claimed_id: int | None = None,
) -> MatchExplanation:
    """Trace `Recognizer.recognize_scan`. Call that first, or the timings include compilation."""
    stage_traces: list[StageTrace] = []
    timestamps = {"start": clock()}
    faces = recognizer.locate_faces(scan)
    timestamps["locate"] = clock()

    def record_stage(stage_trace: StageTrace) -> None:
        timestamps[stage_trace.stage.value] = clock()
        stage_traces.append(stage_trace)

    primary_face = select_primary_face(faces)
    decision, table = None, None
    if isinstance(primary_face, MatchDecision):
        decision = primary_face
    elif gallery is None:
        if not quality.meets_quality_limits(primary_face):
            decision = MatchDecision(
                MatchResult.LOW_QUALITY, "locate", hint=quality.get_capture_hint(primary_face)
            )
    elif not (decision := check_references_exist(gallery, claimed_id)):
        table = recognizer.create_score_table(primary_face, gallery)
        thresholds = budget.compute_thresholds(len(gallery), is_verification=claimed_id is not None)
        decision = run_cascade(table, thresholds, claimed_id, trace=record_stage)
    durations_ms = 1000 * np.diff(list(timestamps.values()))
    timings_ms = dict(zip(list(timestamps)[1:], durations_ms.tolist(), strict=True))
    face = next(iter(faces), None)
    diagnosis = diagnose_scan(scan, face, recognizer.model)
    return MatchExplanation(
        scan=scan,
        face=face,
        decision=decision,
        score_table=table,
        stage_traces=stage_traces,
        timings_ms=timings_ms,
        diagnosis=diagnosis,
    )


def list_quality_limits(face: Face) -> list[QualityLimit]:
    """Return the limits that `meets_quality_limits` applies to `face`."""
    coverage, spacing, noise = face.quality
    return [
        QualityLimit("coverage", 100 * coverage, 100 * quality.MIN_COVERAGE, "%", is_minimum=True),
        QualityLimit(
            "hidden", 100 * face.occluded_fraction, 100 * quality.MAX_OCCLUDED_FRACTION, "%"
        ),
        QualityLimit("spacing", spacing, quality.get_max_spacing_mm(face), "mm"),
        QualityLimit("noise", noise, quality.MAX_NOISE_MM, "mm"),
    ]


def compute_residual_distances(
    table: ScoreTable, stage_traces: list[StageTrace]
) -> ResidualDistances:
    """Measure the probe against the last stage's best candidate, under the last alignment."""
    face = table.face
    registration = table.get_comparison(stage_traces[-1].result.best_id).registration
    has_local_stage = len(stage_traces) > 1
    alignment = registration.align_local() if has_local_stage else registration.align_global()
    pose = alignment.pose
    _, height, weight = compute_radial_residuals(
        face.points, registration.template.tangent_planes, pose
    )
    block_residuals = compute_block_residuals(face, registration.template, pose)
    overlap_mask = block_residuals.precision > 0
    mean_squares, counts = compute_region_means(
        table.model.shape_model.block_regions,
        block_residuals.height**2,
        overlap_mask.astype(np.float32),
    )
    return ResidualDistances(
        np.where((weight > 0) & overlap_mask[face.block_indices], np.abs(height), np.nan),
        np.where(counts > 0, np.sqrt(mean_squares), np.nan),
    )
