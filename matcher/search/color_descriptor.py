"""The color descriptor: a coarse map of local contrast in luminance and two opponent hues.

It needs no alignment, so hundreds of subjects can be compared at once. It is used only for
preselection, and never contributes to a calibrated score.
"""

import numpy as np
from numpy.typing import NDArray

from rangegate.matcher.arrays import FloatArray, PixelArray
from rangegate.matcher.geometry.cylindrical_map import (
    CELL_COUNT,
    MAP_COLUMNS,
    MAP_ROWS,
    get_cell_index,
    project_to_cylinder,
)
from rangegate.matcher.geometry.filters import apply_band_pass, make_gaussian_taps
from rangegate.matcher.jit import jit_kernel

ColorDescriptor = NDArray[np.int8]  # zero where the colour is not known

# Patches of about 12 x 10 mm. The two halves of the face share them, so that one half can stand in
# for the other, and light from the side cancels.
_PATCH_ROWS, _PATCH_COLUMNS = 12, 9
_GRID_SHAPE = (MAP_ROWS // _PATCH_ROWS, MAP_COLUMNS // 2 // _PATCH_COLUMNS)
COLOR_DESCRIPTOR_LENGTH = 3 * _GRID_SHAPE[0] * _GRID_SHAPE[1]

# From log RGB to brightness, red against green, and yellow against blue. Hue depends less on the
# light, so it weighs more.
_OPPONENT_MATRIX = np.array([[0.67, 0.67, 0.67], [8, -8, 0], [2, 2, -4]], np.float32)
_CENTER_TAPS, _SURROUND_TAPS = make_gaussian_taps(1.0, 0), make_gaussian_taps(2.7, 8)


def compute_color_descriptor(points: FloatArray, colors: PixelArray | None) -> ColorDescriptor:
    """Return the descriptor of the 3 x n face-frame `points` with these `colors`."""
    if colors is None:
        return np.zeros(COLOR_DESCRIPTOR_LENGTH, np.int8)
    sums = _accumulate_patches(points, colors)
    visible_mask = np.minimum(sums[3], 1).reshape(1, *_GRID_SHAPE)
    channels = _OPPONENT_MATRIX @ np.log(sums[:3] / np.maximum(sums[3], 1) + 10)
    contrast = np.tanh(
        apply_band_pass(
            channels.reshape(1, 3, *_GRID_SHAPE), visible_mask, _CENTER_TAPS, _SURROUND_TAPS
        )
    ).ravel()
    return np.asarray(np.sign(contrast) * np.ceil(127 * np.abs(contrast)), np.int8)


@jit_kernel
def compute_color_z_scores(probe: ColorDescriptor, references: ColorDescriptor) -> FloatArray:
    """Return the similarity of each of `references` to `probe`, in standard deviations.

    Their mean is subtracted first. A row without color scores zero.
    """
    reference_count, length = references.shape
    mean, count = np.zeros(length, np.float32), np.zeros(length, np.float32)
    for row in references:
        for k in range(length):
            mean[k] += np.float32(row[k])
            count[k] += np.float32(row[k] != 0)
    mean /= np.maximum(count, np.float32(1))
    valid_mask = ((probe != 0) & (2 * count > count.max())).astype(np.float32)
    centered_probe, cosines = (probe - mean) * valid_mask, np.zeros(reference_count, np.float32)
    for n in range(reference_count):
        row, product, squared_norm = references[n], np.float32(0), np.float32(0)
        for k in range(length):
            value = (np.float32(row[k]) - mean[k]) * valid_mask[k] * np.float32(row[k] != 0)
            product += value * centered_probe[k]
            squared_norm += value * value
        cosines[n] = product / np.sqrt(squared_norm + np.float32(1))
    cosines /= cosines.std() + np.float32(1e-6)
    return cosines


@jit_kernel
def _accumulate_patches(points: FloatArray, colors: PixelArray) -> FloatArray:
    """Return each patch's sums of RGB (rows 0-2) and its point count (3)."""
    sums = np.zeros((4, _GRID_SHAPE[0] * _GRID_SHAPE[1]), np.float32)
    for n in range(len(colors)):
        row, column, _ = project_to_cylinder(points[0, n], points[1, n], points[2, n])
        # Cameras write pure black where they could not map colour onto depth.
        if (
            get_cell_index(row, column) < CELL_COUNT
            and max(colors[n, 0], colors[n, 1], colors[n, 2]) > 0
        ):
            mirrored_column = min(int(column), MAP_COLUMNS - 1 - int(column))
            patch = int(row) // _PATCH_ROWS * _GRID_SHAPE[1] + mirrored_column // _PATCH_COLUMNS
            for k in range(3):
                sums[k, patch] += colors[n, k]
            sums[3, patch] += 1
    return sums
