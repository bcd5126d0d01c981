"""The mesh or point cloud that a reader returns, with texture and polygon helpers."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from rangegate.drivers.limits import (
    MAX_TRIANGLES,
    check_element_count,
    check_vertex_indices,
)
from rangegate.matcher.arrays import FloatArray, IndexArray, PixelArray


@dataclass(frozen=True, eq=False, repr=False)
class Texture:
    images: list[PixelArray]
    uv: FloatArray  # triangles x 3 x 2, with the origin at the bottom left
    image_indices: IndexArray  # by triangle; -1 for none

    def sample_colors(self, triangles: IndexArray, uv: FloatArray) -> PixelArray:
        """Return the color at each `uv`, in the image of the corresponding entry of `triangles`."""
        colors = np.zeros((len(uv), 3), np.uint8)
        image_indices = self.image_indices[triangles]
        # Textures wrap. The margin stops rounding errors at the border from wrapping.
        uv = np.where(np.abs(uv - 0.5) > 0.501, uv % 1, uv)
        for index, image in enumerate(self.images):
            colors[image_indices == index] = sample_texture(image[::-1], uv[image_indices == index])
        return colors


@dataclass(frozen=True, eq=False, repr=False)
class Geometry:
    """A mesh or point cloud in the file's units and axes. Zero or non-finite points are missing."""

    points: FloatArray  # n x 3
    colors: PixelArray | None = None  # n x 3
    triangles: IndexArray | None = None
    texture: Texture | None = None
    grid_shape: tuple[int, int] | None = None  # rows and columns, if the points are organized

    def __post_init__(self) -> None:
        if self.colors is not None and len(self.colors) != len(self.points):
            raise ValueError(f"{len(self.colors):,} colours for {len(self.points):,} points")
        if self.triangles is not None:
            check_element_count(len(self.triangles), "triangles", MAX_TRIANGLES)
            check_vertex_indices(self.triangles, len(self.points))

    def compute_point_colors(self) -> PixelArray | None:
        if self.texture is None or self.triangles is None:
            return self.colors
        corner_indices = np.zeros(len(self.points), np.int32)
        corner_indices[self.triangles.ravel()] = np.arange(self.triangles.size)
        return self.texture.sample_colors(
            corner_indices // 3, self.texture.uv.reshape(-1, 2)[corner_indices]
        )


def triangulate_fan(starts: IndexArray, sizes: IndexArray) -> IndexArray:
    """Triangulate polygons, returning indices into a flat list of their corners.

    Polygon i has `sizes[i]` corners, beginning at index `starts[i]`.
    """
    counts = np.maximum(sizes - 2, 0)
    check_element_count(int(counts.sum()), "triangles", MAX_TRIANGLES)
    first = np.repeat(starts, counts)
    second = first + 1 + np.arange(len(first)) - np.repeat(np.cumsum(counts) - counts, counts)
    return np.column_stack([first, second, second + 1]).astype(np.int32)


def convert_colors_to_uint8(colors: ArrayLike) -> PixelArray:
    """Scale `colors` to uint8, inferring whether their range ends at 1, 255 or 65,535."""
    values = np.nan_to_num(np.asarray(colors, np.float32), posinf=0)
    max_value = values.max(initial=0)
    scale = 255 if max_value <= 1 else 1 if max_value <= 256 else 255 / 65535
    return np.asarray(np.clip(values * scale + 0.5, 0, 255), np.uint8)


def sample_texture(image: PixelArray, uv: FloatArray) -> PixelArray:
    """Return the pixel of `image` at each `uv`, which spans 0 to 1 along columns and rows."""
    size = np.array(image.shape[1::-1])
    columns, rows = np.clip(np.nan_to_num(uv) * size, 0, size - 1).astype(np.intp).T
    return np.asarray(image[rows, columns])
