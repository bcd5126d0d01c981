"""Simulate one capture: pose the subject, render the scene and apply the sensor model."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.random import Generator

from rangegate.lab.simulator.body import build_long_hair_mesh, build_torso_mesh
from rangegate.lab.simulator.capture_parameters import Shot, make_rotation_matrix
from rangegate.lab.simulator.expressions import sample_expression_vertices
from rangegate.lab.simulator.identity import Person
from rangegate.lab.simulator.meshes import Mesh, build_grid_mesh, merge_meshes
from rangegate.lab.simulator.occluders import build_occluder_mesh, build_raised_hand_mesh
from rangegate.lab.simulator.procedural_noise import sample_vector_noise
from rangegate.lab.simulator.sensors import Sensor, simulate_depth_measurement
from rangegate.lab.simulator.shading import rasterize_scene, render_color, render_infrared
from rangegate.matcher.arrays import BoolArray, FloatArray, PixelArray
from rangegate.matcher.scan import Scan

# The center of the head's rotation relative to the torso.
_NECK_PIVOT = np.array([0, 55, 135], np.float32)


@dataclass(frozen=True, eq=False, repr=False)
class Capture:
    """A scan and its ground truth: scan = `rotation` @ head + `translation`."""

    scan: Scan
    depth: FloatArray
    anchors: FloatArray
    rotation: FloatArray
    translation: FloatArray
    skin: BoolArray
    """Mask of the valid pixels on the head or neck, including the beard but not scalp hair."""


def capture(
    person: Person,
    shot: Shot,
    sensor: Sensor,
    rng: Generator,
    *,
    color: bool = True,
    infrared: bool = False,
    noise_rng: Generator | None = None,
) -> Capture:
    """Simulate a scan of `person` in a new session. The images do not affect the depth.

    For several frames of one session, seed `rng` identically and pass `noise_rng` for the sensor
    noise.
    """
    rotation = make_rotation_matrix(shot.yaw, shot.pitch, shot.roll)
    translation = np.array([*shot.offset, shot.distance], np.float32)
    scene = _build_scene(person, shot, rotation, translation, rng)
    if sensor.motion_mm:
        _apply_motion_distortion(scene.vertices, translation[1], sensor.motion_mm, rng)
    scene.vertices[:] += (scene.vertices[:, 2:] - shot.distance) * rng.normal(0, sensor.skew, 3)
    anchors = scene.vertices[person.head_model.anchor_indices]
    if shot.wall:
        scene = merge_meshes([scene, _build_wall_mesh(shot.distance, rng)])

    lighting_seed = int(rng.integers(2**63))
    rasterized = rasterize_scene(scene, sensor)
    buffers = rasterized.buffers
    depth = simulate_depth_measurement(buffers, sensor, shot.distance, noise_rng or rng)
    image = infrared_image = None
    if infrared:
        infrared_rng = np.random.default_rng([lighting_seed, 1])
        infrared_image = render_infrared(rasterized, sensor, infrared_rng)
    if color:
        lighting_rng = np.random.default_rng(lighting_seed)
        image = render_color(rasterized, lighting_rng)
        misregistration_px = sensor.misregistration_mm * sensor.intrinsics.fx / shot.distance
        image = _shift_image(
            image, *np.rint(lighting_rng.normal(0, misregistration_px, 2)).astype(int)
        )
    scan = Scan.from_depth(depth, sensor.intrinsics, image, infrared_image)
    return Capture(
        scan=scan,
        depth=depth,
        anchors=anchors,
        rotation=rotation,
        translation=translation,
        skin=buffers.skin_mask & scan.valid,
    )


def _build_scene(
    person: Person, shot: Shot, rotation: FloatArray, translation: FloatArray, rng: Generator
) -> Mesh:
    """Return one mesh in the camera frame: the head first, then torso, hair and occluders."""
    head_model = person.head_model
    # Rotation is divided between the neck and the whole body, which stays roughly upright.
    torso_rotation = make_rotation_matrix(
        shot.yaw * rng.uniform(0.1, 0.85) + rng.normal(0, 5),
        shot.pitch * rng.uniform(0, 0.35) + rng.normal(-2, 6),
        shot.roll * rng.uniform(0, 0.3) + rng.normal(0, 2),
    )
    rotation_difference = torso_rotation - rotation

    def pose_mesh(mesh: Mesh, torso_weights: FloatArray | float) -> Mesh:
        # The 3 x n layout is several times faster than n x 3.
        points = mesh.vertices.T
        transformed = rotation @ points + translation[:, None]
        transformed += torso_weights * (
            rotation_difference @ points - (rotation_difference @ _NECK_PIVOT)[:, None]
        )
        return replace(mesh, vertices=np.ascontiguousarray(transformed.T))

    head_vertices = sample_expression_vertices(person, shot.expression, rng)
    # Hair varies between sessions, so that it cannot serve as an identity feature.
    hair_variation = (
        rng.uniform(0.4, 1.5) + 0.3 * sample_vector_noise(head_model.mean, 25, rng)[:, :1]
    )
    hair_scale = np.where(
        head_model.mean[:, 1:2] < -20, np.abs(hair_variation), rng.uniform(0.7, 1.3)
    )
    head = Mesh(
        head_vertices + hair_scale * person.appearance.hair_displacement,
        head_model.triangles,
        person.appearance.vertex_attributes,
    )
    meshes = [
        pose_mesh(head, head_model.torso_weights),
        pose_mesh(build_torso_mesh(person, head_vertices, rng), 1.0),
    ]
    if person.appearance.hair_style == "long":
        hair = build_long_hair_mesh(person, head_vertices, rng, is_loose=shot.is_hair_loose)
        meshes.append(pose_mesh(*hair))
    if shot.hand:
        meshes.append(pose_mesh(build_raised_hand_mesh(person, rng), 1.0))
    if shot.occluder:
        meshes.append(
            pose_mesh(build_occluder_mesh(shot.occluder, person, head_vertices, rng), 0.0)
        )
    return merge_meshes(meshes)


def _apply_motion_distortion(
    vertices: FloatArray, center_y: float, motion_mm: float, rng: Generator
) -> None:
    """Shear and ripple `vertices` in place, as subject motion does in a downward laser sweep."""
    sweep_time = (vertices[:, 1] - center_y) / np.float32(150)
    tremor = np.sin(sweep_time * rng.uniform(8, 30) + rng.uniform(0, 2 * np.pi))
    for axis in range(3):
        vertices[:, axis] += (
            rng.normal(0, motion_mm) * sweep_time + rng.normal(0, motion_mm / 5) * tremor
        )


def _build_wall_mesh(distance: float, rng: Generator) -> Mesh:
    x, y = np.meshgrid(*[np.linspace(-2500, 2500, 11)] * 2)
    z = distance + rng.uniform(300, 900) + rng.uniform(-0.3, 0.3) * x + rng.normal(0, 0.05) * y
    return build_grid_mesh(
        np.stack([x, y, z], axis=-1), rng.uniform(0.4, 0.9) * rng.uniform(0.8, 1, 3)
    )


def _shift_image(image: PixelArray, row_offset: int, column_offset: int) -> PixelArray:
    height, width, _ = image.shape
    rows = image.take(np.arange(height) + row_offset, axis=0, mode="clip")
    return rows.take(np.arange(width) + column_offset, axis=1, mode="clip")
