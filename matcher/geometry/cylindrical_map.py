"""The face frame, and the cylindrical map that represents every surface.

The frame has its origin near the nose tip and the axes of a frontal scan. A surface is stored as
its radius from a vertical axis behind the face. Columns are uniform in sin(angle / 2), which needs
no arctangent and gives the nose the highest resolution. Stored templates depend on these constants.
"""

import numpy as np

from rangegate.matcher.arrays import FloatArray, IndexArray
from rangegate.matcher.jit import jit_kernel

MAP_ROWS, MAP_COLUMNS = 168, 180
CELL_COUNT = MAP_ROWS * MAP_COLUMNS
AXIS_Z_MM = 95.0
MAP_TOP_MM = -86.0  # rows are 1 mm apart
MAP_HALF_WIDTH = 0.66  # sin(angle / 2) at the edge, just short of the ears

# Surfaces are pooled and scored in blocks of cells, each about 4 x 5 mm.
BLOCK_SIZE = 4  # cells per side
BLOCK_GRID_SHAPE = (MAP_ROWS // BLOCK_SIZE, MAP_COLUMNS // BLOCK_SIZE)
BLOCK_COUNT = BLOCK_GRID_SHAPE[0] * BLOCK_GRID_SHAPE[1]

_CELL_ROWS, _CELL_COLUMNS = np.divmod(np.arange(CELL_COUNT), MAP_COLUMNS)
CELL_TO_BLOCK = (
    _CELL_ROWS // BLOCK_SIZE * BLOCK_GRID_SHAPE[1] + _CELL_COLUMNS // BLOCK_SIZE
).astype(np.int32)
_COLUMN_ANGLES = 2 * np.arcsin(
    ((np.arange(MAP_COLUMNS) + 0.5) * 2 / MAP_COLUMNS - 1) * MAP_HALF_WIDTH
)
_SIN, _COS = np.sin(_COLUMN_ANGLES).astype(np.float32), np.cos(_COLUMN_ANGLES).astype(np.float32)
_ANGLE_STEPS = np.gradient(_COLUMN_ANGLES).astype(np.float32)
_f32 = np.float32


@jit_kernel
def project_to_cylinder(
    x: np.float32, y: np.float32, z: np.float32
) -> tuple[np.float32, np.float32, np.float32]:
    """Return the row, column and radius of a point. Cell (i, j) spans [i, i + 1) x [j, j + 1)."""
    forward = _f32(AXIS_Z_MM) - z
    radius = np.sqrt(x * x + forward * forward)
    half_sine = x / np.sqrt(_f32(2) * radius * (radius + forward))
    return (
        y - _f32(MAP_TOP_MM),
        half_sine * _f32(MAP_COLUMNS / 2 / MAP_HALF_WIDTH) + _f32(MAP_COLUMNS / 2),
        radius,
    )


@jit_kernel
def get_cell_index(row: np.float32, column: np.float32) -> np.int32:
    """Return the flat cell index, or CELL_COUNT if `row` or `column` is out of range or NaN."""
    inside = (row >= 0) & (row < _f32(MAP_ROWS)) & (column >= 0) & (column < _f32(MAP_COLUMNS))
    return np.int32(
        np.floor(row) * _f32(MAP_COLUMNS) + np.floor(column) if inside else _f32(CELL_COUNT)
    )


@jit_kernel
def points_to_cylindrical(points: FloatArray) -> FloatArray:
    """Return the rows, columns and radii of 3 x n `points`."""
    coordinates = np.empty_like(points)
    for i in range(points.shape[1]):
        coordinates[0, i], coordinates[1, i], coordinates[2, i] = project_to_cylinder(
            points[0, i], points[1, i], points[2, i]
        )
    return coordinates


def radius_map_to_points(radius_map: FloatArray) -> FloatArray:
    """Convert `radius_map` to 3 x CELL_COUNT points."""
    y = np.broadcast_to(
        np.arange(MAP_ROWS, dtype=_f32)[:, None] + (MAP_TOP_MM + 0.5), radius_map.shape
    )
    return np.stack([radius_map * _SIN, y, AXIS_Z_MM - radius_map * _COS]).reshape(3, CELL_COUNT)


def compute_block_means(cells: FloatArray) -> FloatArray:
    """Average the map `cells`, which may have channels, into a flat array of blocks."""
    tiles = cells.reshape(BLOCK_GRID_SHAPE[0], BLOCK_SIZE, BLOCK_GRID_SHAPE[1], BLOCK_SIZE, -1)
    return np.asarray(tiles.mean((1, 3)), np.float32).reshape(BLOCK_COUNT, *cells.shape[2:])


@jit_kernel
def compute_tangent_planes(radius_map: FloatArray) -> FloatArray:
    """Return the outward unit normal and the offset of each cell of `radius_map`.

    normal . p + offset is the signed distance of p from the plane. Empty cells are zero, as is one
    extra entry for points outside the map.
    """
    planes = np.empty((CELL_COUNT + 1, 4), np.float32)
    planes[:MAP_COLUMNS] = planes[CELL_COUNT - MAP_COLUMNS :] = 0
    # One plane per column, so that the loop vectorizes.
    row_planes = np.zeros((4, MAP_COLUMNS), np.float32)
    for i in range(1, MAP_ROWS - 1):
        y = _f32(i + MAP_TOP_MM + 0.5)
        upper, middle, lower = radius_map[i - 1], radius_map[i], radius_map[i + 1]
        for k in range(MAP_COLUMNS - 2):
            j = k + 1
            left, r, right, above, below = middle[k], middle[j], middle[k + 2], upper[j], lower[j]
            is_interior = (r > 0) & (left > 0) & (right > 0) & (above > 0) & (below > 0)
            slope_u = (right - left) / (_f32(2) * r * _ANGLE_STEPS[j]) if is_interior else _f32(0)
            slope_v = (below - above) * _f32(0.5)
            scale = (
                _f32(1) / np.sqrt(_f32(1) + slope_u * slope_u + slope_v * slope_v)
                if is_interior
                else _f32(0)
            )
            nz = -(_COS[j] + slope_u * _SIN[j]) * scale
            row_planes[0, j] = (_SIN[j] - slope_u * _COS[j]) * scale
            row_planes[1, j] = -slope_v * scale
            row_planes[2, j] = nz
            row_planes[3, j] = (slope_v * y - r) * scale - nz * _f32(AXIS_Z_MM)
        output = planes[i * MAP_COLUMNS : (i + 1) * MAP_COLUMNS]
        for j in range(MAP_COLUMNS):
            output[j, 0], output[j, 1], output[j, 2], output[j, 3] = (
                row_planes[0, j],
                row_planes[1, j],
                row_planes[2, j],
                row_planes[3, j],
            )
    return planes


def triangulate_grid(rows: int, columns: int) -> IndexArray:
    """Return two triangles per quad of a `rows` x `columns` grid, as row-major vertex indices."""
    top_left = np.arange(rows * columns, dtype=np.int32).reshape(rows, columns)[:-1, :-1]
    corner_offsets = np.array([0, columns, 1, 1, columns, columns + 1], np.int32)
    return np.asarray(top_left.reshape(-1, 1) + corner_offsets).reshape(-1, 3)
