"""Enroll a dataset's subjects, and run every attempt through one or more methods."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rangegate.common.process_pool import map_in_processes
from rangegate.drivers.file_settings import DEFAULT_FILE_SETTINGS, FileSettings
from rangegate.drivers.formats import read_view
from rangegate.drivers.protocol import UnreadableScanError
from rangegate.matcher.arrays import BoolArray, DoubleArray
from rangegate.matcher.detection.face import Face
from rangegate.matcher.enrollment import EnrollmentError, enroll_scans
from rangegate.matcher.recognizer import Recognizer, select_primary_face
from rangegate.matcher.scan import Scan
from rangegate.matcher.templates.template import Template
from rangegate.reporting.evaluation.dataset import Dataset, DatasetError
from rangegate.reporting.evaluation.memory_gallery import EnrollmentRecord, build_gallery
from rangegate.reporting.evaluation.methods import MatchFunction, MethodResult, make_failure_result


@dataclass(frozen=True)
class TrialResults:
    """One method's results with the ground truth. Each array has one row per attempt."""

    dataset: Dataset
    gallery_names: list[str]  # by gallery index
    enrollment_failures: dict[str, str]  # error message by subject name
    results: list[MethodResult]

    @cached_property
    def is_mated(self) -> BoolArray:
        return self.dataset.is_mated

    @cached_property
    def mate_mask(self) -> BoolArray:
        """Attempts x gallery: whether the probe and the reference are mated."""
        subject_names = [attempt.person for attempt in self.dataset.attempts]
        return np.asarray(np.array(subject_names)[:, None] == np.array(self.gallery_names))

    @cached_property
    def ranks(self) -> DoubleArray:
        mate_indices = (
            np.flatnonzero(is_mate[result.ranking])
            for is_mate, result in zip(self.mate_mask, self.results, strict=True)
        )
        return np.array(
            [indices[0] + 1 if len(indices) else np.inf for indices in mate_indices], np.float64
        )

    @cached_property
    def is_detected(self) -> BoolArray:
        return np.array([bool(result.ranking) for result in self.results])

    @cached_property
    def is_acquired(self) -> BoolArray:
        return np.array(
            [bool(result.ranking) and result.reason != "low_quality" for result in self.results]
        )

    @cached_property
    def is_true_accept(self) -> BoolArray:
        """Mask of the attempts accepted as the correct subject."""
        return self._is_mate([result.accepted_index for result in self.results])

    @cached_property
    def is_misidentified(self) -> BoolArray:
        """Mask of the attempts accepted as a different subject."""
        return np.logical_and(
            [result.accepted_index is not None for result in self.results], ~self.is_true_accept
        )

    @cached_property
    def is_rank1_correct(self) -> BoolArray:
        """Mask of the attempts whose top candidate is the mate."""
        return self._is_mate([result.top_candidate_index for result in self.results])

    @cached_property
    def scores(self) -> DoubleArray:
        return np.array([result.score for result in self.results])

    @cached_property
    def verification_scores(self) -> DoubleArray:
        return np.array([result.verification_scores for result in self.results])

    @cached_property
    def verified_mask(self) -> BoolArray:
        return np.array([result.verified_mask for result in self.results])

    def _is_mate(self, gallery_indices: list[int | None]) -> BoolArray:
        return np.array(
            [
                index is not None and self.mate_mask[row, index]
                for row, index in enumerate(gallery_indices)
            ]
        )


class EvaluationRun(NamedTuple):
    trials_by_method: dict[str, TrialResults]
    read_errors: list[str]  # one message per unreadable scan


def run_evaluation(
    dataset: Dataset,
    methods: MatchFunction,
    recognizer: Recognizer,
    *,
    color: bool = True,
    file_settings: FileSettings = DEFAULT_FILE_SETTINGS,
) -> EvaluationRun:
    subject_names = list(dataset.enrollment_paths)
    enrollments = map_in_processes(
        lambda index: _enroll_subject(
            dataset, subject_names[index], recognizer, color, file_settings
        ),
        len(subject_names),
        "Enrolling",
    )
    outcomes = dict(zip(dataset.enrollment_paths, enrollments, strict=True))
    enrolled = {
        name: outcome for name, outcome in outcomes.items() if isinstance(outcome, EnrollmentRecord)
    }
    enrollment_failures = {
        name: str(outcome) for name, outcome in outcomes.items() if name not in enrolled
    }
    read_errors = [
        str(outcome) for outcome in enrollments if isinstance(outcome, UnreadableScanError)
    ]
    if not enrolled:
        raise DatasetError(f"nobody in {dataset.name} could be enrolled: {enrollments[0]}")
    gallery = build_gallery(enumerate(enrolled.values()))

    def match_attempt(
        attempt_index: int,
    ) -> tuple[dict[str, MethodResult] | MethodResult, list[str]]:
        faces, errors, last_failure = [], [], ("unreadable", "read")
        for path in dataset.attempts[attempt_index].scan_paths:
            try:
                detection = select_primary_face(
                    recognizer.locate_faces(_read_scans(dataset, path, color, file_settings)[0])
                )
            except UnreadableScanError as error:
                errors.append(str(error))
                continue
            if isinstance(detection, Face):
                faces.append(detection)
            else:
                last_failure = detection.reason, detection.stage
        if not faces:
            return make_failure_result(*last_failure, len(gallery)), errors
        return methods(faces, gallery, recognizer), errors

    attempt_outcomes = map_in_processes(match_attempt, len(dataset.attempts), "Matching")
    read_errors += [message for _, errors in attempt_outcomes for message in errors]
    results = [result for result, _ in attempt_outcomes]
    first_results = next((outcome for outcome in results if isinstance(outcome, dict)), None)
    if first_results is None:
        raise DatasetError(f"no probe in {dataset.name} shows a face")
    trials = {}
    for name in first_results:
        method_results = [
            outcome[name] if isinstance(outcome, dict) else outcome for outcome in results
        ]
        trials[name] = TrialResults(dataset, list(enrolled), enrollment_failures, method_results)
    return EvaluationRun(trials, read_errors)


def _read_scans(
    dataset: Dataset, path: str, color: bool, file_settings: FileSettings, all_views: bool = False
) -> list[Scan]:
    if path in dataset.captures:
        scans = [dataset.captures[path]]
    else:
        try:
            view = read_view(path, file_settings)
        except UnreadableScanError as error:
            raise UnreadableScanError(f"{path}: {error}") from error
        scans = view.render_all_views() if all_views else [view.scan]
    return scans if color else [scan.with_color(None) for scan in scans]


def _enroll_subject(
    dataset: Dataset, name: str, recognizer: Recognizer, color: bool, file_settings: FileSettings
) -> EnrollmentRecord | Exception:
    if name in dataset.templates:
        return EnrollmentRecord.from_template(
            Template.from_bytes(dataset.templates[name]), recognizer
        )
    try:
        views = (
            _read_scans(dataset, path, color, file_settings, all_views=True)
            for path in dataset.enrollment_paths[name]
        )
        template = enroll_scans([scan for view in views for scan in view], recognizer)
    except (UnreadableScanError, EnrollmentError) as error:
        return error
    return EnrollmentRecord.from_template(template, recognizer)
