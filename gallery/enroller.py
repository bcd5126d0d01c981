"""Builds a template from views of a face, and checks it for duplicate enrollment."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
import structlog

from rangegate.common.errors import ErrorCode
from rangegate.drivers.file_settings import FileSettings
from rangegate.drivers.formats import expand_scan_paths, read_view
from rangegate.drivers.protocol import UnreadableScanError
from rangegate.gallery.enrollment import PendingEnrollment, PendingTemplate, get_template_version
from rangegate.gallery.errors import RefusedError
from rangegate.gallery.index import GalleryIndex, compute_index_features
from rangegate.gallery.repositories.models import Person
from rangegate.gallery.repositories.people import PeopleRepository
from rangegate.matcher.detection.diagnostics import diagnose_scan
from rangegate.matcher.detection.face import Face
from rangegate.matcher.enrollment import (
    Cohort,
    EnrollmentError,
    LocatedViews,
    SubjectMismatchError,
    build_template,
    find_duplicate_enrollment,
    locate_view_faces,
)
from rangegate.matcher.scan import Scan
from rangegate.matcher.templates.template import Template

MAX_SCANS = 64

log = structlog.get_logger()


class Enroller:
    """Builds templates without storing them. The index stays in memory between enrollments."""

    def __init__(self, people: PeopleRepository, index: GalleryIndex) -> None:
        self._people = people
        self._index = index
        self.recognizer = index.recognizer

    def build_from_files(
        self, enrollment: PendingEnrollment, scans: Sequence[str | Path], files: FileSettings
    ) -> PendingTemplate:
        """Build a template from the usable views in `scans`. A mesh has several views."""
        paths = expand_scan_paths([str(scan) for scan in scans])
        if not 0 < len(paths) <= MAX_SCANS:
            raise RefusedError(f"{len(paths)} scans found; give from 1 to {MAX_SCANS}")
        views = [(path, scan) for path in paths for scan in _read_views(path, files)]
        labels = [path for path, _ in views]
        with _annotate_view_errors(labels):
            faces, excluded_views = self._locate_faces([scan for _, scan in views])
        warnings = _report_excluded_views(excluded_views, labels)
        face_labels = [labels[view_index] for view_index in faces]
        template = self.build_from_faces(enrollment, list(faces.values()), face_labels)
        return msgspec.structs.replace(template, warnings=(*warnings, *template.warnings))

    def build_from_faces(
        self, enrollment: PendingEnrollment, faces: Sequence[Face], labels: Sequence[str]
    ) -> PendingTemplate:
        """Build a template from `faces`, which `labels` identify in messages.

        The views are added to an existing person's template if the face matches it.
        """
        existing_person, options = enrollment.existing_person, enrollment.options
        base_version = get_template_version(self._people, existing_person)
        existing_template = None
        if existing_person and existing_person.views and not options.get("replace"):
            existing_template = self._load_template(existing_person)
        self._index.refresh()
        cohort = Cohort(self._index.gallery, existing_person.row_id if existing_person else None)
        with _annotate_view_errors(labels):
            template, excluded_views = build_template(
                faces, self.recognizer, existing_template, cohort
            )
        if not options.get("twin"):
            self._check_duplicate_enrollment(faces, existing_person)
        warnings = _report_excluded_views(excluded_views, labels)
        frontal_face = min(faces, key=lambda face: face.off_axis_angle_deg)
        # Only a warning, because a real head can have unusual proportions.
        if diagnosis := diagnose_scan(frontal_face.scan, frontal_face, self.recognizer.model):
            log.warning("enrolling a doubtful scan", cause=str(diagnosis))
            warnings.append(f"a doubtful scan: {diagnosis}")
        index_features = compute_index_features(template, self.recognizer)
        return PendingTemplate(
            template=template.to_bytes(),
            index_version=index_features.version,
            index_features=index_features.data,
            view_count=template.total_view_count,
            base_template_version=base_version,
            warnings=tuple(warnings),
        )

    def _locate_faces(self, scans: list[Scan]) -> LocatedViews:
        try:
            return locate_view_faces(scans, self.recognizer)
        except EnrollmentError as error:
            scan = scans[error.view_index or 0]
            face = next(iter(self.recognizer.locate_faces(scan)), None)
            cause = diagnose_scan(scan, face, self.recognizer.model)
            if cause and str(cause) != str(error):
                raise EnrollmentError(
                    f"{error}; likely cause: {cause}", error.view_index
                ) from error
            raise

    def _load_template(self, person: Person) -> Template:
        if self._people.find_by_id(person.id) is None:
            raise RefusedError(f"{person.name} was removed meanwhile")
        return Template.from_bytes(self._people.templates.read_template(person.row_id))

    def _check_duplicate_enrollment(
        self, faces: Sequence[Face], existing_person: Person | None
    ) -> None:
        duplicate_row_id = self._index.search(
            lambda gallery: find_duplicate_enrollment(
                faces, gallery, self.recognizer, existing_person.row_id if existing_person else None
            )
        )
        if duplicate_row_id is not None and (
            duplicate := self._people.find_by_row_id(duplicate_row_id)
        ):
            raise RefusedError(
                f"this face is already enrolled as {duplicate.label}",
                code=ErrorCode.FACE_ALREADY_ENROLLED,
                advice="; for a twin, use --twin",
            )


def _report_excluded_views(reasons: dict[int, str], labels: Sequence[str]) -> list[str]:
    """Log `reasons`, which are by view index, and return them as warnings for the operator."""
    for view_index, reason in reasons.items():
        log.warning("view left out", view=labels[view_index], cause=reason)
    return [f"{labels[index]} was left out: {reason}" for index, reason in reasons.items()]


@contextmanager
def _annotate_view_errors(labels: Sequence[str]) -> Iterator[None]:
    """Convert an EnrollmentError to a RefusedError that names the view by its label."""
    try:
        yield
    except EnrollmentError as error:
        reason = str(error) if error.view_index is None else f"{labels[error.view_index]}: {error}"
        if isinstance(error, SubjectMismatchError):
            advice = "; to give this name a new face, use --replace"
            raise RefusedError(reason, code=ErrorCode.DIFFERENT_PERSON, advice=advice) from error
        raise RefusedError(reason) from error


def _read_views(path: str, files: FileSettings) -> list[Scan]:
    try:
        return read_view(path, files).render_all_views()
    except UnreadableScanError as error:
        raise RefusedError(f"{path}: {error}") from error
