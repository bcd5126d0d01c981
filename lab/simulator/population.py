"""Reproducible populations of synthetic subjects, with their enrollments, probes and sites."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, get_args

import numpy as np

from rangegate.common.process_pool import map_in_processes
from rangegate.lab.simulator import (
    SENSORS,
    HeadModel,
    Person,
    Shot,
    capture,
    draw_person,
    sample_shot,
)
from rangegate.lab.simulator.capture_parameters import Occluder
from rangegate.lab.simulator.expressions import Expression
from rangegate.matcher.detection.face import Face
from rangegate.matcher.detection.face_locator import locate_nearest_face
from rangegate.matcher.model import Model
from rangegate.matcher.recognizer import Recognizer
from rangegate.matcher.search.gallery import Gallery
from rangegate.matcher.templates.builder import assemble_template, build_neutral_template
from rangegate.matcher.templates.template import Template
from rangegate.reporting.evaluation.memory_gallery import EnrollmentRecord, build_gallery

SITE_SENSORS = ("vivid", "tof", "stereo", "tof", "vivid")

_ENROLLMENT_YAWS = {1: (0,), 3: (0, -35, 35), 5: (0, -30, 30, -60, 60)}


@dataclass(frozen=True)
class Population:
    """A sequence of subjects that is the same in every process.

    Populations that differ in `seed` or `purpose` are disjoint.
    """

    head_models: Sequence[HeadModel]
    seed: int
    purpose: str

    def create_rng(self, subject_id: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, subject_id, *self.purpose.encode()])

    def sample_person(
        self, subject_id: int, head_model_index: int | None = None
    ) -> tuple[Person, np.random.Generator]:
        """Return the subject `subject_id`, and the random generator for its captures."""
        rng = self.create_rng(subject_id)
        index = subject_id if head_model_index is None else head_model_index
        head_model = self.head_models[index % len(self.head_models)]
        return draw_person(head_model, rng), rng


class SimulatedProbe(NamedTuple):
    shot: Shot
    face: Face


def sample_enrollment_shots(
    sensor: str, view_count: int, include_smile: bool, rng: np.random.Generator
) -> list[Shot]:
    """Sample `view_count` unoccluded shots near the requested poses, plus an optional smile."""
    requested_poses: list[tuple[float, Expression]] = [
        (yaw, "neutral") for yaw in _ENROLLMENT_YAWS[view_count]
    ]
    shots = []
    if include_smile:
        requested_poses.append((0, "smile"))
    for yaw, expression in requested_poses:
        actual_yaw, pitch, roll = rng.normal((yaw, 0, 0), (4, 6, 3))
        shot = replace(sample_shot(SENSORS[sensor], rng), yaw=actual_yaw, pitch=pitch, roll=roll)
        shots.append(replace(shot, expression=expression, hand=False))
    return shots


def simulate_enrollment(
    person: Person,
    sensor: str,
    rng: np.random.Generator,
    model: Model,
    color: bool = False,
    view_count: int | None = None,
    include_smile: bool | None = None,
) -> Template | None:
    """Enroll `person` from simulated scans. Return None if no face is detected.

    `view_count` and `include_smile` are random by default; sites with a low-cost `sensor` mostly
    take one view. The views are known to be mated, so they are not verified.
    """
    view_count_probabilities = (0.25, 0.15, 0.6) if sensor == "vivid" else (0.65, 0.2, 0.15)
    view_count = view_count or int(rng.choice((1, 3, 5), p=view_count_probabilities))
    if include_smile is None:
        include_smile = view_count > 1 and rng.random() < 0.5
    scans = (
        capture(person, shot, SENSORS[sensor], rng, color=color).scan
        for shot in sample_enrollment_shots(sensor, view_count, include_smile, rng)
    )
    faces = [face for scan in scans if (face := locate_nearest_face(scan, model))]
    if not faces:
        return None
    # Without a smile, no `ResidualModel` is needed, so this can generate its training data.
    if not include_smile:
        return build_neutral_template(faces, None, model)
    return assemble_template(faces, None, model)


def sample_probe_shot(sensor: str, rng: np.random.Generator) -> Shot:
    """Sample a shot at a door: about half are near frontal, and the rest are unconstrained."""
    shot = sample_shot(SENSORS[sensor], rng)
    pose_scale = 0.25 if rng.random() < 0.45 else 0.92
    return replace(
        shot,
        yaw=shot.yaw * pose_scale,
        pitch=shot.pitch * pose_scale * 0.8,
        roll=shot.roll * pose_scale,
        expression=rng.choice(get_args(Expression), p=[0.45, 0.3, 0.25]),
    )


def simulate_probe(
    person: Person,
    sensor: str,
    rng: np.random.Generator,
    model: Model,
    color: bool = False,
    occlusion_probability: float = 0.0,
    occluders: Sequence[Occluder] = get_args(Occluder),
    infrared: bool = False,
) -> SimulatedProbe | None:
    """Capture `person` once and locate the face. Return None if no face is detected.

    With `occlusion_probability`, the subject wears one of `occluders`.
    """
    shot = sample_probe_shot(sensor, rng)
    if rng.random() < occlusion_probability:
        shot = replace(shot, occluder=rng.choice(occluders))
    scan = capture(person, shot, SENSORS[sensor], rng, color=color, infrared=infrared).scan
    face = locate_nearest_face(scan, model)
    return None if face is None else SimulatedProbe(shot, face)


@dataclass(frozen=True)
class SimulatedSite:
    """Subjects of one head model enrolled with one sensor: the hardest to discriminate."""

    population: Population
    sensor: str
    enrollments: dict[int, EnrollmentRecord]  # by subject id

    @classmethod
    def enroll_population(
        cls, population: Population, sensor: str, subject_count: int, recognizer: Recognizer
    ) -> Self:
        return cls(population, sensor, {}).extend_enrollments(
            subject_count, recognizer, view_count=None
        )

    def extend_enrollments(
        self, subject_count: int, recognizer: Recognizer, view_count: int | None = 1
    ) -> Self:
        """Return a copy with subjects enrolled up to `subject_count`.

        Each new subject has `view_count` views, or a random number of views if that is None.
        """
        first_id, model = max(self.enrollments, default=-1) + 1, recognizer.model

        def enroll_subject(index: int) -> EnrollmentRecord | None:
            person, rng = self.population.sample_person(first_id + index)
            template = simulate_enrollment(
                person, self.sensor, rng, model, color=True, view_count=view_count
            )
            if template is None:
                return None
            return EnrollmentRecord.from_template(template, recognizer)

        results = map_in_processes(
            enroll_subject, max(subject_count - first_id, 0), f"Enrolling ({self.sensor})"
        )
        new_enrollments = {
            subject_id: record for subject_id, record in enumerate(results, first_id) if record
        }
        return replace(self, enrollments=self.enrollments | new_enrollments)

    def build_gallery(self, size: int | None = None) -> Gallery:
        return build_gallery(list(self.enrollments.items())[:size])

    def sample_probe_subject(self, subject_id: int) -> tuple[Person, np.random.Generator]:
        """Return a subject in a later session. An unenrolled `subject_id` is an impostor."""
        person, rng = self.population.sample_person(subject_id)
        return person, rng.spawn(1)[0]
