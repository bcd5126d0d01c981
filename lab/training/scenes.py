"""Training scenes for the face detector: difficult face scans, and clutter without a face."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, get_args

import numpy as np
from scipy import ndimage

from rangegate.lab.simulator import SENSORS, Occluder, Person, capture, sample_shot
from rangegate.matcher.arrays import DoubleArray, FloatArray
from rangegate.matcher.detection.range_patches import fit_pinhole_intrinsics
from rangegate.matcher.scan import Intrinsics, Scan

_CLUTTER_SIZE_PX = 128
_CLUTTER_INTRINSICS = Intrinsics(220.0, 220.0, 63.5, 63.5)

_SHOTS_PER_SUBJECT = 4
_OCCLUSION_PROBABILITY = 0.2


def generate_clutter_scan(rng: np.random.Generator) -> Scan:
    """Return a scan of random superellipsoids, as a negative example."""
    distance = rng.uniform(600, 1200)
    pixel_size_mm = distance / _CLUTTER_INTRINSICS.fx
    y, x = (np.mgrid[:_CLUTTER_SIZE_PX, :_CLUTTER_SIZE_PX] - _CLUTTER_SIZE_PX / 2) * pixel_size_mm
    depth = np.full(x.shape, np.inf if rng.random() < 0.5 else distance + rng.uniform(100, 600))
    for _ in range(rng.integers(1, 12)):
        angle, (dx, dy) = rng.uniform(0, np.pi), rng.normal(0, 90, 2)
        width, height, thickness = np.exp(rng.uniform(np.log(20), np.log(170), 3))
        u = (x - dx) * np.cos(angle) + (y - dy) * np.sin(angle)
        v = (y - dy) * np.cos(angle) - (x - dx) * np.sin(angle)
        exponent = rng.choice([1.2, 2, 2, 3, 10])
        implicit_radius = np.abs(u / width) ** exponent + np.abs(v / height) ** exponent
        bulge = thickness * np.maximum(1 - implicit_radius, 0) ** (1 / exponent)
        surface = distance + rng.normal(0, 50) - bulge + rng.normal(0, 0.4) * u
        depth = np.minimum(depth, np.where(implicit_radius < 1, surface, np.inf))
    folds = ndimage.gaussian_filter(rng.standard_normal(x.shape), rng.uniform(2, 7))
    depth += folds / folds.std() * rng.exponential(4) + rng.normal(0, rng.uniform(0, 3), x.shape)
    return Scan.from_depth(np.where(np.isfinite(depth), depth, 0), _CLUTTER_INTRINSICS)


class Scene(NamedTuple):
    scan: Scan
    intrinsics: DoubleArray
    anchors: FloatArray  # 5 x 3; far away when there is no face
    rotation: FloatArray


def generate_scenes(person: Person, rng: np.random.Generator) -> Iterator[Scene]:
    """Yield one clutter scene and several scans of `person`, with their ground truth."""
    for scan, anchors, rotation in _generate_scans(person, rng):
        intrinsics = fit_pinhole_intrinsics(scan.points, scan.valid)
        if np.isfinite(intrinsics).all():
            yield Scene(scan, intrinsics, anchors, rotation)


def _generate_scans(
    person: Person, rng: np.random.Generator
) -> Iterator[tuple[Scan, FloatArray, FloatArray]]:
    yield generate_clutter_scan(rng), np.full((5, 3), 1e4, np.float32), np.eye(3, dtype=np.float32)
    # Scaling about the nose gives more extreme head shapes, and models errors in the intrinsics.
    stretch = (rng.normal(1.01, 0.025) + rng.normal(0, (0.03, 0.03, 0.06))).astype(np.float32)
    person = replace(person, vertices=person.vertices * stretch)
    for sensor_name in rng.choice(
        ["vivid", "stereo", "tof"], _SHOTS_PER_SUBJECT, p=[0.3, 0.1, 0.6]
    ):
        shot = sample_shot(SENSORS[sensor_name], rng)
        if rng.random() < 0.4:
            yaw, pitch, roll = rng.uniform(-1, 1, 3) * ((92, 25, 20), (35, 55, 38))[rng.integers(2)]
            shot = replace(shot, yaw=yaw, pitch=pitch, roll=roll)
        if rng.random() < _OCCLUSION_PROBABILITY:
            shot = replace(shot, occluder=rng.choice(get_args(Occluder)))
        result = capture(person, shot, SENSORS[sensor_name], rng, color=False)
        yield result.scan, result.anchors, result.rotation
