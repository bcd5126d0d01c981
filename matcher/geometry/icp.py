"""Lu and Jain's hybrid ICP, against a surface stored as a map of tangent planes.

Data association is projective: a point corresponds to the plane of the cell that it projects to, so
no search tree is needed. Each step is a flat pass over float32 rows, which the compiler vectorizes.
"""

import numpy as np

from rangegate.matcher.arrays import DoubleArray, FloatArray, IndexArray
from rangegate.matcher.geometry.cylindrical_map import (
    AXIS_Z_MM,
    get_cell_index,
    project_to_cylinder,
)
from rangegate.matcher.geometry.transforms import apply_twist
from rangegate.matcher.jit import jit_kernel

_f32 = np.float32
# Rows of the scratch array: transformed point, plane normal, signed distance and weight.
_X, _Y, _Z, _NX, _NY, _NZ, _DISTANCE, _WEIGHT = range(8)
# Where the normal is further from the radial direction, the radius is poorly constrained.
_MIN_SLOPE_COSINE = 0.2


@jit_kernel
def align_points(
    points: FloatArray,
    planes: FloatArray,
    pose: DoubleArray,
    iteration_count: int,
    max_distance_mm: float,
    hybrid: bool,
) -> tuple[float, float]:
    """Refine `pose` in place to register the 3 x n `points` to the surface `planes`.

    Points beyond `max_distance_mm` have zero weight. With `hybrid`, a point-to-point step precedes
    each point-to-plane step.

    Return the RMS point-to-plane distance (the paper's equation 1), with each distance capped at
    `max_distance_mm`, and the fraction of points that overlap the surface. Without overlap, the
    distance is infinite.
    """
    point_count = points.shape[1]
    scratch = np.empty((8, point_count), np.float32)
    cells = np.empty(point_count, np.int32)
    system = np.empty((7, 6))
    for _ in range(iteration_count):
        if hybrid:
            _associate_points(points, planes, pose, max_distance_mm, scratch, cells)
            _build_point_to_point_system(scratch, system)
            _solve_and_update_pose(system, pose)
        _associate_points(points, planes, pose, max_distance_mm, scratch, cells)
        _build_point_to_plane_system(scratch, system)
        _solve_and_update_pose(system, pose)
    _associate_points(points, planes, pose, max_distance_mm, scratch, cells)
    squared_error, overlap_count = _f32(0), _f32(0)
    for i in range(point_count):
        squared_error += min(
            scratch[_DISTANCE, i] * scratch[_DISTANCE, i], _f32(max_distance_mm * max_distance_mm)
        )
        overlap_count += scratch[_NX, i] ** 2 + scratch[_NY, i] ** 2 + scratch[_NZ, i] ** 2
    if not overlap_count > 0.5:
        return np.inf, 0.0
    return float(np.sqrt(squared_error / overlap_count)), round(overlap_count) / point_count


@jit_kernel
def compute_radial_residuals(
    points: FloatArray, planes: FloatArray, pose: DoubleArray
) -> tuple[IndexArray, FloatArray, FloatArray]:
    """Transform `points` by `pose`, and return their cells, radial residuals and weights.

    The weight is the squared cosine of the slope of `planes`, or zero where there is no surface.
    """
    point_count = points.shape[1]
    scratch = np.empty((8, point_count), np.float32)
    cells = np.empty(point_count, np.int32)
    _associate_points(points, planes, pose, np.inf, scratch, cells)
    residuals, weight = np.empty(point_count, np.float32), np.empty(point_count, np.float32)
    for i in range(point_count):
        x, z = scratch[_X, i], scratch[_Z, i] - _f32(AXIS_Z_MM)
        slope_cosine = (scratch[_NX, i] * x + scratch[_NZ, i] * z) / np.sqrt(x * x + z * z)
        is_valid = slope_cosine > _f32(_MIN_SLOPE_COSINE)
        residuals[i] = scratch[_DISTANCE, i] / slope_cosine if is_valid else _f32(0)
        weight[i] = slope_cosine * slope_cosine if is_valid else _f32(0)
    return cells, residuals, weight


@jit_kernel
def _associate_points(
    points: FloatArray,
    planes: FloatArray,
    pose: DoubleArray,
    max_distance_mm: float,
    scratch: FloatArray,
    cells: IndexArray,
) -> None:
    """Fill `scratch` and `cells` with the correspondences of `points` under `pose`."""
    point_count = points.shape[1]
    for k in range(3):
        a, b, c, translation = (
            _f32(pose[k, 0]),
            _f32(pose[k, 1]),
            _f32(pose[k, 2]),
            _f32(pose[k, 3]),
        )
        for i in range(point_count):
            scratch[k, i] = a * points[0, i] + b * points[1, i] + c * points[2, i] + translation
    for i in range(point_count):
        row, column, _ = project_to_cylinder(scratch[_X, i], scratch[_Y, i], scratch[_Z, i])
        cells[i] = get_cell_index(row, column)
    for i in range(point_count):
        cell = np.uint32(cells[i])
        for k in range(4):
            scratch[_NX + k, i] = planes[cell, k]
    inverse_max_distance = _f32(1 / max_distance_mm)
    for i in range(point_count):
        nx, ny, nz = scratch[_NX, i], scratch[_NY, i], scratch[_NZ, i]
        distance = (
            scratch[_DISTANCE, i] + nx * scratch[_X, i] + ny * scratch[_Y, i] + nz * scratch[_Z, i]
        )
        # Tukey's biweight, times the squared normal length so that an empty cell has zero weight.
        falloff = max(_f32(0), _f32(1) - (distance * inverse_max_distance) ** 2)
        scratch[_DISTANCE, i] = distance
        scratch[_WEIGHT, i] = falloff * falloff * (nx * nx + ny * ny + nz * nz)


