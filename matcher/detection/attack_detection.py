"""Presentation attack detection for a sheet bent around a real nose.

A face has relief at the eye sockets, cheeks and lips, which such a sheet lacks.
"""

from functools import cache

import numpy as np

from rangegate.matcher.arrays import FloatArray
from rangegate.matcher.detection.face import Face
from rangegate.matcher.geometry.block_statistics import (
    build_normal_equations,
    pool_by_block,
    solve_posterior,
)
from rangegate.matcher.geometry.cylindrical_map import compute_block_means
from rangegate.matcher.geometry.icp import compute_radial_residuals
from rangegate.matcher.model import MorphableModel

_POLYNOMIAL_DEGREE = 4  # models the radius of a bent sheet
_BLOCK_NOISE_MM = 2.0  # assumed noise of a block's residual, for every sensor


def compute_relief_pad_score(face: Face, shape_model: MorphableModel) -> float:
    """Return the relief of `face` outside the nose, relative to that of the mean face.

    The score is about 1 for a bona fide face and about 0 for a sheet.
    """
    basis, block_mask = _build_relief_basis(shape_model)
    _, residuals, weight = compute_radial_residuals(
        face.points, shape_model.tangent_planes, np.eye(4)
    )
    residuals, block_weights = pool_by_block(face.block_indices, residuals, weight)
    precision = (block_weights > 0) * block_mask / np.float32(_BLOCK_NOISE_MM**2)
    prior = np.eye(basis.shape[1], dtype=np.float32) * np.float32(1e-4)
    prior[-1, -1] = 1  # with too little visible skin, the score tends to 1
    [coefficients], _ = solve_posterior(
        build_normal_equations(basis, residuals, precision), prior[None]
    )
    return 1 + float(coefficients[-1])


@cache
def _build_relief_basis(shape_model: MorphableModel) -> tuple[FloatArray, FloatArray]:
    """Return the regression basis and the mask of the blocks that it is fitted to.

    The columns are polynomial surfaces, followed by the mean face's residual from them.
    """
    x, y, _ = shape_model.block_points
    nose_mask = (np.abs(x) < 22) & (y > -32) & (y < 14)
    block_mask = shape_model.face_block_mask & ~nose_mask & (np.abs(x) < 58) & (y > -65) & (y < 55)
    exponents = [
        (i, j) for i in range(_POLYNOMIAL_DEGREE + 1) for j in range(_POLYNOMIAL_DEGREE + 1 - i)
    ]
    polynomials = np.column_stack([(x / 60) ** i * (y / 60) ** j for i, j in exponents])
    radius = compute_block_means(shape_model.extended_mean)
    relief = radius - polynomials @ np.linalg.lstsq(polynomials[block_mask], radius[block_mask])[0]
    return np.column_stack([polynomials, relief]).astype(np.float32), block_mask.astype(np.float32)
