"""Rasterize a mesh into geometry buffers, and shade it in color and in infrared."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from rangegate.drivers.rendering.rasterizer import compute_vertex_normals, rasterize
from rangegate.lab.simulator.capture_parameters import make_rotation_matrix
from rangegate.lab.simulator.meshes import DROPOUT_CHANNEL, SKIN_CHANNEL, Mesh
from rangegate.lab.simulator.sensors import GeometryBuffers, Sensor
from rangegate.matcher.arrays import (
    BoolArray,
    DoubleArray,
    FloatArray,
    IndexArray,
    IntensityArray,
    PixelArray,
)
from rangegate.matcher.jit import jit_finite_kernel

_NEAR_PLANE_MM = 40.0


class RasterizedScene(NamedTuple):
    buffers: GeometryBuffers
    triangle_indices: IndexArray  # per pixel; negative on the background
    barycentrics: FloatArray
    triangles: IndexArray
    vertex_attributes: FloatArray
    normal_map: FloatArray


def rasterize_scene(scene: Mesh, sensor: Sensor) -> RasterizedScene:
    """Return the geometry of `scene` as seen by `sensor`."""
    intrinsics, triangles = sensor.intrinsics, scene.triangles
    x, y, z = scene.vertices.T
    if z.min() < _NEAR_PLANE_MM:
        triangles = triangles[(z >= _NEAR_PLANE_MM)[triangles].all(axis=1)]
    # Inverse depth, unlike depth, is linear in screen space.
    inverse_z = 1 / np.maximum(z, _NEAR_PLANE_MM)
    xy = np.stack(
        [
            x * inverse_z * intrinsics.fx + intrinsics.cx,
            y * inverse_z * intrinsics.fy + intrinsics.cy,
        ],
        -1,
    )
    z_buffer, triangle_indices, barycentrics = rasterize(
        xy, -inverse_z, triangles, sensor.height, sensor.width
    )
    vertex_normals = compute_vertex_normals(scene.vertices, triangles)
    pinhole = np.array([intrinsics.fx, intrinsics.fy, intrinsics.cx, intrinsics.cy], np.float32)
    depth, incidence, dropout, skin_mask, normal_map = _fill_geometry_buffers(
        z_buffer,
        triangle_indices,
        barycentrics,
        triangles,
        vertex_normals,
        scene.vertex_attributes,
        pinhole,
    )
    return RasterizedScene(
        buffers=GeometryBuffers(depth, incidence, dropout, skin_mask),
        triangle_indices=triangle_indices,
        barycentrics=barycentrics,
        triangles=triangles,
        vertex_attributes=scene.vertex_attributes,
        normal_map=normal_map,
    )


def render_color(scene: RasterizedScene, rng: Generator) -> PixelArray:
    """Shade `scene` under lighting that `rng` samples."""
    light_direction = -make_rotation_matrix(rng.normal(0, 30), rng.normal(-20, 18), 0)[:, 2]
    ambient = rng.uniform(0.25, 0.7)
    phong_parameters = np.array(
        [ambient, 1.05 - ambient, rng.uniform(0.02, 0.14), rng.uniform(10, 40)]
    )
    warmth = rng.normal(0, 0.05)
    gain = 255 * rng.uniform(0.65, 1.1) * np.array([1 + warmth, rng.normal(1, 0.015), 1 - warmth])
    image_noise = rng.uniform(2, 10) * (rng.random(scene.triangle_indices.shape, np.float32) - 0.5)
    background = rng.uniform(0.03, 0.4)
    return _shade_phong(
        scene.triangle_indices,
        scene.barycentrics,
        scene.triangles,
        scene.vertex_attributes,
        scene.normal_map,
        light_direction,
        phong_parameters,
        gain,
        image_noise,
        background,
    )


def render_infrared(scene: RasterizedScene, sensor: Sensor, rng: Generator) -> IntensityArray:
    """Shade `scene` under the sensor's own light. A stereo camera's projector adds dots."""
    depth, incidence_cosine, *_ = scene.buffers
    corner_albedo = scene.vertex_attributes[scene.triangles[scene.triangle_indices], 0]
    # Melanin absorbs little infrared, so skin and hair are lighter than in red light.
    albedo = np.maximum((corner_albedo * scene.barycentrics).sum(-1), 0) ** rng.uniform(0.4, 0.8)
    # Skin scatters infrared below its surface, which softens the shading.
    shading = np.maximum(incidence_cosine, 0) ** rng.uniform(0.4, 1)
    intensity = albedo * shading * (depth > 0) * (500 / np.maximum(depth, 500)) ** 2
    if sensor.kind == "stereo":
        dots = (rng.random(depth.shape) < rng.uniform(0.02, 0.06)).astype(np.float32)
        intensity *= 0.4 + rng.uniform(1, 3) * ndimage.gaussian_filter(dots, rng.uniform(0.4, 0.7))
    counts = rng.poisson(rng.uniform(4000, 30_000) * ndimage.gaussian_filter(intensity, 0.4))
    return np.asarray(np.minimum(counts, 0xFFFF), np.uint16)


@jit_finite_kernel
def _fill_geometry_buffers(
    z_buffer: FloatArray,
    triangle_indices: IndexArray,
    barycentrics: FloatArray,
    triangles: IndexArray,
    vertex_normals: FloatArray,
    attributes: FloatArray,
    pinhole: FloatArray,
) -> tuple[FloatArray, FloatArray, FloatArray, BoolArray, FloatArray]:
    depth, incidence, dropout = (
        np.zeros_like(z_buffer),
        np.zeros_like(z_buffer),
        np.zeros_like(z_buffer),
    )
    skin_mask = np.zeros(triangle_indices.shape, np.bool_)
    normal_map = np.zeros_like(barycentrics)
    for row in range(triangle_indices.shape[0]):
        for column in range(triangle_indices.shape[1]):
            if triangle_indices[row, column] < 0:
                continue
            x = y = z = dropout_value = skin_value = 0.0
            for corner in range(3):
                v, w = (
                    triangles[triangle_indices[row, column], corner],
                    barycentrics[row, column, corner],
                )
                x, y, z = (
                    x + w * vertex_normals[v, 0],
                    y + w * vertex_normals[v, 1],
                    z + w * vertex_normals[v, 2],
                )
                dropout_value += w * attributes[v, DROPOUT_CHANNEL]
                skin_value += w * attributes[v, SKIN_CHANNEL]
            rx, ry = (column - pinhole[2]) / pinhole[0], (row - pinhole[3]) / pinhole[1]
            normal_dot_ray = x * rx + y * ry + z
            # Surfaces are two-sided, so flip each normal toward the sensor.
            scale = (-1.0 if normal_dot_ray > 0 else 1.0) / np.sqrt(x * x + y * y + z * z + 1e-12)
            normal_map[row, column, 0], normal_map[row, column, 1] = x * scale, y * scale
            normal_map[row, column, 2] = z * scale
            depth[row, column] = -1 / z_buffer[row, column]
            incidence[row, column] = -normal_dot_ray * scale / np.sqrt(rx * rx + ry * ry + 1)
            dropout[row, column] = max(dropout_value, 0.0)
            skin_mask[row, column] = skin_value > 0.5
    return depth, incidence, dropout, skin_mask, normal_map


@jit_finite_kernel
def _shade_phong(
    triangle_indices: IndexArray,
    barycentrics: FloatArray,
    triangles: IndexArray,
    attributes: FloatArray,
    normal_map: FloatArray,
    light_direction: FloatArray,
    phong_parameters: DoubleArray,
    gain: DoubleArray,
    image_noise: FloatArray,
    background: float,
) -> PixelArray:
    ambient, diffuse, specular, shininess = phong_parameters
    image = np.empty(barycentrics.shape, np.uint8)
    for row in range(triangle_indices.shape[0]):
        for column in range(triangle_indices.shape[1]):
            triangle = triangle_indices[row, column]
            x, y, z = (
                normal_map[row, column, 0],
                normal_map[row, column, 1],
                normal_map[row, column, 2],
            )
            lambert = max(
                x * light_direction[0] + y * light_direction[1] + z * light_direction[2], 0.0
            )
            reflection = light_direction[2] - 2 * lambert * z
            highlight = (
                specular * reflection**shininess if triangle >= 0 and reflection > 0.7 else 0.0
            )
            # Ambient light is stronger from the front and from above.
            irradiance = ambient * (0.75 - 0.25 * z - 0.15 * y) + diffuse * lambert
            for channel in range(3):
                value = background
                if triangle >= 0:
                    albedo = 0.0
                    for corner in range(3):
                        albedo += (
                            barycentrics[row, column, corner]
                            * attributes[triangles[triangle, corner], channel]
                        )
                    value = albedo * irradiance + highlight
                value = value * gain[channel] + image_noise[row, column]
                image[row, column, channel] = int(min(max(value, 0.0), 255.0))
    return image
