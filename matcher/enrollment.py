"""Builds a template from one subject's views, verifying each with the recognition cascade."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rangegate.matcher.comparators.capture_conditions import PoseBin, QualityLevel
from rangegate.matcher.detection.diagnostics import diagnose_covering, diagnose_images
from rangegate.matcher.detection.face import Face
from rangegate.matcher.detection.quality import get_capture_hint, meets_quality_limits
from rangegate.matcher.parameters import PARAMETERS
from rangegate.matcher.recognizer import Recognizer
from rangegate.matcher.scan import Channel, Scan
from rangegate.matcher.scoring.cascade import run_cascade
from rangegate.matcher.scoring.score_table import ScoreTable
from rangegate.matcher.scoring.thresholds import LOG_SAFETY_FACTOR, DecisionThresholds
from rangegate.matcher.search.gallery import Gallery
from rangegate.matcher.templates.builder import (
    assemble_template,
    compute_range_digest,
    detect_smiles,
)
from rangegate.matcher.templates.template import Template
from rangegate.matcher.workers import parallel_map

_MIN_VERIFIED_VIEW_SCORE = -math.log(PARAMETERS.view_verification_fmr)
_MIN_DISCARDED_VIEW_SCORE = -math.log(PARAMETERS.view_discard_fmr)


class EnrollmentError(ValueError):
    def __init__(self, reason: str, view_index: int | None = None) -> None:
        super().__init__(reason)
        self.view_index = view_index


class SubjectMismatchError(EnrollmentError):
    """The views do not match the existing template."""


class UnusableViewError(EnrollmentError):
    """One view shows no face well enough. The enrollment may go on without it."""


class Cohort(NamedTuple):
    """The other enrolled subjects, against whom the views' scores are normalized."""

    gallery: Gallery
    excluded_id: int | None  # the subject who is being enrolled


class LocatedViews(NamedTuple):
    faces: dict[int, Face]  # by view index
    excluded_views: dict[int, str]  # the reason, by view index


class TemplateBuildResult(NamedTuple):
    template: Template
    excluded_views: dict[int, str]  # the reason, by view index


def enroll_scans(
    scans: Sequence[Scan], recognizer: Recognizer, existing: Template | None = None
) -> Template:
    """Register and fuse `scans`, adding them to `existing` if they match it."""
    faces, _ = locate_view_faces(scans, recognizer)
    return build_template(list(faces.values()), recognizer, existing).template


def locate_view_faces(scans: Sequence[Scan], recognizer: Recognizer) -> LocatedViews:
    """Locate the face in each of `scans`. Unusable views are excluded, unless they are most."""
    if not scans:
        raise EnrollmentError("no views were given")

    def try_locate_face(view_index: int) -> Face | UnusableViewError:
        try:
            return locate_view_face(scans[view_index], recognizer, view_index)
        except UnusableViewError as error:
            return error

    results = dict(enumerate(parallel_map(try_locate_face, range(len(scans)))))
    faces = {index: face for index, face in results.items() if isinstance(face, Face)}
    errors = {index: error for index, error in results.items() if not isinstance(error, Face)}
    if len(errors) > len(faces):
        raise errors[min(errors)]
    return LocatedViews(faces, {index: str(error) for index, error in errors.items()})


def locate_view_face(scan: Scan, recognizer: Recognizer, view_index: int | None = None) -> Face:
    """Return the only face in `scan`, if it is good enough to be a reference."""
    faces = recognizer.locate_faces(scan)
    if not faces:
        raise UnusableViewError("no face was found", view_index)
    if len(faces) > 1:
        raise EnrollmentError("there is more than one face", view_index)
    [face] = faces
    if covering := diagnose_covering(face):
        raise UnusableViewError(str(covering), view_index)
    if not meets_quality_limits(face):
        hint = (get_capture_hint(face) or "closer").replace("_", " ")
        raise UnusableViewError(f"too little of the face was measured (try: {hint})", view_index)
    # A fine scan is recognized by its shape. Any other depends on its image, if it has one.
    images = list(filter(None, map(face.get_image, Channel)))
    is_fine = QualityLevel.from_noise(face.effective_noise_mm) is QualityLevel.FINE
    if images and not is_fine and not any(image.is_enrollable for image in images):
        raise UnusableViewError(str(diagnose_images(face)), view_index)
    return face


