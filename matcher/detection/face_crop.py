"""Face crops for the embedding model, aligned by the 3D anchors."""

from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from rangegate.matcher.arrays import BoolArray, ComplexPoints, FloatArray, PixelArray
from rangegate.matcher.detection.range_patches import fit_pinhole_intrinsics
from rangegate.matcher.jit import jit_kernel
from rangegate.matcher.scan import Scan

FACE_CROP_SIZE = 112
# Crop positions of the eyes, the nose tip and the mouth corners, left to right in the image.
REFERENCE_LANDMARKS = np.array(
    [38.29 + 51.7j, 73.53 + 51.5j, 56.03 + 71.74j, 41.55 + 92.37j, 70.73 + 92.2j]
)

Window = tuple[slice, slice]

# From the midpoint of the eyes to the mouth corners of an average face.
_MOUTH_OFFSETS_MM = np.array([[-25, 25], [69, 69], [-8, -8]], np.float32)
_INPAINT_RADIUS_PX = 2  # neighborhood that fills a pixel without color


class Similarity(NamedTuple):
    """A similarity transform of image points. The complex `scale` includes the rotation."""

    scale: complex
    translation: complex

    def apply(self, points: ComplexPoints) -> ComplexPoints:
        return self.scale * points + self.translation

    def invert(self) -> Self:
        return type(self)(1 / self.scale, -self.translation / self.scale)

    def relative_to(self, window: Window) -> Self:
        """Return the transform whose results are pixels of `window`."""
        rows, columns = window
        return self._replace(translation=self.translation - complex(columns.start, rows.start))


def fit_similarity_transform(source: ComplexPoints, target: ComplexPoints) -> Similarity:
    """Return the least-squares transform from `source` to `target`."""
    centered = source - source.mean()
    scale = complex(np.vdot(centered, target) / np.vdot(centered, centered))
    return Similarity(scale, complex(target.mean() - scale * source.mean()))


def compute_alignment_landmarks(anchors: FloatArray) -> FloatArray:
    """Return the 3 x 5 points that correspond to REFERENCE_LANDMARKS, in the face frame."""
    eyes = (anchors[:, 1::2] + anchors[:, 2::2]) / 2
    return np.hstack([eyes, anchors[:, :1], eyes.mean(1, keepdims=True) + _MOUTH_OFFSETS_MM])


def project_points(scan: Scan, points: FloatArray) -> ComplexPoints:
    """Project the 3 x n camera-frame `points` to the pixels of `scan`."""
    fx, fy, cx, cy = fit_pinhole_intrinsics(scan.points, scan.valid)
    x, y, z = points
    return np.asarray(fx * x / z + cx + 1j * (fy * y / z + cy))


def compute_source_window(to_source: Similarity, size: int, shape: tuple[int, ...]) -> Window:
    """Return the non-empty part of an image of `shape` that a crop of `size` pixels shows."""
    corners = to_source.apply(size * np.array([0, 1, 1j, 1 + 1j]))
    rows, columns = (
        np.clip([coordinates.min() - 2, coordinates.max() + 3], (0, 1), (length - 1, length))
        for coordinates, length in zip((corners.imag, corners.real), shape, strict=False)
    )
    return slice(*map(int, rows)), slice(*map(int, columns))


def warp_image(image: PixelArray, to_source: Similarity, shape: tuple[int, ...]) -> PixelArray:
    """Return an image of `shape`, in which each pixel shows `image` at `to_source` of it."""
    # Box-filter first, so that a large face does not alias.
    reduction = max(int(abs(to_source.scale)), 1)
    # Pillow's pixel centers are at half-integer coordinates.
    half_pixel = 0.5 + 0.5j
    scale = to_source.scale / reduction
    translation = (to_source.translation + half_pixel) / reduction - scale * half_pixel
    matrix = (scale.real, -scale.imag, translation.real, scale.imag, scale.real, translation.imag)
    reduced = Image.fromarray(image).reduce(reduction)
    size = shape[1], shape[0]
    return np.array(
        reduced.transform(size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR)
    )


@jit_kernel
def mask_and_inpaint(color: PixelArray, background_mask: BoolArray) -> PixelArray:
    """Return `color` with `background_mask` set to black and narrow gaps inpainted.

    Cameras write pure black where they could not register color to depth.
    """
    rows, columns = background_mask.shape
    output = color.copy()
    for i in range(rows):
        for j in range(columns):
            if background_mask[i, j]:
                output[i, j] = 0
            elif color[i, j, 0] == color[i, j, 1] == color[i, j, 2] == 0:
                red = green = blue = count = 0
                for row in range(
                    max(i - _INPAINT_RADIUS_PX, 0), min(i + _INPAINT_RADIUS_PX + 1, rows)
                ):
                    for column in range(
                        max(j - _INPAINT_RADIUS_PX, 0), min(j + _INPAINT_RADIUS_PX + 1, columns)
                    ):
                        r, g, b = (
                            color[row, column, 0],
                            color[row, column, 1],
                            color[row, column, 2],
                        )
                        if r | g | b and not background_mask[row, column]:
                            red, green, blue, count = red + r, green + g, blue + b, count + 1
                # With fewer colored neighbors, this is the edge of a black area, not a gap.
                if count > 2 * (2 * _INPAINT_RADIUS_PX + 1):
                    output[i, j, 0], output[i, j, 1] = red // count, green // count
                    output[i, j, 2] = blue // count
    return output
