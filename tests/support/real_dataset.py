"""Error rates on real faces that `evaluate` does not report, for tests and benchmarks."""

import math
from collections import defaultdict
from copy import copy
from itertools import batched, groupby
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rangegate.common.process_pool import map_in_processes
from rangegate.daemon.pipeline.recognition import PROBABLE_SUBJECT_FPIR
from rangegate.drivers.formats import read_scan
from rangegate.matcher.detection.face import Face
from rangegate.matcher.enrollment import (
    Cohort,
    EnrollmentError,
    build_template,
    find_duplicate_enrollment,
)
from rangegate.matcher.multi_frame import MultiFrameAttempt
from rangegate.matcher.recognizer import select_primary_face
from rangegate.matcher.scan import Scan
from rangegate.matcher.scoring.cascade import run_cascade
from rangegate.matcher.scoring.thresholds import Budget
from rangegate.matcher.templates.template import Template
from rangegate.reporting.evaluation.dataset import read_dataset
from rangegate.reporting.evaluation.memory_gallery import EnrollmentRecord, build_gallery
from rangegate.reporting.evaluation.metrics import estimate_rate
from tests.support import presentation_attacks

# The views of `kinect-poses` that are enrolled beside the frontal one.
FIVE_VIEW_PROTOCOL = ("left_neutral", "right_neutral", "up_neutral", "down_neutral")


class Probe(NamedTuple):
    person: str
    scan: Scan
    face: Face | None
    is_frontal: bool


def parallel_flat_map(function, items):
    """Call `function` on each of `items` in worker processes, and concatenate the results."""
    items = list(items)
    return [
        result
        for results in map_in_processes(lambda index: function(items[index]), len(items), "")
        for result in results
    ]


