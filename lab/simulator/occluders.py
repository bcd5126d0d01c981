"""Occluder meshes in the head frame: hands, glasses, masks, caps and fringes."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from rangegate.drivers.rendering.rasterizer import rasterize
from rangegate.lab.simulator.appearance import compute_hair_dropout
from rangegate.lab.simulator.capture_parameters import Occluder, make_rotation_matrix
from rangegate.lab.simulator.identity import Person
from rangegate.lab.simulator.meshes import Mesh, build_capsule_mesh, build_grid_mesh, merge_meshes
from rangegate.lab.simulator.procedural_noise import sample_image_noise
from rangegate.matcher.arrays import DoubleArray, FloatArray

_DRAPE_STEP_MM = 4.0


def build_raised_hand_mesh(person: Person, rng: Generator) -> Mesh:
    """Build a hand beside the head or in front of the chest, often nearer than the nose."""
    side = rng.choice((-1, 1))
    if rng.random() < 0.6:
        palm_position = (side * rng.uniform(150, 230), rng.uniform(-20, 160), rng.uniform(-130, 80))
    else:
        palm_position = (side * rng.uniform(0, 140), rng.uniform(220, 280), rng.uniform(-160, -40))
    return _build_hand_mesh(person, palm_position, rng.normal(0, 14), rng)


def build_occluder_mesh(
    occluder: Occluder, person: Person, head_vertices: FloatArray, rng: Generator
) -> Mesh:
    """Build the mesh of `occluder`, fitted to `head_vertices`."""
    nose = head_vertices[person.head_model.anchor_indices[0]]
    if occluder in ("glasses", "sunglasses"):
        return _build_glasses_mesh(person, head_vertices, occluder == "sunglasses", rng)
    if occluder == "cap":
        return _build_cap_mesh(person, head_vertices, rng)
    if occluder == "hand":
        side = rng.choice((-1, 1))
        palm_position = nose + np.array([side * rng.uniform(15, 55), rng.uniform(30, 85), -24])
        return _build_hand_mesh(person, tuple(palm_position), -side * rng.uniform(0, 55), rng)
    if occluder == "mask":
        return _build_mask_mesh(person, head_vertices, rng)
    eye_y = head_vertices[person.head_model.anchor_indices[1:], 1].mean()
    grid = _drape_grid(
        person, head_vertices, eye_y - 84, eye_y - rng.uniform(0, 16), stiffness=3, taper=0.0
    )
    strands = sample_image_noise((1, grid.shape[1]), 1.5, rng)
    grid[..., 2] += 1.5 * strands - rng.uniform(5, 10)
    grid[-1, :, 1] += 3 * np.abs(strands[0])
    return build_grid_mesh(
        grid, person.appearance.hair_color, compute_hair_dropout(person.appearance.hair_color)
    )


def _build_hand_mesh(
    person: Person, palm_position: tuple[float, ...], roll: float, rng: Generator
) -> Mesh:
    skin_color = person.appearance.skin_color
    spread, curl = rng.uniform(0, 0.5), rng.uniform(0, 0.6) ** 2
    parts = [
        build_capsule_mesh((0, 35, 0), (0, -35, 0), 42, 14, skin_color),
        build_capsule_mesh((0, 55, 4), (0, 300, rng.uniform(0, 90)), 31, 25, skin_color),
        build_capsule_mesh((30, 25, 0), (62 + 40 * spread, -25, -8), 11, 10, skin_color),
    ]
    for x, length in ((-30, 62), (-10, 78), (10, 84), (30, 76)):
        tip = (x * (1 + 2 * spread), -40 - length * (1 - curl), -length * curl)
        parts.append(build_capsule_mesh((x, -38, 0), tip, 9.5, 9, skin_color))
    hand = merge_meshes(parts)
    transform = make_rotation_matrix(rng.normal(0, 15), rng.normal(0, 8), roll)
    transform = transform * np.array([rng.choice((-1, 1)), 1, 1])  # left or right hand
    return replace(
        hand, vertices=np.asarray(hand.vertices @ transform.T + palm_position, np.float32)
    )


def _build_mask_mesh(person: Person, head_vertices: FloatArray, rng: Generator) -> Mesh:
    """Build a mask over nose and mouth, from close-fitting cloth to a rigid respirator."""
    nose = head_vertices[person.head_model.anchor_indices[0]]
    top = nose[1] - rng.uniform(10, 28)
    stiffness = int(rng.integers(2, 14))
    grid = _drape_grid(person, head_vertices, top, nose[1] + 88, stiffness, rng.uniform(0.3, 0.6))
    x, y, z = np.moveaxis(grid, -1, 0)
    # A stiff mask spans from the nose tip to the chin and the cheeks.
    slope, width = rng.uniform(0, 0.5), rng.uniform(35, 100)
    shell_z = nose[2] + (x - nose[0]) ** 2 / width + slope * np.abs(y - nose[1])
    z += rng.uniform(0, 1) ** 0.5 * np.minimum(shell_z - z, 0)
    z += rng.uniform(0, 1.5) * np.sin(y / rng.uniform(2, 5)) - rng.uniform(2, 7)
    color = np.array([0.6, 0.76, 0.88]) ** rng.uniform(0, 2) * rng.uniform(0.1, 1.1)
    return build_grid_mesh(grid, color)


def _build_cap_mesh(person: Person, head_vertices: FloatArray, rng: Generator) -> Mesh:
    """Build a cap whose peak projects over the brows."""
    eye_y = head_vertices[person.head_model.anchor_indices[1:], 1].mean()
    color = rng.uniform(0.05, 0.8) * rng.uniform(0.3, 1, 3)
    band_y = eye_y - rng.uniform(22, 45)
    crown = _drape_grid(person, head_vertices, band_y - 60, band_y, stiffness=3, taper=0.0)
    crown[..., 2] -= rng.uniform(3, 8)
    band = crown[-1]
    lateral = band[:, 0] / np.abs(band[:, 0]).max()
    edge = band * (1.15, 1, 0)
    edge[:, 1] += rng.uniform(-15, 12) + rng.uniform(4, 18) * lateral**2
    edge[:, 2] = band[:, 2].min() - rng.uniform(45, 80) + 40 * lateral**2
    peak = np.linspace(band, edge, 4)
    return merge_meshes([build_grid_mesh(crown, color), build_grid_mesh(peak, color)])


def _build_glasses_mesh(
    person: Person, head_vertices: FloatArray, has_dark_lenses: bool, rng: Generator
) -> Mesh:
    """Build the frame, and lenses only if `has_dark_lenses`, because clear ones return no depth."""
    eye_corners = head_vertices[person.head_model.anchor_indices[1:]]
    center = eye_corners.mean(axis=0)
    eye_offset_x = (eye_corners[2:, 0].mean() - eye_corners[:2, 0].mean()) / 2 + 2
    bridge_z = head_vertices[
        (np.abs(head_vertices[:, 0] - center[0]) < 6)
        & (np.abs(head_vertices[:, 1] - center[1]) < 8),
        2,
    ]
    center[2] = bridge_z.min() - 4
    radius, color = rng.uniform(1.2, 3), rng.uniform(0.03, 0.35) * rng.uniform(0.6, 1, 3)
    angles = np.linspace(0, 2 * np.pi, 11)
    x = eye_offset_x + (eye_offset_x - 8) * np.clip(1.15 * np.cos(angles), -1, 1)
    rim = np.stack([x, 2 + rng.uniform(15, 22) * np.sin(angles), x**2 / 420], axis=-1)
    segments = [*pairwise(rim), ((0, -4, 0), rim[5]), (rim[0], (78, -4, 30))]
    segments.append(((78, -4, 30), (82, 0, 115)))
    parts = [build_capsule_mesh(start, end, radius, radius, color) for start, end in segments]
    if has_dark_lenses:
        lens = np.linspace(np.broadcast_to(rim[:-1].mean(axis=0), rim.shape), rim, 3)
        # A lens reflects the sensor's light like skin, scatters it, or absorbs it.
        dropout = rng.choice((0.0, 0.5, 1.0), p=(0.4, 0.2, 0.4))
        parts.append(build_grid_mesh(lens, rng.uniform(0.02, 0.15, 3), dropout))
        center += rng.uniform((0, -3, -5), (0, 5, 4)).astype(np.float32)
    half_frame = merge_meshes(parts)
    sides = [
        np.asarray(half_frame.vertices * (side, 1, 1) + center, np.float32) for side in (-1, 1)
    ]
    return merge_meshes([replace(half_frame, vertices=vertices) for vertices in sides])


def _drape_grid(
    person: Person,
    head_vertices: FloatArray,
    top: float,
    bottom: float,
    stiffness: int,
    taper: float,
) -> DoubleArray:
    """Return a grid draped over the face from y = `top` to `bottom`, bridging concavities.

    `stiffness` sets the amount of smoothing. The lower edge is narrower by the fraction `taper`.
    """
    x, y = np.meshgrid(np.arange(-64, 65, _DRAPE_STEP_MM), np.arange(top, bottom, _DRAPE_STEP_MM))
    outer_vertices = head_vertices + person.appearance.hair_displacement
    xy = np.asarray((outer_vertices[:, :2] - (x[0, 0], top)) / _DRAPE_STEP_MM, np.float32)
    z, index, _ = rasterize(xy, outer_vertices[:, 2].copy(), person.head_model.triangles, *x.shape)
    face_depth = np.where(index < 0, 100, np.minimum(z, 100))
    cloth_depth = face_depth
    for _ in range(4 * stiffness):
        cloth_depth = np.minimum(ndimage.uniform_filter(cloth_depth, 3, mode="nearest"), face_depth)
    x = x * (1 - taper * ((y - top) / (bottom - top)) ** 3)
    grid_coordinates = [(y - top) / _DRAPE_STEP_MM, (x - x[0, 0]) / _DRAPE_STEP_MM]
    return np.stack(
        [x, y, ndimage.map_coordinates(cloth_depth, grid_coordinates, order=1, mode="nearest")],
        axis=-1,
    )
