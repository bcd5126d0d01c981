"""Procedural appearance of a head: skin color, brows, lips, eyes, scalp hair and beard."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from rangegate.lab.simulator.head_model import HeadModel, HeadPart
from rangegate.lab.simulator.meshes import DROPOUT_CHANNEL, SKIN_CHANNEL
from rangegate.lab.simulator.procedural_noise import sample_vector_noise, smoothstep
from rangegate.matcher.arrays import FloatArray

SKULL_CENTER = np.array([0, -35, 120], np.float32)

_SKIN_TONES = np.array([(0.93, 0.76, 0.68), (0.72, 0.51, 0.38), (0.3, 0.19, 0.14)])
_HAIR_COLORS = np.array(
    [(0.07, 0.06, 0.06), (0.2, 0.13, 0.09), (0.42, 0.24, 0.13), (0.68, 0.56, 0.36), (0.6, 0.6, 0.6)]
)
_IRIS_COLORS = np.array(
    [(0.16, 0.1, 0.06), (0.33, 0.2, 0.1), (0.3, 0.38, 0.28), (0.33, 0.45, 0.58)]
)
# By style: probability, and minimum and maximum thickness in mm.
_HAIR_STYLES = {
    "bald": (0.08, 0.0, 0.5),
    "short": (0.37, 2.0, 14.0),
    "bulky": (0.17, 15.0, 38.0),
    "long": (0.26, 6.0, 18.0),
    "fringe": (0.12, 8.0, 20.0),
}


@dataclass(frozen=True, eq=False, repr=False)
class Appearance:
    """A subject's texture and hair.

    `vertex_attributes` is as in `Mesh`. `hair_displacement` is the offset that scalp hair and beard
    add to each vertex.
    """

    skin_tone: float
    skin_color: FloatArray
    hair_style: str
    hair_color: FloatArray
    hair_thickness: float
    vertex_attributes: FloatArray
    hair_displacement: FloatArray


def sample_appearance(head_model: HeadModel, rng: Generator) -> Appearance:
    """Sample a random appearance for a subject of `head_model`.

    Features are placed on the mean mesh, so that they deform with each subject's shape.
    """
    tone = rng.random()
    skin_color = np.array([np.interp(tone, (0, 0.5, 1), channel) for channel in _SKIN_TONES.T])
    skin_color = (skin_color * rng.normal(1, 0.025, 3)).astype(np.float32)
    base_hair_color = rng.choice(_HAIR_COLORS, p=(0.4, 0.3, 0.1, 0.1, 0.1))
    hair_color = (base_hair_color * rng.uniform(0.75, 1.2)).astype(np.float32)
    style = str(
        rng.choice(
            list(_HAIR_STYLES), p=[probability for probability, _, _ in _HAIR_STYLES.values()]
        )
    )
    thickness = rng.uniform(*_HAIR_STYLES[style][1:])

    coarse_noise = sample_vector_noise(head_model.mean, 22, rng)
    fine_noise = sample_vector_noise(head_model.mean, 7, rng)
    # The channel axis comes first during compositing, so that each layer takes a few long loops.
    attributes = np.zeros((5, len(head_model.mean)), np.float32)
    attributes[:3] = skin_color[:, None] * (
        1 + 0.03 * coarse_noise[:, 0] + 0.015 * fine_noise[:, 0]
    )
    attributes[0] *= 1 + 0.02 * coarse_noise[:, 1]
    attributes[SKIN_CHANNEL] = 1
    _paint_moles(attributes, head_model, skin_color, rng)

    beard_height = np.zeros(len(head_model.mean), np.float32)
    if style != "long" and rng.random() < 0.45:
        beard_length = rng.uniform(8, 20) if rng.random() < 0.12 else max(rng.uniform(-6, 8), 0)
        beard_mask = _sample_beard_mask(head_model, rng)
        density = min(rng.uniform(0.15, 0.45) + beard_length / 8, 0.9)
        _blend_layer(
            attributes,
            beard_mask * density * (1 + 0.1 * fine_noise[:, 1]),
            hair_color,
            min(0.05 * beard_length, 0.4),
        )
        beard_height = (
            beard_mask * beard_length * (0.3 + 0.9 * smoothstep(head_model.mean[:, 1], 40, 80))
        )
    _paint_mouth(attributes, head_model, skin_color, rng)
    _paint_eyes(attributes, head_model, hair_color, rng)

    hairline_distance = _sample_hairline_distance(head_model, style, rng) + 2.5 * coarse_noise[:, 2]
    if style != "bald":
        _blend_layer(
            attributes,
            smoothstep(hairline_distance, -3, 3),
            hair_color,
            compute_hair_dropout(hair_color),
            skin_fraction=0,
        )
        attributes[:3] *= 1 + 0.12 * fine_noise[:, 1] * smoothstep(hairline_distance, 0, 3)
    scalp_height = smoothstep(hairline_distance, -2, 6 + thickness) * (
        0.55 + 0.45 * smoothstep(head_model.mean[:, 1], -30, -110)
    )
    scalp_height *= thickness * (1 + 0.16 * coarse_noise[:, 1] + 0.07 * fine_noise[:, 2])
    radial = head_model.mean - SKULL_CENTER
    scalp_height /= np.sqrt(np.einsum("ij,ij->i", radial, radial))
    displacement = (
        radial * scalp_height[:, None]
        + head_model.normals * (beard_height * (1 + 0.15 * fine_noise[:, 2]))[:, None]
    )
    return Appearance(
        skin_tone=tone,
        skin_color=skin_color,
        hair_style=style,
        hair_color=hair_color,
        hair_thickness=thickness,
        vertex_attributes=np.ascontiguousarray(attributes.T),
        hair_displacement=displacement,
    )


def compute_hair_dropout(color: FloatArray) -> float:
    """Return the dropout probability for hair of `color`. Dark hair reflects the least light."""
    return float(np.clip(0.55 - 0.8 * color[0], 0.1, 1))


def _blend_layer(
    attributes: FloatArray,
    alpha: FloatArray,
    color: ArrayLike,
    dropout: float = 0.0,
    skin_fraction: float = 1.0,
) -> None:
    """Alpha-blend a uniform layer into `attributes`, in place."""
    indices = np.flatnonzero(alpha > 0.01)
    layer = np.empty((5, 1), np.float32)
    layer[:3, 0], layer[DROPOUT_CHANNEL], layer[SKIN_CHANNEL] = color, dropout, skin_fraction
    for channel, value in zip(attributes, layer, strict=True):
        channel[indices] += np.minimum(alpha[indices], 1) * (value - channel[indices])


def _paint_moles(
    attributes: FloatArray, head_model: HeadModel, skin_color: FloatArray, rng: Generator
) -> None:
    x, y, _ = head_model.mean.T
    for _ in range(rng.poisson(2.5)):
        squared_distance = (x - rng.uniform(-65, 65)) ** 2 + (y - rng.uniform(-85, 75)) ** 2
        _blend_layer(
            attributes, smoothstep(squared_distance, rng.uniform(4, 12), 0), skin_color * 0.45
        )


def _sample_beard_mask(head_model: HeadModel, rng: Generator) -> FloatArray:
    x, y, z = head_model.mean.T
    abs_x, mouth_corner = np.abs(x), head_model.mean[head_model.mouth_corner_index]
    top_y = (
        mouth_corner[1]
        - 17
        + 10 * smoothstep(abs_x, 15, 40)
        - rng.uniform(15, 45) * smoothstep(abs_x, 45, 72)
    )
    mask = smoothstep(y - top_y, -3, 7) * smoothstep(y + 0.3 * z, 130, 112) * smoothstep(z, 112, 98)
    mask *= smoothstep(np.hypot(x / (mouth_corner[0] + 2), (y - mouth_corner[1]) / 10), 0.9, 1.4)
    if rng.random() < 0.25:
        mask *= smoothstep(abs_x, 42, 30)
    return np.asarray(mask * (head_model.part_labels == HeadPart.SKIN), np.float32)


def _paint_mouth(
    attributes: FloatArray, head_model: HeadModel, skin_color: FloatArray, rng: Generator
) -> None:
    x, y, z = head_model.mean.T
    mouth_corner = head_model.mean[head_model.mouth_corner_index]
    lip_distance = np.hypot(
        x / (mouth_corner[0] + 1), (y - mouth_corner[1] + 0.5) / rng.uniform(8, 11)
    )
    redness = rng.uniform(0.66, 0.88)
    lip_color = skin_color * (rng.uniform(0.82, 0.98), redness, redness + 0.06)
    _blend_layer(attributes, smoothstep(lip_distance, 1.1, 0.85) * (z < 60), lip_color)
    mouth_mask = (np.abs(x) < 34) & (np.abs(y - mouth_corner[1]) < 24) & (z < 100)
    cavity = (
        smoothstep(z - mouth_corner[2] - 0.5 * np.maximum(np.abs(x) - mouth_corner[0], 0), 2, 9)
        * mouth_mask
    )
    cavity *= np.maximum(smoothstep(z - mouth_corner[2], 12, 16), smoothstep(lip_distance, 1, 0.8))
    _blend_layer(
        attributes,
        np.maximum(cavity, head_model.part_labels == HeadPart.MOUTH),
        (0.3, 0.11, 0.11),
        0.8,
    )
    teeth_color = np.array([0.85, 0.82, 0.74]) * rng.uniform(0.8, 1)
    _blend_layer(
        attributes,
        (head_model.part_labels == HeadPart.TEETH) * smoothstep(z - mouth_corner[2], 30, 0),
        teeth_color,
        0.2,
    )


def _paint_eyes(
    attributes: FloatArray, head_model: HeadModel, hair_color: FloatArray, rng: Generator
) -> None:
    x, y, z = head_model.mean.T
    abs_x, eye_center = np.abs(x), head_model.mean[head_model.anchor_indices[3:5]].mean(axis=0)
    brow_position = (abs_x - eye_center[0] - 2) / rng.uniform(21, 27)
    brow_y = (
        eye_center[1]
        - rng.uniform(17, 23)
        + rng.uniform(2, 7) * brow_position**2
        - rng.normal(0, 1.5) * brow_position
    )
    brow_alpha = smoothstep(
        np.abs(y - brow_y) / (rng.uniform(3, 6.5) - np.clip(brow_position, -1, 1)), 1.3, 0.5
    )
    brow_alpha *= smoothstep(np.abs(brow_position), 1.1, 0.8) * (z < 80) * rng.uniform(0.55, 1)
    _blend_layer(attributes, brow_alpha, hair_color * 0.8, rng.uniform(0.05, 0.45))
    lash_alpha = smoothstep(
        np.hypot((abs_x - eye_center[0]) / 15, (y - eye_center[1] + 1.5) / 6.5), 1.15, 0.8
    ) * (z < 80)
    _blend_layer(attributes, lash_alpha * rng.uniform(0.3, 0.75), (0.1, 0.07, 0.06), 0.4)

    eyeball_mask = head_model.part_labels == HeadPart.EYE
    center = abs_x[eyeball_mask].mean(), y[eyeball_mask].mean()
    radius = np.hypot(abs_x - center[0], y - center[1])
    _blend_layer(attributes, eyeball_mask.astype(np.float32), (0.82, 0.78, 0.75), 0.1)
    _blend_layer(
        attributes, eyeball_mask * smoothstep(radius, 7, 5.5), rng.choice(_IRIS_COLORS), 0.3
    )
    _blend_layer(attributes, eyeball_mask * smoothstep(radius, 3, 1.5), (0.03, 0.03, 0.03), 0.8)


def _sample_hairline_distance(head_model: HeadModel, style: str, rng: Generator) -> FloatArray:
    """Return each vertex's signed distance from a random hairline in mm; negative on bare skin."""
    x, y, z = head_model.mean.T
    azimuth = np.degrees(np.arctan2(np.abs(x), SKULL_CENTER[2] - z))
    front_y = rng.uniform(-72, -52) if style == "fringe" else rng.uniform(-105, -70)
    temple_y = front_y + rng.uniform(-10, 8)
    hairline_y = np.interp(
        azimuth,
        (0, 32, 52, 70, 80, 86, 108, 125, 180),
        (front_y, temple_y, max(temple_y, -78), -42, -12, -42, -42, 25, 50),
    )
    parting = rng.normal(0, 0.1) * x * (azimuth < 60)
    return np.asarray(hairline_y - y + parting, np.float32)
