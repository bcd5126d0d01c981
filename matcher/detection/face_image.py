"""Extracts a face's color or infrared crop, corrects what can be corrected, and rates it."""

from enum import StrEnum
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from rangegate.matcher.arrays import BoolArray, ComplexPoints, FloatArray, IndexArray, PixelArray
from rangegate.matcher.detection.face_crop import (
    FACE_CROP_SIZE,
    REFERENCE_LANDMARKS,
    Similarity,
    Window,
    compute_source_window,
    fit_similarity_transform,
    mask_and_inpaint,
    warp_image,
)
from rangegate.matcher.jit import jit_kernel
from rangegate.matcher.parameters import PARAMETERS
from rangegate.matcher.scan import Channel, Scan

_HEAD_DEPTH_MM = 300.0  # points further behind the nose are background
_SAMPLE_COUNT = 500  # pixels on which exposure and dots are measured
_INFRARED_WHITE_LEVEL = 235  # the gray level of the face's brightest skin
_CORRECTED_LEVELS = (60, 165)  # of a dark face's shadows and highlights, after the correction

_CROP_SHAPE = FACE_CROP_SIZE, FACE_CROP_SIZE
# Regions of a face crop.
_INNER_FACE = np.s_[40:100, 30:82]
# Each band holds both eyes. Lenses push the fit down, so they may appear higher in the crop.
_EYE_BANDS = [(np.s_[top : top + 12, 28:48], np.s_[top : top + 12, 64:84]) for top in (42, 46)]
_CHEEKS_AND_NOSE = np.s_[66:82, 34:78]
_CELL_SIZE_PX = 4  # contrast is measured between cells, which averages out sensor noise


class ImageDefect(StrEnum):
    """What is wrong with an image of a face, most severe first."""

    BLANK = "blank"
    EYES_COVERED = "eyes_covered"
    BLURRED = "blurred"
    DARK = "dark"  # corrected by brightening
    PROJECTOR_DOTS = "projector_dots"  # corrected by filtering


class FaceImage(NamedTuple):
    pixels: PixelArray  # RGB
    defect: ImageDefect | None

    @property
    def is_usable(self) -> bool:
        """Whether the image may be compared. Two blank or covered faces would score as similar."""
        return self.defect not in (ImageDefect.BLANK, ImageDefect.EYES_COVERED)

    @property
    def is_enrollable(self) -> bool:
        """Whether it may be a reference. A blurred one would match any other blurred face."""
        return self.is_usable and self.defect is not ImageDefect.BLURRED


def extract_face_image(
    scan: Scan,
    channel: Channel,
    landmarks: ComplexPoints,
    face_pixel_indices: IndexArray,
    nose_depth_mm: float,
) -> FaceImage | None:
    """Return the crop around the five `landmarks`, or None if `scan` lacks `channel`.

    Pixels that the depth identifies as background are black.
    """
    if not scan.has_channel(channel):
        return None
    window, to_window = _locate_crop(landmarks, scan.valid.shape)
    pixels, defect = render_window(scan, channel, window, face_pixel_indices)
    background_mask = _find_background(scan, window, nose_depth_mm)
    crop = warp_image(mask_and_inpaint(pixels, background_mask), to_window, _CROP_SHAPE)
    image = assess_face_crop(crop)
    return image._replace(defect=image.defect or defect)


def extract_color_frame_image(
    scan: Scan, frame_landmarks: ComplexPoints, grid_landmarks: ComplexPoints, nose_depth_mm: float
) -> FaceImage:
    """Return the crop of `scan.color_frame`, which is sharper than one of the registered color.

    The five landmarks are given both in that frame and on the scan's grid.
    """
    assert scan.color_frame
    pixels = scan.color_frame.pixels
    window, to_window = _locate_crop(frame_landmarks, pixels.shape)
    crop = warp_image(np.ascontiguousarray(pixels[window]), to_window, _CROP_SHAPE)
    window, to_window = _locate_crop(grid_landmarks, scan.valid.shape)
    background = np.uint8(255) * _find_background(scan, window, nose_depth_mm)
    crop[warp_image(background, to_window, _CROP_SHAPE) > 127] = 0
    return assess_face_crop(crop)


