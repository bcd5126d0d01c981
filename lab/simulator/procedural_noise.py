"""Value noise in two and three dimensions, and the smoothstep function."""

import numpy as np
from numpy.random import Generator

from rangegate.matcher.arrays import FloatArray
from rangegate.matcher.jit import jit_finite_kernel

# Interpolation scales the standard deviation of independent values by this, per dimension.
_INTERPOLATION_GAIN = 0.862
_LATTICE_PERIOD = 16


def smoothstep(values: FloatArray, start: float, end: float) -> FloatArray:
    """Map `values` smoothly from 0 at `start` to 1 at `end`, which may be less than `start`."""
    t = np.clip((values - np.float32(start)) / np.float32(end - start), 0, 1)
    return np.asarray(t * t * (3 - 2 * t), np.float32)


def sample_vector_noise(points: FloatArray, cell_size: float, rng: Generator) -> FloatArray:
    """Sample a unit-variance 3-vector at each of `points`, correlated over `cell_size` mm."""
    lattice = rng.standard_normal(
        (_LATTICE_PERIOD, _LATTICE_PERIOD, _LATTICE_PERIOD, 3), np.float32
    )
    lattice /= _INTERPOLATION_GAIN**3
    return _sample_volume(lattice, points, np.float32(1 / cell_size), rng.random(3, np.float32))


def sample_image_noise(shape: tuple[int, ...], cell_size: float, rng: Generator) -> FloatArray:
    """Sample a unit-variance noise image of `shape`, correlated over `cell_size` pixels."""
    height, width = shape
    lattice = rng.standard_normal(
        (int(height / cell_size) + 4, int(width / cell_size) + 4), np.float32
    )
    lattice /= _INTERPOLATION_GAIN**2
    return _sample_plane(lattice, height, width, 1 / cell_size, rng.random(), rng.random())


@jit_finite_kernel
def _split_coordinate(position: float) -> tuple[int, np.float32]:
    """Return the lattice cell of `position` and its smoothstep interpolation weight."""
    cell_index = np.floor(position)
    t = position - cell_index
    return int(cell_index), np.float32(t * t * (3 - 2 * t))


@jit_finite_kernel
def _sample_volume(
    lattice: FloatArray, points: FloatArray, scale: np.float32, offset: FloatArray
) -> FloatArray:
    values = np.empty((len(points), 3), np.float32)
    index_mask = _LATTICE_PERIOD - 1
    for p in range(len(points)):
        i, u = _split_coordinate(points[p, 0] * scale + offset[0])
        j, v = _split_coordinate(points[p, 1] * scale + offset[1])
        k, w = _split_coordinate(points[p, 2] * scale + offset[2])
        x = y = z = np.float32(0)
        one = np.float32(1)
        for a in range(2):
            for b in range(2):
                for c in range(2):
                    weight = (u if a else one - u) * (v if b else one - v) * (w if c else one - w)
                    ia, jb, kc = (i + a) & index_mask, (j + b) & index_mask, (k + c) & index_mask
                    x += weight * lattice[ia, jb, kc, 0]
                    y += weight * lattice[ia, jb, kc, 1]
                    z += weight * lattice[ia, jb, kc, 2]
        values[p, 0], values[p, 1], values[p, 2] = x, y, z
    return values


@jit_finite_kernel
def _sample_plane(
    lattice: FloatArray,
    height: int,
    width: int,
    scale: float,
    row_offset: float,
    column_offset: float,
) -> FloatArray:
    rows = np.empty((len(lattice), width), np.float32)
    for column in range(width):
        j, v = _split_coordinate(column * scale + column_offset)
        for i in range(len(lattice)):
            rows[i, column] = lattice[i, j] + v * (lattice[i, j + 1] - lattice[i, j])
    image = np.empty((height, width), np.float32)
    for row in range(height):
        i, u = _split_coordinate(row * scale + row_offset)
        for column in range(width):
            image[row, column] = rows[i, column] + u * (rows[i + 1, column] - rows[i, column])
    return image
