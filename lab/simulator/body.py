"""Meshes of the clothed torso and of long hair, sampled per session in the upright head frame."""

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from rangegate.lab.simulator.appearance import SKULL_CENTER, compute_hair_dropout
from rangegate.lab.simulator.head_model import COLLAR_VERTEX_COUNT
from rangegate.lab.simulator.identity import Person
from rangegate.lab.simulator.meshes import Mesh, build_grid_mesh
from rangegate.lab.simulator.procedural_noise import (
    sample_image_noise,
    sample_vector_noise,
    smoothstep,
)
from rangegate.matcher.arrays import FloatArray

# Cross-sections of torso and arms, in mm: distance below the collar, half width, front z, back z.
_TORSO_RINGS = np.array(
    [
        (14, 98, -68, 66),
        (26, 130, -76, 78),
        (40, 168, -85, 88),
        (58, 196, -94, 95),
        (85, 214, -106, 100),
        (120, 224, -120, 104),
        (160, 230, -132, 104),
        (210, 234, -138, 102),
        (270, 236, -134, 98),
        (340, 236, -132, 94),
        (430, 234, -130, 90),
        (560, 225, -120, 90),
    ]
)


def build_torso_mesh(person: Person, head_vertices: FloatArray, rng: Generator) -> Mesh:
    """Build the collar, shoulders, chest and upper arms on the neck of `head_vertices`."""
    ring = ndimage.uniform_filter1d(
        head_vertices[person.head_model.collar_indices], 3, axis=0, mode="wrap"
    )
    neck = np.concatenate([ring, ring[:1]])
    center = neck.mean(axis=0)
    azimuth = np.linspace(-np.pi, np.pi, COLLAR_VERTEX_COUNT + 1)
    cos_azimuth = np.cos(azimuth)
    drop, half_width, front, back = _TORSO_RINGS.T[:, :, None]
    scale = 1 + (person.torso_scale - 1) * np.minimum(drop / 50, 1)
    x = half_width * scale * np.sin(azimuth)
    chest_scale = 1 + rng.uniform(-0.25, 0.2) * np.minimum(drop / 160, 1)
    z = np.where(cos_azimuth > 0, front * chest_scale, back) * scale * np.abs(cos_azimuth) ** 0.75
    y = drop * rng.uniform(0.8, 1.2) + (neck[:, 1] - center[1]) * np.exp(-drop / 150)
    rings = center + np.stack([x, y, z], axis=-1)
    folds = sample_vector_noise(rings.reshape(-1, 3).astype(np.float32), 40, rng).reshape(
        rings.shape
    )
    rings += rng.uniform(1, 4) * folds

    # The collar varies from a T-shirt's hem to a shirt collar or a hood, and is lowest in front.
    collar_size = rng.random() ** 2
    collar_rise = np.outer(
        4 + 30 * collar_size * (1 - 0.7 * np.maximum(cos_azimuth, 0) ** 4), (0, 1, 0)
    )
    radial = neck - center
    collar = [
        center + 0.8 * radial - collar_rise / 2,
        center + (1.05 + 0.1 * collar_size) * radial - collar_rise,
        center + (1.1 + 0.25 * collar_size) * radial - collar_rise,
        center + (1.17 + 0.25 * collar_size) * radial + (0, 3, 0),
    ]
    grid = np.concatenate([collar, rings])
    cloth_color = rng.uniform(0.08, 0.85) * (1 - rng.random() * rng.random(3))
    return build_grid_mesh(grid, cloth_color, dropout=0.03 if cloth_color[0] < 0.1 else 0.0)


def build_long_hair_mesh(
    person: Person, head_vertices: FloatArray, rng: Generator, *, is_loose: bool
) -> tuple[Mesh, FloatArray]:
    """Return a hair mesh from crown to shoulders, and each vertex's torso skinning weight."""
    appearance = person.appearance
    skull = head_vertices[person.head_model.mean[:, 1] < -55]
    half_width = np.abs(skull[:, 0]).max() + 0.6 * appearance.hair_thickness + 4
    rows, columns = 22, 49
    y = np.linspace(-115, rng.uniform(80, 320), rows, dtype=np.float32)[:, None]
    # Each side hangs beside the cheek or is tucked behind the ear. Loose hair falls forward on both
    # sides, until it is level with the cheeks.
    fullness = max(rng.uniform(-1, 1), 0) ** 0.5 if is_loose else 0
    left_angle, right_angle = np.radians(rng.uniform(52, 105 - 40 * fullness, 2))
    azimuth = np.linspace(left_angle, 2 * np.pi - right_angle, columns)
    crown = np.sqrt(1 - np.minimum((y + 45) / 92, 0) ** 2)
    strands = sample_image_noise((1, columns), 1.5, rng) + sample_image_noise(
        (rows, columns), 2.5, rng
    )
    flare = crown * (1 + rng.uniform(0, 0.3) * smoothstep(y, -20, 150) + 0.04 * strands)
    cos_azimuth = np.cos(azimuth)
    # Below the neck, the hair lies on the chest or the back.
    z_offset = 75 * smoothstep(y, 70, 240) * np.tanh(4 * cos_azimuth)
    z = SKULL_CENTER[2] - (102 + 0.5 * appearance.hair_thickness) * flare * cos_azimuth - z_offset
    z -= 32 * fullness * smoothstep(y, -110, -30) * smoothstep(cos_azimuth, -0.5, 0.3)
    # The front edges curl inward, so that the hair has volume in a frontal view.
    edge_distance = np.minimum(np.arange(columns), np.arange(columns)[::-1])
    width = half_width * flare + rng.uniform(0, 40 + 25 * fullness) * smoothstep(y, -100, 20)
    edge_offset = fullness * rng.uniform(-0.1, 0.1) if is_loose else 0
    edge_width = (0.78 + edge_offset) * half_width * crown
    width = width + (edge_width - width) * np.exp(-edge_distance / 1.5)
    grid = np.stack(np.broadcast_arrays(width * np.sin(azimuth), y, z), axis=-1)
    grid[..., 1] += 14 * smoothstep(y, 0, 150) * sample_image_noise((1, columns), 2, rng)
    color = appearance.hair_color * (1 + 0.12 * strands[..., None])
    mesh = build_grid_mesh(grid, color, compute_hair_dropout(appearance.hair_color))
    return mesh, smoothstep(mesh.vertices[:, 1], 30, 190)
