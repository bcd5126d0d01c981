"""Gaussian filters for small images, written as flat loops that the compiler vectorizes."""

from functools import cache

import numpy as np

from rangegate.matcher.arrays import FloatArray
from rangegate.matcher.jit import jit_kernel


@cache
def make_gaussian_taps(sigma: float, radius: int) -> FloatArray:
    """Return the taps from the center out to `radius`, normalized over the symmetric kernel."""
    half_kernel = np.exp(-((np.arange(radius + 1) / sigma) ** 2) / 2)
    return np.asarray(half_kernel / (2 * half_kernel.sum() - 1), np.float32)


@jit_kernel
def blur_image(image: FloatArray, taps: FloatArray) -> FloatArray:
    """Convolve `image` along both axes with the symmetric `taps`, using zero padding."""
    rows, columns = image.shape
    radius = len(taps) - 1
    stride = columns + radius  # padding stops adjacent rows from mixing
    margin, size = radius * stride, rows * stride
    padded = np.zeros(size + 2 * margin, np.float32)
    row_filtered = np.zeros(size + 2 * margin, np.float32)
    for i in range(rows):
        source, target = image[i], padded[margin + i * stride :]
        for j in range(columns):
            target[j] = source[j]
    _convolve(padded, row_filtered, taps, 1, margin, size)
    _convolve(row_filtered, padded, taps, stride, margin, size)
    output = np.empty((rows, columns), np.float32)
    for i in range(rows):
        source, target = padded[margin + i * stride :], output[i]
        for j in range(columns):
            target[j] = source[j]
    return output


@jit_kernel
def apply_band_pass(
    images: FloatArray, masks: FloatArray, narrow_taps: FloatArray, wide_taps: FloatArray
) -> FloatArray:
    """Apply a difference of Gaussians to n x channels `images`, by normalized convolution.

    Texels where `masks` is zero are ignored, and are zero in the result.
    """
    output = np.empty_like(images)
    for n in range(len(images)):
        mask = masks[n]
        narrow_weight, wide_weight = (
            blur_image(mask, narrow_taps).ravel(),
            blur_image(mask, wide_taps).ravel(),
        )
        for channel in range(images.shape[1]):
            masked = images[n, channel] * mask
            narrow, wide = (
                blur_image(masked, narrow_taps).ravel(),
                blur_image(masked, wide_taps).ravel(),
            )
            band, valid = output[n, channel].ravel(), mask.ravel()
            for k in range(len(band)):
                band[k] = narrow[k] / narrow_weight[k] - wide[k] / wide_weight[k] if valid[k] else 0
    return output


@jit_kernel
def _convolve(
    source: FloatArray, target: FloatArray, taps: FloatArray, step: int, start: int, size: int
) -> None:
    center, output = source[start:], target[start:]
    for n in range(size):
        output[n] = taps[0] * center[n]
    # Two taps per pass halve the memory traffic to `output`.
    for k in range(1, len(taps), 2):
        m = min(k + 1, len(taps) - 1)
        inner_tap, outer_tap = taps[k], taps[m] if m > k else np.float32(0)
        a, b = source[start - k * step :], source[start + k * step :]
        c, d = source[start - m * step :], source[start + m * step :]
        for n in range(size):
            output[n] += inner_tap * (a[n] + b[n]) + outer_tap * (c[n] + d[n])
