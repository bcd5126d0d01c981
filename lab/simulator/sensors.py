"""Range sensor models: the noise, dropout and quantization applied to an ideal depth image."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from rangegate.lab.simulator.procedural_noise import sample_image_noise
from rangegate.matcher.arrays import BoolArray, FloatArray
from rangegate.matcher.jit import jit_finite_kernel
from rangegate.matcher.scan import Intrinsics

_MIN_ABSORBING_DROPOUT = 0.95  # from this dropout, as of a dark lens, no sensor gets a reading


@dataclass(frozen=True)
class Sensor:
    """Parameters of a range sensor, with lengths in mm.

    `min_distance_mm` and `max_distance_mm` bound the subject's position, not the measuring range.
    """

    kind: Literal["laser", "stereo", "tof"]
    width: int
    height: int
    intrinsics: Intrinsics
    min_distance_mm: float
    max_distance_mm: float
    noise_range_mm: tuple[float, float]
    """Range from which each capture samples its depth noise. For stereo, the noise at 1 m."""
    quantization_steps_mm: tuple[float, ...]
    """Each capture samples one of these depth steps. Steps over 4 mm occur only beyond 1 m."""
    baseline_mm: float = 0.0
    """Distance from the lens to the laser or second lens, which sets the width of shadows."""
    motion_mm: float = 0.0
    """Typical subject motion during the laser sweep."""
    misregistration_mm: float = 0.0
    """Typical offset between the color and depth images."""
    skew: float = 0.0
    """Typical relative shear and stretch of the relief, due to calibration error."""


def _make_centered_intrinsics(width: int, height: int, focal_px: float) -> Intrinsics:
    return Intrinsics(focal_px, focal_px, (width - 1) / 2, (height - 1) / 2)


_VIVID = Sensor(
    kind="laser",
    width=320,
    height=240,
    intrinsics=_make_centered_intrinsics(320, 240, 970.0),
    min_distance_mm=1100.0,
    max_distance_mm=1700.0,
    noise_range_mm=(0.15, 0.4),
    quantization_steps_mm=(0.1,),
    baseline_mm=200.0,
    motion_mm=0.6,
    misregistration_mm=1.2,
)
SENSORS: dict[str, Sensor] = {
    "vivid": _VIVID,
    "vivid-fine": replace(
        _VIVID, width=640, height=480, intrinsics=_make_centered_intrinsics(640, 480, 1940.0)
    ),
    "stereo": Sensor(
        kind="stereo",
        width=288,
        height=320,
        intrinsics=_make_centered_intrinsics(288, 320, 385.0),
        min_distance_mm=250.0,
        max_distance_mm=1000.0,
        noise_range_mm=(1.3, 3.8),
        quantization_steps_mm=(0.1, 1.0),
        baseline_mm=50.0,
        misregistration_mm=0.8,
        skew=0.02,
    ),
    "tof": Sensor(
        kind="tof",
        width=192,
        height=192,
        intrinsics=_make_centered_intrinsics(192, 192, 365.0),
        min_distance_mm=550.0,
        max_distance_mm=1300.0,
        noise_range_mm=(1.0, 2.5),
        quantization_steps_mm=(1.0, 4.0, 4.0, 4.0, 8.0, 8.0, 8.0, 8.0, 8.0, 8.0),
        misregistration_mm=2.0,
        skew=0.03,
    ),
}


class GeometryBuffers(NamedTuple):
    """Ground-truth geometry per pixel. All buffers are zero on the background."""

    depth: FloatArray
    incidence_cosine: FloatArray
    """The cosine between the surface normal and the line of sight."""
    dropout: FloatArray
    skin_mask: BoolArray


def simulate_depth_measurement(
    buffers: GeometryBuffers, sensor: Sensor, distance_mm: float, rng: Generator
) -> FloatArray:
    """Return the depth image that `sensor` measures for `buffers`, with a face at `distance_mm`."""
    simulate_sensor = {
        "laser": _simulate_laser,
        "stereo": _simulate_stereo,
        "tof": _simulate_time_of_flight,
    }[sensor.kind]
    depth, valid_mask = simulate_sensor(buffers, sensor, distance_mm, rng)
    valid_mask &= buffers.dropout < _MIN_ABSORBING_DROPOUT
    steps = [step for step in sensor.quantization_steps_mm if step <= 4 or distance_mm > 1000]
    steps = steps or list(sensor.quantization_steps_mm)
    step = np.float32(rng.choice(steps))
    return np.asarray(np.rint(depth / step) * step * (valid_mask & (buffers.depth > 0)), np.float32)


def _simulate_laser(
    buffers: GeometryBuffers, sensor: Sensor, distance_mm: float, rng: Generator
) -> tuple[FloatArray, BoolArray]:
    shape, pixel_size_mm = buffers.depth.shape, distance_mm / sensor.intrinsics.fx
    noise_sigma = (
        rng.uniform(*sensor.noise_range_mm)
        * (1 + 3 * buffers.dropout)
        / np.sqrt(buffers.incidence_cosine + 0.05)
    )
    depth = buffers.depth + noise_sigma * rng.standard_normal(shape, np.float32)
    # The laser stripe drops out in patches, on dark surfaces and at grazing incidence.
    dropout_noise = sample_image_noise(shape, max(rng.uniform(2.5, 5) / pixel_size_mm, 1), rng)
    valid_mask = dropout_noise > 4.8 * np.sqrt(buffers.dropout * rng.uniform(0.3, 1.1)) - 3.3
    valid_mask &= buffers.incidence_cosine > rng.uniform(0.1, 0.28) + 0.03 * dropout_noise
    disparity_scale = sensor.intrinsics.fy * sensor.baseline_mm
    flip = slice(None, None, int(rng.choice((-1, 1))))
    valid_mask &= _compute_unshadowed_mask(buffers.depth[flip].T, disparity_scale).T[flip]

    # Spikes are most likely on eyes, teeth, hair and the silhouette.
    spike_indices = rng.integers(depth.size, size=int(depth.size * rng.uniform(0.002, 0.03)))
    spike_probability = (
        0.03
        + buffers.dropout.flat[spike_indices]
        + (buffers.incidence_cosine.flat[spike_indices] < 0.35)
    )
    spike_indices = spike_indices[rng.random(len(spike_indices)) < spike_probability]
    depth.flat[spike_indices] += rng.laplace(0, 7, len(spike_indices))
    return depth, valid_mask


def _simulate_stereo(
    buffers: GeometryBuffers, sensor: Sensor, distance_mm: float, rng: Generator
) -> tuple[FloatArray, BoolArray]:
    shape = buffers.depth.shape
    fine_noise = sample_image_noise(shape, rng.uniform(3, 6), rng)
    error = 0.8 * fine_noise + 0.6 * sample_image_noise(shape, rng.uniform(8, 16), rng)
    error *= (
        rng.uniform(*sensor.noise_range_mm)
        * 1e-6
        * buffers.depth**2
        * (1.6 - 0.6 * buffers.incidence_cosine)
    )
    # Block matching smooths features smaller than its window.
    depth = _smooth_depth(buffers.depth, rng.uniform(0.3, 1), 15.0)
    depth = _smooth_depth(depth, 1.0, 15.0) + error
    valid_mask = _compute_unshadowed_mask(
        buffers.depth[:, ::-1], sensor.intrinsics.fx * sensor.baseline_mm
    )[:, ::-1]
    valid_mask &= buffers.incidence_cosine > rng.uniform(0.12, 0.3) + 0.06 * fine_noise
    return depth, valid_mask & (fine_noise > 4 * buffers.dropout - 3.8)


def _simulate_time_of_flight(
    buffers: GeometryBuffers, sensor: Sensor, distance_mm: float, rng: Generator
) -> tuple[FloatArray, BoolArray]:
    shape, pixel_size_mm = buffers.depth.shape, distance_mm / sensor.intrinsics.fx
    # Mixed pixels: one that straddles a depth edge reports an intermediate range.
    depth = _smooth_depth(buffers.depth, rng.uniform(0.1, 0.45), rng.uniform(100, 260))
    depth += _simulate_multipath(buffers, distance_mm, pixel_size_mm, rng)
    noise_sigma = (
        rng.uniform(*sensor.noise_range_mm)
        * (1 + buffers.dropout)
        / np.sqrt(buffers.incidence_cosine + 0.1)
    )
    # The camera's internal filter correlates neighboring pixels, to a varying degree.
    correlated_gain = rng.uniform(0.3, 1) ** 0.5
    white_noise = (1 - correlated_gain**2) ** 0.5 * rng.standard_normal(shape, np.float32)
    depth += noise_sigma * (
        white_noise + correlated_gain * sample_image_noise(shape, rng.uniform(1.3, 2.2), rng)
    )

    foreground = buffers.depth > 0
    interior = np.roll(foreground, 1, 0) & np.roll(foreground, -1, 0) & np.roll(foreground, 1, 1)
    edge_indices = np.flatnonzero(foreground & ~(interior & np.roll(foreground, -1, 1)))
    depth.flat[edge_indices] += rng.exponential(rng.uniform(4, 30), len(edge_indices))
    min_incidence = 0.35 * rng.random() ** 3 * rng.random(shape, np.float32)
    return depth, buffers.incidence_cosine > min_incidence


def _simulate_multipath(
    buffers: GeometryBuffers, distance_mm: float, pixel_size_mm: float, rng: Generator
) -> FloatArray:
    """Return the view-dependent depth bias caused by interreflections within the face."""
    head_mask = ((buffers.depth > 0) & (np.abs(buffers.depth - distance_mm - 40) < 90)).astype(
        np.float32
    )
    window_size = 2 * int(rng.uniform(9, 18) / pixel_size_mm) + 1
    relief = (buffers.depth - np.float32(distance_mm)) * head_mask
    weight = ndimage.uniform_filter(head_mask, window_size) + 1e-3
    concavity = relief - head_mask * ndimage.uniform_filter(relief, window_size) / weight
    # Concavities may read shallower, or deeper because of the longer light path.
    bias = (-1 if rng.random() < 0.6 else 1) * np.tanh(concavity / 6) * buffers.incidence_cosine
    bias += 0.3 * sample_image_noise(head_mask.shape, 35 / pixel_size_mm, rng)
    bias += rng.uniform(0, 0.4) * sample_image_noise(head_mask.shape, 12 / pixel_size_mm, rng)
    # Oblique skin returns little direct light, so its depth is overestimated and noisier.
    slant_bias = rng.normal(5, 3) + rng.uniform(0, 3) * sample_image_noise(
        head_mask.shape, 14 / pixel_size_mm, rng
    )
    # A specular reflection returns earlier than subsurface-scattered light.
    specular_bias = rng.uniform(1, 7) * buffers.incidence_cosine ** rng.uniform(4, 12)
    return np.asarray(
        rng.uniform(1, 3.5) * bias + slant_bias * (1 - buffers.incidence_cosine) - specular_bias,
        np.float32,
    )


@jit_finite_kernel
def _compute_unshadowed_mask(depth: FloatArray, disparity_scale: float) -> BoolArray:
    """Return the pixels of `depth` that are visible from a second viewpoint toward column 0.

    `disparity_scale` is the focal length times the baseline.
    """
    unshadowed = np.zeros(depth.shape, np.bool_)
    for row in range(depth.shape[0]):
        max_column = -1e9
        for column in range(depth.shape[1]):
            if depth[row, column] > 0:
                projected_column = column + disparity_scale / depth[row, column]
                unshadowed[row, column] = projected_column > max_column - 0.3
                max_column = max(max_column, projected_column)
    return unshadowed


@jit_finite_kernel
def _smooth_depth(depth: FloatArray, weight: float, max_step_mm: float) -> FloatArray:
    """Blend each pixel of `depth` with its eight neighbors within `max_step_mm`, by `weight`."""
    smoothed = depth.copy()
    for row in range(1, depth.shape[0] - 1):
        for column in range(1, depth.shape[1] - 1):
            center = depth[row, column]
            if center == 0:
                continue
            weighted_sum, total_weight = 0.0, 1.0
            for di in range(-1, 2):
                for dj in range(-1, 2):
                    step = depth[row + di, column + dj] - center
                    if (di or dj) and abs(step) < max_step_mm:
                        neighbor_weight = weight * weight if di and dj else weight
                        weighted_sum += neighbor_weight * step
                        total_weight += neighbor_weight
            smoothed[row, column] += weighted_sum / total_weight
    return smoothed
