"""Memoized ICP alignments of a probe, which the surface and appearance comparators share."""

from collections.abc import Callable

from rangegate.matcher.comparators.capture_conditions import CaptureConditions
from rangegate.matcher.detection.face import Face
from rangegate.matcher.templates.alignment import (
    Alignment,
    ControlPoints,
    estimate_coarse_pose,
    refine_pose_icp,
)
from rangegate.matcher.templates.template import Template


class Registration:
    """One probe registered to one template. Each alignment runs ICP at most once."""

    def __init__(self, face: Face, control_points: ControlPoints, template: Template) -> None:
        self.face = face
        self.control_points = control_points
        self.template = template
        self.conditions = CaptureConditions.from_pair(face, template)
        self._global_alignment: Alignment | None = None
        self._local_alignment: Alignment | None = None

    def align_global(self) -> Alignment:
        """Align the whole face, starting from the anchors."""
        if self._global_alignment is None:
            initial_pose = estimate_coarse_pose(self.face, self.template)
            points = self.control_points.global_points
            self._global_alignment = refine_pose_icp(points, self.template, initial_pose)
        return self._global_alignment

    def align_local(self) -> Alignment:
        """Align the brow, eyes and nose, starting from the global alignment."""
        if self._local_alignment is None:
            initial_pose = self.align_global().pose
            points = self.control_points.local_points
            self._local_alignment = refine_pose_icp(points, self.template, initial_pose)
        return self._local_alignment


class RegistrationCache:
    """The registrations of one probe, by subject id."""

    def __init__(self, face: Face, load_template: Callable[[int], Template]) -> None:
        self.face = face
        self._load_template = load_template
        self._control_points = ControlPoints(face)
        self._registrations: dict[int, Registration] = {}

    def get_registration(self, subject_id: int) -> Registration:
        if subject_id not in self._registrations:
            template = self._load_template(subject_id)
            registration = Registration(self.face, self._control_points, template)
            self._registrations[subject_id] = registration
        return self._registrations[subject_id]
