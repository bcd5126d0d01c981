"""Statistics on noisy, incomplete block heights: pooling, Gaussian inference and regions."""

from typing import NamedTuple

import numpy as np

from rangegate.matcher.arrays import DoubleArray, FloatArray, IndexArray
from rangegate.matcher.geometry.cylindrical_map import BLOCK_COUNT
from rangegate.matcher.jit import jit_kernel

# He et al.'s "three courtyards and five eyes" partition: three rows of five regions.
REGION_COUNT = 15

# The mean face's brow line, base of the nose, and eye corners, in the face frame.
_ROW_EDGES_MM = (-48.0, 12.0)
_COLUMN_EDGES_MM = (-45.0, -16.0, 16.0, 45.0)


@jit_kernel
def pool_by_block(
    block_indices: IndexArray, height: FloatArray, weight: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the weighted mean `height` and the total `weight` of each block."""
    sums, totals = np.zeros(BLOCK_COUNT, np.float32), np.zeros(BLOCK_COUNT, np.float32)
    for i in range(len(block_indices)):
        if weight[i] > 0:
            sums[block_indices[i]] += weight[i] * height[i]
            totals[block_indices[i]] += weight[i]
    for block in range(BLOCK_COUNT):
        sums[block] /= max(totals[block], np.float32(1e-12))
    return sums, totals


class NormalEquations(NamedTuple):
    """The normal equations of the shape coefficients, without a prior."""

    information_matrix: FloatArray
    rhs: FloatArray


def build_normal_equations(
    modes: FloatArray, height: FloatArray, precision: FloatArray
) -> NormalEquations:
    """Build the weighted least-squares system for `modes` @ coefficients = `height`.

    `precision` is the inverse variance of each block's height, or zero for a missing block.
    """
    design, rhs = _build_whitened_design(modes, height, precision)
    return NormalEquations(design.T @ design, rhs)


def solve_posterior(
    equations: NormalEquations, prior_precisions: FloatArray
) -> tuple[FloatArray, DoubleArray]:
    """Return the posterior mean and the log marginal likelihood under each zero-mean prior.

    The likelihood omits the prior's determinant and the terms common to all `prior_precisions`. All
    results are NaN if a system cannot be solved.
    """
    try:
        return _solve_cholesky(*equations, prior_precisions)
    except np.linalg.LinAlgError:
        return np.full(prior_precisions.shape[:2], np.nan, np.float32), np.full(
            len(prior_precisions), np.nan
        )


@jit_kernel
def _build_whitened_design(
    modes: FloatArray, height: FloatArray, precision: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the whitened rows of `modes` for the measured blocks, and the right-hand side."""
    row_count, mode_count = 0, modes.shape[1]
    design, rhs = np.empty(modes.shape, np.float32), np.zeros(mode_count, np.float32)
    for block in range(len(modes)):
        if precision[block] != 0:
            inverse_sigma, weighted_height = (
                np.sqrt(precision[block]),
                precision[block] * height[block],
            )
            for k in range(mode_count):
                design[row_count, k] = modes[block, k] * inverse_sigma
            for k in range(mode_count):
                rhs[k] += modes[block, k] * weighted_height
            row_count += 1
    return design[:row_count], rhs


@jit_kernel
def _solve_cholesky(
    information: FloatArray, rhs: FloatArray, prior_precisions: FloatArray
) -> tuple[FloatArray, DoubleArray]:
    size = len(rhs)
    means, log_likelihoods = (
        np.empty((len(prior_precisions), size), np.float32),
        np.zeros(len(prior_precisions)),
    )
    for n in range(len(prior_precisions)):
        coefficients, factor = means[n], np.linalg.cholesky(information + prior_precisions[n])
        for i in range(size):
            row, total = factor[i], rhs[i]
            for k in range(i):
                total -= row[k] * coefficients[k]
            coefficients[i] = total / row[i]
            log_likelihoods[n] += coefficients[i] * coefficients[i] / 2 - np.log(row[i])
        for i in range(size - 1, -1, -1):
            row = factor[i]
            coefficient = coefficients[i] = coefficients[i] / row[i]
            for k in range(i):
                coefficients[k] -= row[k] * coefficient
    return means, log_likelihoods


def assign_regions(points: FloatArray) -> IndexArray:
    """Return the region index of each of `points`, in row-major order from the top left."""
    rows = np.searchsorted(_ROW_EDGES_MM, points[1])
    return np.asarray(rows * 5 + np.searchsorted(_COLUMN_EDGES_MM, points[0]), np.int32)


@jit_kernel
def compute_region_means(
    regions: IndexArray, values: FloatArray, weight: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the weighted mean of `values` and the total `weight` in each region."""
    means, totals = np.zeros(REGION_COUNT, np.float32), np.zeros(REGION_COUNT, np.float32)
    for i in range(len(regions)):
        means[regions[i]] += weight[i] * values[i]
        totals[regions[i]] += weight[i]
    for region in range(REGION_COUNT):
        means[region] /= max(totals[region], 1e-12)
    return means, totals


@jit_kernel
def compute_regional_distance(
    height: FloatArray, precision: FloatArray, regions: IndexArray, region_variance: FloatArray
) -> float:
    """Return He et al.'s weighted distance for the block residuals `height`.

    Each region is weighted by the inverse of its within-subject `region_variance`.
    """
    squared_z_scores, is_measured = np.empty_like(height), np.empty_like(height)
    for i in range(len(height)):
        squared_z_scores[i] = (
            height[i] ** 2 * precision[i] / (1 + precision[i] * region_variance[regions[i]])
        )
        is_measured[i] = precision[i] > 0
    means, block_counts = compute_region_means(regions, squared_z_scores, is_measured)
    total = total_weight = 0.0
    for region in range(REGION_COUNT):
        total += block_counts[region] / region_variance[region] * np.log(means[region] + 0.05)
        total_weight += block_counts[region] / region_variance[region]
    return total / max(total_weight, 1e-6)