@jit_kernel
def _build_point_to_point_system(scratch: FloatArray, system: DoubleArray) -> None:
    """Fill `system` with Besl's step for small angles, toward the nearest point of each plane."""
    n = sx = sy = sz = xx = yy = zz = xy = xz = yz = t0 = t1 = t2 = t3 = t4 = t5 = _f32(0)
    for i in range(scratch.shape[1]):
        x, y, z, w = scratch[_X, i], scratch[_Y, i], scratch[_Z, i], scratch[_WEIGHT, i]
        step = -w * scratch[_DISTANCE, i]
        dx, dy, dz = step * scratch[_NX, i], step * scratch[_NY, i], step * scratch[_NZ, i]
        n, sx, sy, sz = n + w, sx + w * x, sy + w * y, sz + w * z
        xx, yy, zz = xx + w * x * x, yy + w * y * y, zz + w * z * z
        xy, xz, yz = xy + w * x * y, xz + w * x * z, yz + w * y * z
        t0, t1, t2 = t0 + (y * dz - z * dy), t1 + (z * dx - x * dz), t2 + (x * dy - y * dx)
        t3, t4, t5 = t3 + dx, t4 + dy, t5 + dz
    zero = _f32(0)
    _set_row(system, 0, (yy + zz, zero, zero, zero, zero, zero))
    _set_row(system, 1, (-xy, xx + zz, zero, zero, zero, zero))
    _set_row(system, 2, (-xz, -yz, xx + yy, zero, zero, zero))
    _set_row(system, 3, (zero, sz, -sy, n, zero, zero))
    _set_row(system, 4, (-sz, zero, sx, zero, n, zero))
    _set_row(system, 5, (sy, -sx, zero, zero, zero, n))
    _set_row(system, 6, (t0, t1, t2, t3, t4, t5))


@jit_kernel
def _build_point_to_plane_system(scratch: FloatArray, system: DoubleArray) -> None:
    """Fill `system` with Chen's normal equations, for the Jacobian (a, ..., f) = (p x n, n)."""
    aa = ba = bb = ca = cb = cc = da = db = dc = dd = ea = eb = ec = ed = ee = _f32(0)
    fa = fb = fc = fd = fe = ff = ha = hb = hc = hd = he = hf = _f32(0)
    for i in range(scratch.shape[1]):
        x, y, z, w = scratch[_X, i], scratch[_Y, i], scratch[_Z, i], scratch[_WEIGHT, i]
        d, e, f = scratch[_NX, i], scratch[_NY, i], scratch[_NZ, i]
        a, b, c = y * f - z * e, z * d - x * f, x * e - y * d
        h = -w * scratch[_DISTANCE, i]
        aa, ba, bb = aa + w * a * a, ba + w * b * a, bb + w * b * b
        ca, cb, cc = ca + w * c * a, cb + w * c * b, cc + w * c * c
        da, db, dc, dd = da + w * d * a, db + w * d * b, dc + w * d * c, dd + w * d * d
        ea, eb, ec = ea + w * e * a, eb + w * e * b, ec + w * e * c
        ed, ee = ed + w * e * d, ee + w * e * e
        fa, fb, fc = fa + w * f * a, fb + w * f * b, fc + w * f * c
        fd, fe, ff = fd + w * f * d, fe + w * f * e, ff + w * f * f
        ha, hb, hc = ha + h * a, hb + h * b, hc + h * c
        hd, he, hf = hd + h * d, he + h * e, hf + h * f
    zero = _f32(0)
    _set_row(system, 0, (aa, zero, zero, zero, zero, zero))
    _set_row(system, 1, (ba, bb, zero, zero, zero, zero))
    _set_row(system, 2, (ca, cb, cc, zero, zero, zero))
    _set_row(system, 3, (da, db, dc, dd, zero, zero))
    _set_row(system, 4, (ea, eb, ec, ed, ee, zero))
    _set_row(system, 5, (fa, fb, fc, fd, fe, ff))
    _set_row(system, 6, (ha, hb, hc, hd, he, hf))


@jit_kernel
def _set_row(system: DoubleArray, row: int, values: tuple[np.float32, ...]) -> None:
    for k in range(6):
        system[row, k] = values[k]


@jit_kernel
def _solve_and_update_pose(system: DoubleArray, pose: DoubleArray) -> None:
    """Solve `system` by LDL' decomposition and apply the resulting twist to `pose`.

    Rows 0 to 5 hold the lower triangle and row 6 the right-hand side. LAPACK's call overhead would
    exceed the cost of the rest of the iteration.
    """
    for j in range(6):
        # Damping keeps the system solvable when the overlap is featureless or empty.
        inverse_pivot = 1 / (system[j, j] + 1e-3)
        for i in range(6, j, -1):
            factor = system[i, j] * inverse_pivot
            for k in range(j + 1, min(i + 1, 6)):
                system[i, k] -= factor * system[k, j]
            system[i, j] = factor
    for j in range(4, -1, -1):
        for i in range(j + 1, 6):
            system[6, j] -= system[i, j] * system[6, i]
    apply_twist(pose, system[6])
