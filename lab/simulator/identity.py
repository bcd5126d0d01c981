"""Sample a synthetic subject: head shape, appearance and smile."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from rangegate.lab.simulator.appearance import Appearance, sample_appearance
from rangegate.lab.simulator.head_model import HeadModel
from rangegate.lab.simulator.procedural_noise import sample_vector_noise
from rangegate.matcher.arrays import FloatArray

# Cell size and per-axis standard deviation, in mm, of each octave of the subject's warp.
_SYMMETRIC_WARP = ((55.0, 0.75), (26.0, 0.5), (13.0, 0.22))
_ASYMMETRIC_WARP = (45.0, 0.3)


@dataclass(frozen=True, eq=False, repr=False)
class Person:
    """A synthetic subject. `vertices` is the neutral, hairless head in the head frame."""

    head_model: HeadModel
    vertices: FloatArray
    appearance: Appearance
    smile_weights: Mapping[str, float]
    """Blend shape weights of the subject's full smile."""
    expression_gain: FloatArray
    """Scale of expression displacements per vertex and axis, relative to `head_model`."""
    torso_scale: float
    """Relative size of the torso, about 1."""


def draw_person(head_model: HeadModel, rng: Generator) -> Person:
    """Sample a subject from `head_model`, with a warp that lies outside its linear span."""
    coefficients = rng.standard_normal(len(head_model.identity), np.float32)
    shape = (
        head_model.mean
        + np.tensordot(coefficients, head_model.identity, axes=1)
        + _sample_warp(head_model.mean, rng)
    )
    asymmetry = rng.normal(0, 0.14) * np.tanh(head_model.mean[:, :1] / 25)
    expression_gain = 1 + asymmetry + 0.28 * sample_vector_noise(head_model.mean, 30, rng)
    return Person(
        head_model=head_model,
        vertices=np.asarray(shape * rng.normal(1, 0.018), np.float32),
        appearance=sample_appearance(head_model, rng),
        smile_weights=_sample_smile_weights(rng),
        expression_gain=np.asarray(expression_gain, np.float32),
        torso_scale=rng.uniform(0.86, 1.16),
    )


def _sample_warp(mean: FloatArray, rng: Generator) -> FloatArray:
    mirrored = mean.copy()
    # A smoothed |x| mirrors the field without a crease on the midline.
    mirrored[:, 0] = np.sqrt(mean[:, 0] ** 2 + 16)
    warp = np.zeros_like(mean)
    for cell_size, sigma in _SYMMETRIC_WARP:
        warp += sigma * sample_vector_noise(mirrored, cell_size, rng)
    warp[:, 0] *= np.tanh(mean[:, 0] / 15)
    cell_size, sigma = _ASYMMETRIC_WARP
    warp += sigma * sample_vector_noise(mean, cell_size, rng)
    return warp


def _sample_smile_weights(rng: Generator) -> dict[str, float]:
    openness = max(rng.uniform(-0.4, 1.2), 0)
    return {
        "mouthSmile": rng.uniform(0.6, 1.4),
        "cheekSquint": rng.uniform(0, 1),
        "cheekRaiser": max(rng.uniform(-0.4, 1), 0),
        "cheekPuff": max(rng.uniform(-0.2, 0.2), 0),
        "noseSneer": max(rng.uniform(-0.3, 0.3), 0),
        "eyeSquint": rng.uniform(0, 0.7),
        "mouthDimple": rng.uniform(0, 0.5),
        "mouthStretch": rng.uniform(0, 0.3),
        "browOuterUp": rng.uniform(0, 0.3),
        "mouthUpperUp": openness * rng.uniform(0.1, 0.7),
        "mouthLowerDown": openness * rng.uniform(0.1, 0.7),
        "jawOpen": openness * rng.uniform(0, 0.55),
    }
