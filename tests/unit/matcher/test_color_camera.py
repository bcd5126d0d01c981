"""Color from a camera beside the range sensor."""

import numpy as np
import pytest
from PIL import Image

from rangegate.matcher.color_camera import MAX_REGISTERED_DEPTH_MM, ColorFrame
from rangegate.matcher.scan import Channel, Scan
from tests.support.face_scans import INTRINSICS, locate_face, simulate_reference_scan

SCALE = 4


def make_color_frame(pixels, scale):
    """Return `pixels` as seen from the range sensor's position, at `scale` times its resolution."""
    center = scale * (np.array([INTRINSICS.cx, INTRINSICS.cy]) + 0.5) - 0.5
    intrinsics = np.array([scale * INTRINSICS.fx, scale * INTRINSICS.fy, *center, 0, 0, 0, 0, 0])
    return ColorFrame(pixels, intrinsics, np.eye(3, 4))


def get_color_crop(scan):
    return locate_face(scan).get_image(Channel.COLOR).pixels.astype(float)


def test_only_near_points_get_a_color():
    depth = np.full((240, 320), MAX_REGISTERED_DEPTH_MM + 1)
    depth[100:140] = 900
    pixels = np.random.default_rng(0).integers(1, 256, (240, 320, 3), np.uint8)
    scan = Scan.from_depth(depth, INTRINSICS).with_color_frame(make_color_frame(pixels, 1))
    assert np.array_equal(scan.color, pixels * (depth == 900)[..., None])


@pytest.mark.parametrize("degrees", [0, 90])
def test_face_crop_averages_the_camera_pixels_that_registration_skips(degrees):
    reference = simulate_reference_scan()
    enlarged = Image.fromarray(reference.color).resize((320 * SCALE, 240 * SCALE))
    noise = np.random.default_rng(0).normal(0, 20, (240 * SCALE, 320 * SCALE, 3))
    pixels = np.clip(np.asarray(enlarged) + noise, 1, 255).astype(np.uint8)
    scan = reference.with_color_frame(make_color_frame(pixels, SCALE))
    if degrees:  # as from a camera that is mounted on its side
        sideways = scan.rotate_clockwise(-degrees)
        assert np.array_equal(
            sideways.color_frame.register_to_grid(sideways.points), sideways.color
        )
        scan = sideways.rotate_clockwise(degrees)
    native_error, registered_error = (
        np.abs(get_color_crop(candidate) - get_color_crop(reference))[40:100, 30:82].mean()
        for candidate in (scan, scan.with_color(scan.color))
    )
    assert native_error < registered_error / 2
