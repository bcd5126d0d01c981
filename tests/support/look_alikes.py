"""Simulates an impostor who tries to move a victim's template towards their own face."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rangegate.lab.simulator import SENSORS, Shot, capture
from rangegate.matcher.enrollment import enroll_scans
from rangegate.matcher.scoring.thresholds import Budget
from rangegate.matcher.search.gallery import Gallery
from rangegate.matcher.template_update import Enrollment, propose_template_update

SENSOR = "vivid"
TEST_YAWS = (-25, 0, 25)


class DriftResult(NamedTuple):
    learned_fractions: list[float]  # of the impostor's shape, in each view that was added
    accepts_before: int  # of the impostor's own scans, at TEST_YAWS
    accepts_after: int


def blend_shapes(victim, impostor, impostor_fraction):
    """Return a look-alike with the appearance of `victim` and a mix of the two shapes."""
    difference = impostor.vertices - victim.vertices
    return replace(victim, vertices=victim.vertices + np.float32(impostor_fraction) * difference)


def run_drift_attack(victim, impostor, recognizer, rng, step_count=10):
    """Present a sequence of look-alikes that starts near `victim` and ends at `impostor`'s shape.

    Each visit offers a new pose, and may update the template whether or not the door accepts it.
    """

    def simulate_scan(person, yaw):
        shot = Shot(yaw=yaw, distance=1300)
        return capture(person, shot, SENSORS[SENSOR], rng, color=False, infrared=True).scan

    def count_accepts(template, scans):
        gallery = Gallery(lambda _: template)
        gallery.upsert_subject(0, recognizer.build_index_features(template))
        decisions = (recognizer.recognize_scan(scan, gallery, Budget()) for scan in scans)
        return sum(decision.subject_id == 0 for decision in decisions)

    enrolled = current = enroll_scans([simulate_scan(victim, 0)], recognizer)
    enrollment = Enrollment(enrolled, recognizer.build_index_features(enrolled))
    learned_fractions = []
    for step, fraction in enumerate(np.linspace(0, 1, step_count + 1)[1:]):
        scan = simulate_scan(
            blend_shapes(victim, impostor, fraction), (-1) ** step * (20 + 3 * step)
        )
        for face in recognizer.locate_faces(scan)[:1]:
            if update := propose_template_update(face, enrollment, current, recognizer):
                current = update.template
                learned_fractions.append(float(fraction))
    scans = [simulate_scan(blend_shapes(victim, impostor, 1), yaw) for yaw in TEST_YAWS]
    return DriftResult(
        learned_fractions, count_accepts(enrolled, scans), count_accepts(current, scans)
    )
