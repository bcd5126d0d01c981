"""Degrades a scan's images as doors do: darkness, backlight, motion and misregistration."""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from rangegate.matcher.detection.range_patches import fit_pinhole_intrinsics


def remove_infrared(scan):
    return replace(scan, infrared=None)


def switch_off_light(scan):
    """Return `scan` with only sensor noise in its color image."""
    noise = np.random.default_rng(0).integers(0, 3, scan.color.shape, np.uint8)
    return replace(scan, color=noise)


def add_backlight(scan):
    """Expose for a window behind the subject, who gets 4% of the light plus glare."""
    linear = 0.04 * (scan.color / 255) ** 2.2 + 0.008
    levels = 255 * linear ** (1 / 2.2) + np.random.default_rng(0).normal(0, 1.5, linear.shape)
    levels[~scan.valid] = 255
    return replace(scan, color=levels.clip(0, 255).astype(np.uint8))


def shift_color(scan, offset_mm=30):
    offset_px = round(offset_mm / _get_pixel_pitch_mm(scan))
    return replace(scan, color=np.roll(scan.color, offset_px, axis=1))


def blur_color(scan, motion_mm=35):
    length_px = round(motion_mm / _get_pixel_pitch_mm(scan))
    return replace(scan, color=ndimage.uniform_filter1d(scan.color, length_px, axis=1))


def paint_sunglasses(face):
    """Return the scan of `face` with lenses that are dark in color and clear in infrared."""
    rows, columns = np.indices(face.scan.valid.shape)
    eyes = face.image_landmarks[:2]
    offsets = (columns + 1j * rows - eyes[:, None, None]) / (eyes[1] - eyes[0])
    lens_mask = (np.hypot(offsets.real / 0.47, offsets.imag / 0.33) < 1).any(0)
    return replace(face.scan, color=np.where(lens_mask[..., None], np.uint8(5), face.scan.color))


def _get_pixel_pitch_mm(scan):
    focal_length, *_ = fit_pinhole_intrinsics(scan.points, scan.valid)
    return np.quantile(scan.points[..., 2][scan.valid], 0.1) / focal_length
