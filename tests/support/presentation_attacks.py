"""Simulated scans of presentation attacks that use a photograph of an enrolled person."""

from dataclasses import replace

import numpy as np
from scipy import ndimage

from rangegate.matcher.detection.range_patches import fit_pinhole_intrinsics
from rangegate.matcher.geometry.transforms import transform_points
from rangegate.matcher.scan import Intrinsics, Scan

# (horizontal bend radius in mm, vertical bend radius in mm, is cut to the face's outline)
PRINT_ATTACK_SHAPES = {
    "flat photograph": (np.inf, np.inf, False),
    "bent photograph": (150, np.inf, False),
    "cut-out photograph": (np.inf, np.inf, True),
    "cut-out photograph, rolled": (75, np.inf, True),
    "cut-out photograph, cupped": (75, 160, True),
}


def simulate_print_attacks(face, rng):
    """Yield (kind, scan) for life-size prints of `face`, at its position and with its noise.

    Each print copies the face in infrared too, which is the worst case.
    """
    intrinsics = _fit_intrinsics(face.scan)
    nose = np.array(face.anchors_in_camera_frame["nose_tip"])
    rows, columns = np.indices(face.scan.valid.shape)
    x = (columns - intrinsics.cx) * nose[2] / intrinsics.fx - nose[0]
    y = (rows - intrinsics.cy) * nose[2] / intrinsics.fy - nose[1]

    def make_scan(depth, mask):
        noisy_depth = nose[2] + depth + rng.normal(0, face.quality.noise_mm, x.shape)
        return Scan.from_depth(noisy_depth * mask, intrinsics, face.scan.color, face.scan.infrared)

    for name, (radius_x_mm, radius_y_mm, is_cut_out) in PRINT_ATTACK_SHAPES.items():
        mask = np.hypot(x / 72, (y + 10) / 105) < 1 if is_cut_out else np.abs(x) < 105
        depth_offset = np.minimum(x**2 / radius_x_mm, radius_x_mm) / 2 + y**2 / (2 * radius_y_mm)
        yield name, make_scan(depth_offset, mask)
    yield "screen", make_scan(0.3 * y, np.abs(x) < 150)


def simulate_printed_mask(wearer, victim):
    """Return the range data of `wearer` with the images of `victim`, aligned by the anchors."""
    source, target = _project_anchors(wearer), _project_anchors(victim)
    scale, shift = np.polyfit(source, target, 1)
    rows, columns = np.indices(wearer.scan.valid.shape)
    source_pixels = scale * (columns + 1j * rows) + shift

    def warp_plane(plane):
        return ndimage.map_coordinates(plane, [source_pixels.imag, source_pixels.real], order=1)

    color, infrared = victim.scan.color, victim.scan.infrared
    return replace(
        wearer.scan,
        color=None if color is None else np.stack([*map(warp_plane, color.transpose(2, 0, 1))], -1),
        infrared=None if infrared is None else warp_plane(infrared),
    )


def simulate_nose_cutout_attack(wearer, victim, rng):
    """Return a scan of `wearer` behind a rolled print of `victim` with a hole for the nose."""
    scan, points = simulate_printed_mask(wearer, victim), wearer.scan.points.reshape(-1, 3).T
    x, y, z = wearer.points
    is_outside_nose = (np.abs(x) > 20) | (np.abs(y + 12) > 28)
    sheet_offset = np.percentile((z - x**2 / 170)[is_outside_nose], 2)
    # Move each point behind the sheet along its ray onto it. The sheet is curved, so iterate.
    scale = np.ones(points.shape[1])
    for _ in range(4):
        x, y, z = transform_points(wearer.camera_to_face, points * scale)
        depth_behind_sheet = z - sheet_offset - np.minimum(x**2, 75**2) / 170
        scale -= depth_behind_sheet / wearer.distance_mm
    is_covered = (np.hypot(x / 72, (y + 5) / 95) < 1) & (scale < 1) & (scale > 0.85)
    noise = rng.normal(0, wearer.quality.noise_mm, len(scale))
    depth = np.where(is_covered, points[2] * scale + noise, points[2])
    return Scan.from_depth(
        depth.reshape(scan.valid.shape), _fit_intrinsics(wearer.scan), scan.color, scan.infrared
    )


def _fit_intrinsics(scan):
    return Intrinsics(*fit_pinhole_intrinsics(scan.points, scan.valid))


def _project_anchors(face):
    """Return the anchors' pixel coordinates as complex numbers, column + row * 1j."""
    intrinsics = _fit_intrinsics(face.scan)
    x, y, z = np.transpose(list(face.anchors_in_camera_frame.values()))
    return intrinsics.fx * x / z + intrinsics.cx + 1j * (intrinsics.fy * y / z + intrinsics.cy)