class RealDataset:
    """A dataset with one enrollment scan per subject. A subject id is an index into `names`.

    An enrolled subject's probes that are named in `extra_views` are enrolled too.
    """

    def __init__(self, directory, recognizer, extra_views=()):
        self.recognizer, dataset = recognizer, read_dataset(directory)
        self.name = directory.name
        self.names = list(dataset.enrollment_paths)
        self.enrollment_probes = [
            self._locate_probe(name, read_scan(path), is_frontal=True)
            for name, [path] in dataset.enrollment_paths.items()
        ]
        self.probes, self._extra_views = [], defaultdict(list)
        self._impostor_references = []  # captured under the enrollment conditions
        for person, [path], [row] in dataset.attempts:
            probe = self._locate_probe(person, read_scan(path), row.get("facing") != "no")
            view_name = Path(path).name.removesuffix(".depth.png")
            if person in self.names and view_name in extra_views:
                self._extra_views[person].append(probe.face)
            else:
                self.probes.append(probe)
            if view_name in ("front", "front_neutral"):
                self._impostor_references.append(probe)
        self._enroll_subjects()

    def transform_probes(self, transform_scan):
        """Return a copy whose probes are changed by `transform_scan`."""
        dataset = copy(self)
        dataset.probes = self._transform_all(self.probes, transform_scan)
        return dataset

    def transform_enrollments(self, transform_scan):
        """Return a copy whose enrollment scans are changed by `transform_scan`."""
        dataset = copy(self)
        dataset.enrollment_probes = self._transform_all(self.enrollment_probes, transform_scan)
        dataset._impostor_references = self._transform_all(
            self._impostor_references, transform_scan
        )
        dataset._enroll_subjects()
        return dataset

    def add_distractors(self, records):
        """Return a copy whose gallery also holds `records`, of people who have no probe."""
        dataset = copy(self)
        dataset.names = self.names + [f"distractor {index}" for index in range(len(records))]
        dataset.gallery = build_gallery(enumerate(self.enrolled_subjects + records))
        return dataset

    def _transform_all(self, probes, transform_scan):
        return [
            self._locate_probe(probe.person, transform_scan(probe.scan), probe.is_frontal)
            for probe in probes
        ]

    def _locate_probe(self, person, scan, is_frontal):
        face = select_primary_face(self.recognizer.locate_faces(scan))
        if not isinstance(face, Face):
            return Probe(person, scan, None, is_frontal)
        self._embed_best_image(face)  # once; the workers get the cached result
        return Probe(person, scan, face, is_frontal)

    def _embed_best_image(self, face):
        channel = next(face.iter_usable_channels(), None)
        return None if channel is None else self.recognizer.get_embedding(face, channel)

    def _enroll_subjects(self):
        self.enrolled_subjects = [self._enroll_probe(probe) for probe in self.enrollment_probes]
        self.gallery = build_gallery(enumerate(self.enrolled_subjects))

    def _enroll_probe(self, probe):
        faces = [probe.face, *self._extra_views.get(probe.person, [])]
        return EnrollmentRecord.from_template(
            build_template(faces, self.recognizer).template, self.recognizer
        )

    @property
    def mated_probes(self):
        return [
            (self.names.index(probe.person), probe)
            for probe in self.probes
            if probe.person in self.names
        ]

    def match_probe(self, probe, gallery=None, claim=None):
        """Return the subject id that the default operating point accepts, or None."""
        if probe.face is None:
            return None
        gallery = gallery or self.gallery
        return self.recognizer.match_face(probe.face, gallery, Budget(), claim).subject_id

    def measure_identification_rates(self):
        """Return the TPIR of frontal probes, the TPIR of all, and the false accept rate."""
        return self.compute_identification_rates(self.identify_probes())

    def identify_probes(self):
        """Return the name that each probe is accepted as, or None."""
        subject_ids = parallel_flat_map(lambda probe: [self.match_probe(probe)], self.probes)
        return [
            None if subject_id is None else self.names[subject_id] for subject_id in subject_ids
        ]

    def measure_reject_attribution(self):
        """Return the rates of correctly and of wrongly attributed mated rejects, and of others."""
        min_score = math.log(len(self.gallery) / PROBABLE_SUBJECT_FPIR)

        def attribute_reject(probe):
            if probe.face is None:
                return [(probe.person, None)]
            decision = self.recognizer.match_face(probe.face, self.gallery, Budget())
            subject_id, score = decision.candidates[0]
            name = self.names[subject_id] if score >= min_score else None
            return [(probe.person, name)] if decision.subject_id is None else []

        rejects = parallel_flat_map(attribute_reject, self.probes)
        mated = [(person, name) for person, name in rejects if person in self.names]
        return (
            estimate_rate([name == person for person, name in mated]),
            estimate_rate([name not in (None, person) for person, name in mated]),
            estimate_rate([bool(name) for person, name in rejects if person not in self.names]),
        )

    def measure_multi_frame_attempts(self, frame_count):
        """Return the true and false accept rates of each subject's consecutive probes."""
        attempts = [
            frames
            for _, probes in groupby(self.probes, lambda probe: probe.person)
            for frames in batched(probes, frame_count, strict=False)
            if len(frames) == frame_count
        ]

        def run_attempt(frames):
            attempt = MultiFrameAttempt(self.recognizer)
            for face in filter(None, (probe.face for probe in frames)):
                subject_id = attempt.add_frame(face, self.gallery, Budget()).subject_id
                if subject_id is not None:
                    return [(frames[0].person, self.names[subject_id])]
            return [(frames[0].person, None)]

        results = parallel_flat_map(run_attempt, attempts)
        return (
            estimate_rate([name == person for person, name in results if person in self.names]),
            estimate_rate([name not in (None, person) for person, name in results]),
        )

    def compute_identification_rates(self, names):
        pairs = list(zip(self.probes, names, strict=True))
        mated = [
            (probe, name == probe.person) for probe, name in pairs if probe.person in self.names
        ]
        return (
            estimate_rate([is_accepted for probe, is_accepted in mated if probe.is_frontal]),
            estimate_rate([is_accepted for _, is_accepted in mated]),
            estimate_rate([name not in (None, probe.person) for probe, name in pairs]),
        )

    def measure_small_galleries(self, size):
        """Return the frontal TPIR and the false accept rate in galleries of `size` subjects."""

        def run_trial(start):
            subject_ids = range(start, start + size)
            gallery = build_gallery(
                (subject_id, self.enrolled_subjects[subject_id]) for subject_id in subject_ids
            )
            trials = []
            for probe in self.probes:
                subject_id = self.match_probe(probe, gallery)
                name = None if subject_id is None else self.names[subject_id]
                is_mated = probe.person in self.names[start : start + size]
                trials.append((probe.is_frontal and is_mated, name, probe.person))
            return trials

        results = parallel_flat_map(run_trial, range(0, len(self.names) - size + 1, size))
        tpir = estimate_rate([name == person for counted, name, person in results if counted])
        return tpir, estimate_rate([name not in (None, person) for _, name, person in results])

    def measure_verification_rate(self):
        frontal_pairs = [
            (subject_id, probe) for subject_id, probe in self.mated_probes if probe.is_frontal
        ]
        return estimate_rate(
            parallel_flat_map(
                lambda pair: [self.match_probe(pair[1], claim=pair[0]) is not None], frontal_pairs
            )
        )

    def compute_impostor_scores(self):
        """Return the score of every scan against every other subject, enrolled or not."""
        people = [*self.names, *(probe.person for probe in self._impostor_references)]
        gallery = build_gallery(
            enumerate(
                [*self.enrolled_subjects, *map(self._enroll_probe, self._impostor_references)]
            )
        )
        thresholds = (
            Budget(thorough=True)
            .compute_thresholds(len(gallery), is_verification=True)
            ._replace(accept_threshold=math.inf)
        )

        def run_trial(probe):
            scores = self.recognizer.create_score_table(probe.face, gallery)
            impostor_ids = (
                subject_id for subject_id, person in enumerate(people) if person != probe.person
            )
            return [
                run_cascade(scores, thresholds, subject_id).max_accept_threshold
                for subject_id in impostor_ids
            ]

        return np.array(
            parallel_flat_map(
                run_trial,
                (probe for probe in (*self.enrollment_probes, *self.probes) if probe.face),
            )
        )

    def _list_impostor_pairs(self, step):
        """Return every `step`th pair of a frontal probe and another subject's id."""
        wearers = (probe for probe in self.probes if probe.is_frontal and probe.face)
        pairs = [
            (wearer, subject_id)
            for wearer in wearers
            for subject_id, name in enumerate(self.names)
            if name != wearer.person
        ]
        return pairs[::step]

    def _is_accepted_as(self, scan, subject_id):
        """Return whether identification or verification accepts `scan` as `subject_id`."""
        face = select_primary_face(self.recognizer.locate_faces(scan))
        probe = Probe("", scan, face if isinstance(face, Face) else None, True)
        return subject_id in (self.match_probe(probe), self.match_probe(probe, claim=subject_id))

    def _simulate_mask(self, wearer, subject_id):
        victim = self.enrollment_probes[subject_id]
        return presentation_attacks.simulate_printed_mask(wearer.face, victim.face)

    def measure_printed_mask_attacks(self, step=1):
        """Return the IAPAR of printed masks, on every `step`th impostor pair."""

        def run_trial(pair):
            wearer, subject_id = pair
            return [self._is_accepted_as(self._simulate_mask(wearer, subject_id), subject_id)]

        return estimate_rate(parallel_flat_map(run_trial, self._list_impostor_pairs(step)))

    def measure_printed_mask_rank1_rate(self, step=1):
        """Return the fraction of printed masks whose embedding is closest to their victim's."""
        references = np.stack(
            [self._embed_best_image(probe.face) for probe in self.enrollment_probes]
        )
        references /= np.linalg.norm(references, axis=1, keepdims=True)

        def run_trial(pair):
            wearer, subject_id = pair
            faces = self.recognizer.locate_faces(self._simulate_mask(wearer, subject_id))
            face = select_primary_face(faces)
            embedding = self._embed_best_image(face) if isinstance(face, Face) else None
            return [embedding is not None and np.argmax(references @ embedding) == subject_id]

        return estimate_rate(parallel_flat_map(run_trial, self._list_impostor_pairs(step)))

    def generate_print_attacks(self, subject_id, step=1):
        """Yield (kind, scan) for each print attack on `subject_id`."""
        rng, victim = np.random.default_rng(subject_id), self.enrollment_probes[subject_id].face
        mated = [
            probe.face
            for person, probe in self.mated_probes
            if person == subject_id and probe.is_frontal
        ]
        for face in filter(None, [victim, *mated]):
            yield from presentation_attacks.simulate_print_attacks(face, rng)
        wearers = [
            wearer for wearer, victim_id in self._list_impostor_pairs(1) if victim_id == subject_id
        ]
        for wearer in wearers[subject_id % step :: step]:
            scan = presentation_attacks.simulate_nose_cutout_attack(wearer.face, victim, rng)
            yield "cut-out photograph, worn with the nose through it", scan

    def measure_print_attacks(self, step=1):
        def run_trial(subject_id):
            return [
                (kind, self._is_accepted_as(scan, subject_id))
                for kind, scan in self.generate_print_attacks(subject_id, step)
            ]

        results_by_kind = defaultdict(list)
        for kind, result in parallel_flat_map(run_trial, range(len(self.names))):
            results_by_kind[kind].append(result)
        return {kind: estimate_rate(results) for kind, results in results_by_kind.items()}

    def _can_fuse(self, faces, subject_id, existing=None):
        """Return whether all `faces` are fused into a new template, or into `existing`."""
        try:
            cohort = Cohort(self.gallery, subject_id)
            return not build_template(faces, self.recognizer, existing, cohort).excluded_views
        except EnrollmentError:
            return False

    def measure_mixed_enrollment_rate(self, step=1):
        """Return the rate at which a non-mated frontal scan is fused into a template."""

        def run_trial(pair):
            other, subject_id = pair
            template = Template.from_bytes(self.enrolled_subjects[subject_id].template)
            is_fused = self._can_fuse(
                [self.enrollment_probes[subject_id].face, other.face], subject_id
            )
            return [is_fused or self._can_fuse([other.face], subject_id, template)]

        return estimate_rate(parallel_flat_map(run_trial, self._list_impostor_pairs(step)))

    def measure_template_update_rate(self, is_frontal=True):
        def run_trial(pair):
            subject_id, probe = pair
            template = Template.from_bytes(self.enrolled_subjects[subject_id].template)
            return [bool(probe.face) and self._can_fuse([probe.face], subject_id, template)]

        return estimate_rate(
            parallel_flat_map(
                run_trial, (pair for pair in self.mated_probes if pair[1].is_frontal == is_frontal)
            )
        )

    def measure_duplicate_detection(self):
        """Return the detection rate and the false alarm rate of the duplicate check."""

        def run_trial(probe):
            mated_id = self.names.index(probe.person) if probe.person in self.names else None
            faces = [probe.face]
            duplicate_id = find_duplicate_enrollment(faces, self.gallery, self.recognizer)
            false_duplicate_id = find_duplicate_enrollment(
                faces, self.gallery, self.recognizer, mated_id
            )
            return [
                (mated_id is not None, duplicate_id == mated_id, false_duplicate_id is not None)
            ]

        results = parallel_flat_map(
            run_trial, (probe for probe in self.probes if probe.is_frontal and probe.face)
        )
        detections = [is_detected for is_enrolled, is_detected, _ in results if is_enrolled]
        false_alarms = [is_false_alarm for *_, is_false_alarm in results]
        return estimate_rate(detections), estimate_rate(false_alarms)