def build_template(
    faces: Sequence[Face],
    recognizer: Recognizer,
    existing: Template | None = None,
    cohort: Cohort | None = None,
) -> TemplateBuildResult:
    """Fuse `faces`. Each must verify against the unmodified `existing`, or else the other views.

    Without a `cohort`, impostors are assumed to score high, which refuses many off-axis views.
    """
    model = recognizer.model
    excluded_views = _find_duplicate_views(faces, existing)
    is_smiling = detect_smiles([face.shape_coefficients for face in faces], model)

    # Start with the neutral, frontal views, so that each view overlaps the surface fused so far.
    pending_indices = [index for index in range(len(faces)) if index not in excluded_views]
    pending_indices.sort(key=lambda index: (is_smiling[index], faces[index].off_axis_angle_deg))
    fused_faces = []
    if existing:
        template = existing
    else:
        first_index = _select_first_view(faces, pending_indices)
        pending_indices.remove(first_index)
        fused_faces.append(faces[first_index])
        template = assemble_template(fused_faces, None, model)

    # Fuse the views that verify, and retry the rest against the extended template.
    scores: dict[int, float] = {}
    while pending_indices:
        scores = _score_views(faces, pending_indices, template, recognizer, cohort)
        verified_indices = [index for index in scores if scores[index] >= _MIN_VERIFIED_VIEW_SCORE]
        if not verified_indices:
            break
        pending_indices = [index for index in pending_indices if index not in verified_indices]
        fused_faces += [faces[index] for index in verified_indices]
        template = assemble_template(fused_faces, existing, model)
        if existing:
            break  # no retry: a chain of borderline views could drift to another identity

    # Exclude an off-axis or smiling view that nearly verifies. Any other failure is an error.
    for index in pending_indices:
        is_difficult = is_smiling[index] or PoseBin.from_face(faces[index]) is not PoseBin.FACING
        if not (fused_faces and is_difficult and scores[index] >= _MIN_DISCARDED_VIEW_SCORE):
            raise _make_mismatch_error(index, is_enrolled=existing is not None)
        excluded_views[index] = "it could not be confirmed as the same person"
    return TemplateBuildResult(template, excluded_views)


def find_duplicate_enrollment(
    faces: Sequence[Face], gallery: Gallery, recognizer: Recognizer, excluded_id: int | None = None
) -> int | None:
    """Return a subject in `gallery`, other than `excluded_id`, whom `faces` show.

    One of the most frontal views must match, and the others must confirm it.
    """
    if not gallery:
        return None
    match_threshold = math.log(len(gallery) / PARAMETERS.duplicate_check_fpir) + LOG_SAFETY_FACTOR
    confirmation_threshold = -math.log(PARAMETERS.duplicate_confirmation_fmr)
    frontal_faces = sorted(faces, key=lambda face: face.off_axis_angle_deg)
    tables = [
        recognizer.create_score_table(face, gallery)
        for face in frontal_faces[: PARAMETERS.duplicate_check_view_count]
    ]

    # Verify each candidate: identification would reject a face enrolled twice as ambiguous.
    def is_verified(table: ScoreTable, subject_id: int, threshold: float) -> bool:
        return run_cascade(table, _make_thresholds(threshold), subject_id).subject_id is not None

    top_k = PARAMETERS.duplicate_check_candidate_count + 1  # one may be excluded_id
    for table in tables:
        candidate_ids = table.search_by_embedding(top_k) + table.candidate_ids[:top_k]
        for subject_id in dict.fromkeys(candidate_ids):
            if (
                subject_id != excluded_id
                and is_verified(table, subject_id, match_threshold)
                and all(is_verified(other, subject_id, confirmation_threshold) for other in tables)
            ):
                return subject_id
    return None


def _make_thresholds(accept_threshold: float) -> DecisionThresholds:
    return DecisionThresholds(
        accept_threshold=accept_threshold,
        shape_fmr=PARAMETERS.enrollment_shape_fmr,
        strict_shape_fmr=PARAMETERS.enrollment_shape_fmr,
    )


def _score_views(
    faces: Sequence[Face],
    view_indices: list[int],
    template: Template,
    recognizer: Recognizer,
    cohort: Cohort | None,
) -> dict[int, float]:
    """Verify each of `view_indices` against `template`, for its first passing score or its best."""
    gallery = Gallery(lambda _: template)
    gallery.upsert_subject(0, recognizer.build_index_features(template))
    if cohort:
        gallery.inherit_cohorts(*cohort)
    thresholds = _make_thresholds(_MIN_VERIFIED_VIEW_SCORE)
    scores = {}
    for index in view_indices:
        table = recognizer.create_score_table(faces[index], gallery)
        scores[index] = run_cascade(table, thresholds, claimed_id=0).max_accept_threshold
    return scores


def _find_duplicate_views(faces: Sequence[Face], existing: Template | None) -> dict[int, str]:
    known_digests = set(existing.scan_digests if existing else ())
    duplicate_views = {}
    for view_index, digest in enumerate(map(compute_range_digest, faces)):
        if digest in known_digests:
            duplicate_views[view_index] = "it is the same scan as an earlier one"
        known_digests.add(digest)
    return duplicate_views


def _select_first_view(faces: Sequence[Face], view_indices: list[int]) -> int:
    for view_index in view_indices:
        if faces[view_index].off_axis_angle_deg <= PARAMETERS.max_first_view_angle_deg:
            return view_index
    raise EnrollmentError("no view shows the face from the front")


def _make_mismatch_error(view_index: int, is_enrolled: bool) -> EnrollmentError:
    if is_enrolled:
        return SubjectMismatchError(
            "the face does not match the one enrolled under this name", view_index
        )
    return EnrollmentError("this view does not show the same person as the others", view_index)
