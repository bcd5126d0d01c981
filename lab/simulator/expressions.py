"""Facial expressions and small session-to-session changes of shape."""

from collections import defaultdict
from typing import Literal, get_args

import numpy as np
from numpy.random import Generator

from rangegate.lab.simulator.identity import Person
from rangegate.lab.simulator.procedural_noise import sample_vector_noise
from rangegate.matcher.arrays import FloatArray

Expression = Literal["neutral", "smile", "random"]

# Maximum blend shape weights of each gesture. Any lower and upper gesture can be combined.
_LOWER_FACE_GESTURES: tuple[dict[str, float], ...] = (
    {},
    {"jawOpen": 0.3, "mouthLowerDown": 0.4, "mouthUpperUp": 0.3},
    {"jawOpen": 0.25, "mouthFunnel": 0.5},
    {"jawOpen": 0.9},
    # A yawn opens the mouth wider than the head models' own blend shapes do.
    {"jawOpen": 1.5, "mouthStretch": 0.5},
    {"jawOpen": 1.5, "mouthUpperUp": 0.6, "mouthLowerDown": 0.5},
    {"jawOpen": 1.4, "mouthFunnel": 0.4},
    {"mouthPucker": 0.9},
    {"mouthFrown": 0.8, "mouthShrugLower": 0.5},
    {"mouthPress": 0.8, "mouthDimple": 0.5},
    {"mouthStretch": 0.6, "jawOpen": 0.1},
    {"cheekPuff": 0.6},
)
_UPPER_FACE_GESTURES: tuple[dict[str, float], ...] = (
    {},
    {},
    {"browInnerUp": 0.9, "browOuterUp": 0.9, "eyeWide": 0.6},
    {"browDown": 0.9, "noseSneer": 0.3},
    {"eyeSquint": 0.9, "cheekSquint": 0.5},
    {"eyeBlink": 1.0},
)
_RESIDUAL_ACTIONS = (
    "mouthSmile",
    "mouthFrown",
    "mouthPress",
    "mouthPucker",
    "mouthShrugLower",
    "browDown",
    "browInnerUp",
    "browOuterUp",
    "eyeSquint",
    "eyeBlink",
)


def sample_expression_vertices(
    person: Person, expression: Expression, rng: Generator
) -> FloatArray:
    """Return the hairless head of `person` with `expression`, in the head frame.

    The gaze and the soft-tissue variation of the session are random.
    """
    head_model = person.head_model
    displacement = np.zeros_like(person.vertices)
    for action, weight in _sample_blend_weights(person, expression, rng).items():
        displacement += np.float32(weight) * head_model.blend_shapes[action]
    coarse_noise = sample_vector_noise(head_model.mean, 45, rng)
    fine_noise = sample_vector_noise(head_model.mean, 20, rng)
    session_offset = 0.8 * coarse_noise + 0.6 * fine_noise
    session_offset *= (rng.uniform(0.25, 0.95) * head_model.soft_tissue_weights)[:, None]
    return np.asarray(
        person.vertices + displacement * person.expression_gain + session_offset, np.float32
    )


def _sample_blend_weights(
    person: Person, expression: Expression, rng: Generator
) -> dict[str, float]:
    if expression not in get_args(Expression):
        raise ValueError(f"expression {expression!r} is not one of {get_args(Expression)}")
    gestures = []
    if expression == "smile":
        gestures = [person.smile_weights]
    elif expression == "random":
        lower_gestures = (*_LOWER_FACE_GESTURES, person.smile_weights, person.smile_weights)
        gestures = [
            lower_gestures[rng.integers(len(lower_gestures))],
            _UPPER_FACE_GESTURES[rng.integers(len(_UPPER_FACE_GESTURES))],
        ]

    weights: dict[str, float] = defaultdict(float)
    for gesture in gestures:
        strength = rng.uniform(0.7 if expression == "smile" else 0.35, 1)
        for action, max_weight in gesture.items():
            weights[action] += max_weight * strength * rng.uniform(0.8, 1.1)
    for action in rng.choice(_RESIDUAL_ACTIONS, 3, replace=False):
        weights[str(action)] += abs(rng.normal(0, 0.09))
    weights["jawOpen"] += abs(rng.normal(0, 0.012))
    gaze_x, gaze_y = rng.normal(0, (0.25, 0.15))
    weights["eyeLookLeft" if gaze_x > 0 else "eyeLookRight"] = abs(gaze_x)
    weights["eyeLookDown" if gaze_y > 0 else "eyeLookUp"] = abs(gaze_y)
    return weights