def _locate_crop(landmarks: ComplexPoints, shape: tuple[int, ...]) -> tuple[Window, Similarity]:
    """Return the window of an image of `shape` that a crop shows, and the transform into it."""
    to_image = fit_similarity_transform(landmarks, REFERENCE_LANDMARKS).invert()
    window = compute_source_window(to_image, FACE_CROP_SIZE, shape)
    return window, to_image.relative_to(window)


def _find_background(scan: Scan, window: Window, nose_depth_mm: float) -> BoolArray:
    return scan.points[window][..., 2] > nose_depth_mm + _HEAD_DEPTH_MM


def render_window(
    scan: Scan, channel: Channel, window: Window, subject_pixel_indices: IndexArray
) -> FaceImage:
    """Return `window` of the image in `channel` as RGB, without a projector's dots.

    Exposure and dots are measured on `subject_pixel_indices`.
    """
    sample_indices = sample_pixel_indices(subject_pixel_indices)
    if channel is Channel.COLOR:
        assert scan.color is not None
        pixels = np.ascontiguousarray(scan.color[window])
        red, _, blue = scan.color.reshape(-1, 3)[sample_indices].T
        # Some programs save an infrared image in place of the color one.
        is_monochrome = np.array_equal(red, blue)
    else:
        assert scan.infrared is not None
        white_point = np.float32(max(np.quantile(scan.infrared.take(sample_indices), 0.98), 1))
        pixels = _convert_to_rgb(
            _INFRARED_WHITE_LEVEL * np.sqrt(scan.infrared[window] / white_point)
        )
        is_monochrome = True
    if is_monochrome:
        rows, columns = np.divmod(sample_indices, scan.valid.shape[1])
        samples = rows - window[0].start, columns - window[1].start
        if _measure_dot_contrast(pixels[..., 0], *samples) > PARAMETERS.max_dot_contrast:
            return FaceImage(_suppress_projector_dots(pixels[..., 0]), ImageDefect.PROJECTOR_DOTS)
    return FaceImage(pixels, None)


def sample_pixel_indices(pixel_indices: IndexArray) -> IndexArray:
    return pixel_indices[:: len(pixel_indices) // _SAMPLE_COUNT + 1]


def correct_dark_image(
    pixels: PixelArray, shadow_level: float, highlight_level: float
) -> PixelArray:
    """Stretch the contrast of `pixels` if the two levels show underexposure. Black stays black."""
    if not _is_underexposed(shadow_level, highlight_level):
        return pixels
    low, high = _CORRECTED_LEVELS
    gain = (high - low) / max(highlight_level - shadow_level, PARAMETERS.min_image_contrast)
    lookup_table = np.clip(low + gain * (np.arange(256) - shadow_level), 0, 255).astype(np.uint8)
    lookup_table[0] = 0
    return np.asarray(lookup_table[pixels])


def assess_face_crop(crop: PixelArray) -> FaceImage:
    """Rate the aligned `crop`, and brighten it if it is dark."""
    luminance = crop.astype(np.float32) @ np.full(3, 1 / 3, np.float32)
    shadow_level, highlight_level = _measure_tonal_range(luminance[_INNER_FACE])
    if highlight_level - shadow_level < PARAMETERS.min_image_contrast:
        return FaceImage(crop, ImageDefect.BLANK)
    if is_dark := _is_underexposed(shadow_level, highlight_level):
        crop = _reduce_noise(correct_dark_image(crop, shadow_level, highlight_level))
    if _measure_eye_brightness(luminance) < PARAMETERS.min_eye_brightness:
        return FaceImage(crop, ImageDefect.EYES_COVERED)
    if _measure_sharpness(luminance[_INNER_FACE]) < PARAMETERS.min_sharpness:
        return FaceImage(crop, ImageDefect.BLURRED)
    return FaceImage(crop, ImageDefect.DARK if is_dark else None)


def _is_underexposed(shadow_level: float, highlight_level: float) -> bool:
    return (
        highlight_level < PARAMETERS.dark_highlight_level
        and highlight_level - shadow_level < PARAMETERS.dark_contrast
    )


def _reduce_noise(crop: PixelArray) -> PixelArray:
    """Smooth the luminance of `crop` slightly, and its much noisier chrominance strongly."""
    luminance = crop.mean(2, np.float32, keepdims=True)
    smoothed = ndimage.gaussian_filter(luminance, (1, 1, 0))
    smoothed = smoothed + ndimage.gaussian_filter(crop - luminance, (4, 4, 0))
    return np.asarray(smoothed.clip(0, 255), np.uint8)


def _measure_tonal_range(luminance: FloatArray) -> tuple[float, float]:
    """Return the 10th and 75th percentiles of the cell means of `luminance`.

    A higher one would measure a bright background beside a turned face.
    """
    rows, columns = np.array(luminance.shape) // _CELL_SIZE_PX
    cells = luminance.reshape(rows, _CELL_SIZE_PX, columns, _CELL_SIZE_PX).mean((1, 3))
    levels = np.sort(cells, axis=None)
    return float(levels[len(levels) // 10]), float(levels[3 * len(levels) // 4])


def _measure_eye_brightness(luminance: FloatArray) -> float:
    """Return the brightness around the brighter eye, relative to that of the cheeks and nose.

    The upper quartiles ignore pupils, lashes and the frames of clear glasses.
    """

    def get_upper_quartile(region: Window) -> float:
        levels = np.sort(luminance[region], axis=None)
        return float(levels[3 * len(levels) // 4])

    eye_level = min(max(map(get_upper_quartile, band)) for band in _EYE_BANDS)
    return eye_level / (get_upper_quartile(_CHEEKS_AND_NOSE) + 1)


def _measure_sharpness(luminance: FloatArray) -> float:
    """Return the ratio of fine to coarse curvature in `luminance`, along its more blurred axis."""

    def measure_curvature(image: FloatArray, lag: int) -> float:
        return float(np.abs(image[2 * lag :] - 2 * image[lag:-lag] + image[: -2 * lag]).mean())

    return min(
        measure_curvature(image, lag=4) / (measure_curvature(image, lag=12) + 1e-3)
        for image in (luminance, luminance.T)
    )


@jit_kernel
def _measure_dot_contrast(gray: PixelArray, rows: IndexArray, columns: IndexArray) -> float:
    """Return the fraction of the brightness at (`rows`, `columns`) that is in small bright spots.

    It is the morphological top-hat for a square of 3 x 3 pixels.
    """
    spot_sum, total = 0.0, 1.0
    for i, j in zip(rows, columns):  # noqa: B905 (numba has no `strict`)
        if 2 <= i < gray.shape[0] - 2 and 2 <= j < gray.shape[1] - 2:
            opening = np.uint8(0)
            for top in range(i - 2, i + 1):
                for left in range(j - 2, j + 1):
                    opening = max(opening, gray[top : top + 3, left : left + 3].min())
            spot_sum += gray[i, j] - opening
            total += gray[i, j]
    return spot_sum / total


def _suppress_projector_dots(gray: PixelArray) -> PixelArray:
    """Return the lower envelope of `gray` at the original brightness, since dots only add light."""
    envelope = ndimage.gaussian_filter(ndimage.grey_opening(gray, 3), 0.5, output=np.float32)
    return _convert_to_rgb(envelope * (gray.mean() / (envelope.mean() + 1e-3)))


def _convert_to_rgb(gray: FloatArray) -> PixelArray:
    return np.repeat(np.minimum(gray, 255).astype(np.uint8)[..., None], 3, axis=2)
