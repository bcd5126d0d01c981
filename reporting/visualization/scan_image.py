"""Render a scan's shaded depth and its image, annotated with the detected anchors."""

import io
import math
from itertools import chain

import numpy as np
from PIL import Image, ImageDraw, ImageOps
from scipy import ndimage

from rangegate.matcher.arrays import DoubleArray, PixelArray
from rangegate.matcher.detection.face import Face
from rangegate.matcher.detection.face_image import render_window
from rangegate.matcher.scan import Channel, Scan

PANEL_SIZE_PX = 280
CAPTION_HEIGHT_PX = 18
MAX_CAPTION_LENGTH = 80
VIEW_WIDTH_MM = 260  # the width shown around a face
DEPTH_RANGE_MM = 200  # the range that the tint spans behind its nose
ANCHOR_COLORS = {"nose": "#ff3b30", "right": "#ffe14d", "left": "#35e0ff"}


def render_scan_tile(scan: Scan, face: Face | None, label: str) -> Image.Image:
    """Render `scan` cropped to `face`, or uncropped if `face` is None."""
    corner, side, anchor_pixels = compute_crop_region(scan, face, VIEW_WIDTH_MM)
    panels = [render_shaded_depth(scan, face)]
    if (channel := select_display_channel(scan, face)) is not None:
        panels.append(Image.fromarray(render_channel(scan, face, channel)))
    tile = Image.new("RGB", (2 * PANEL_SIZE_PX, PANEL_SIZE_PX + CAPTION_HEIGHT_PX))
    draw = ImageDraw.Draw(tile)
    for index, panel in enumerate(panels):
        box, resampling = (*corner, *(corner + side)), Image.Resampling.BILINEAR
        view = panel.transform(
            (PANEL_SIZE_PX, PANEL_SIZE_PX), Image.Transform.EXTENT, box, resampling
        )
        tile.paste(view, (index * PANEL_SIZE_PX, 0))
        for name, pixel in anchor_pixels.items():
            x, y = (pixel - corner) * PANEL_SIZE_PX / side
            draw.circle(
                (x + index * PANEL_SIZE_PX, y),
                3,
                ANCHOR_COLORS[name.split("_")[0]],
                outline="black",
            )
    draw.text((4, PANEL_SIZE_PX + 3), label[-MAX_CAPTION_LENGTH:] + ("" if face else ": no face"))
    return tile


def select_display_channel(scan: Scan, face: Face | None) -> Channel | None:
    """Return the channel that the matcher uses first, or else any that `scan` has."""
    usable_channels = face.iter_usable_channels() if face else ()
    return next(chain(usable_channels, filter(scan.has_channel, Channel)), None)


def render_channel(scan: Scan, face: Face | None, channel: Channel) -> PixelArray:
    """Return the whole image of `scan` in `channel`, with infrared exposed for `face`."""
    if channel is Channel.COLOR and scan.color is not None:
        return scan.color
    metered_indices = face.pixel_indices if face else np.arange(scan.valid.size, dtype=np.int32)
    return render_window(scan, channel, np.s_[0:, 0:], metered_indices).pixels


def build_contact_sheet(tiles: list[Image.Image]) -> Image.Image:
    width, height = tiles[0].size
    columns = math.ceil(math.sqrt(len(tiles) / 2))
    sheet = Image.new("RGB", (columns * width, math.ceil(len(tiles) / columns) * height))
    for index, tile in enumerate(tiles):
        sheet.paste(tile, (index % columns * width, index // columns * height))
    return sheet


def compute_crop_region(
    scan: Scan, face: Face | None, view_width_mm: float
) -> tuple[DoubleArray, float, dict[str, DoubleArray]]:
    """Return the square crop's top-left corner and side, and the anchors, in scan pixels."""
    rows, columns = scan.valid.shape
    center, side = np.array([columns, rows]) / 2, float(max(rows, columns))
    anchor_pixels = {}
    if face is not None:
        anchors = np.array(list(face.anchors_in_camera_frame.values()))
        edges = (anchors.mean(axis=0) + anchors[0]) / 2 + np.outer(
            [-0.5, 0.5], [view_width_mm, 0, 0]
        )
        *pixels, left, right = project_to_pixels(scan, np.vstack([anchors, edges]))
        anchor_pixels = dict(zip(face.anchors_in_camera_frame, pixels, strict=True))
        center, side = (left + right) / 2, max(float(np.linalg.norm(right - left)), 1)
    return center - side / 2, side, anchor_pixels


def encode_image(image: Image.Image, suffix: str) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, Image.registered_extensions()[suffix.lower()], quality=92)
    return buffer.getvalue()


def project_to_pixels(scan: Scan, points: DoubleArray) -> DoubleArray:
    """Project `points`, occluded or not, with a pinhole camera fitted to `scan`."""
    valid_points = scan.points[scan.valid].astype(np.float64)
    pixels = np.argwhere(scan.valid)[:, ::-1] + 0.5
    camera = np.linalg.lstsq(valid_points / valid_points[:, 2:], pixels)[0]
    return np.asarray(points / points[:, 2:] @ camera)


def render_shaded_depth(scan: Scan, face: Face | None) -> Image.Image:
    """Render depth from warm (near) to blue (far), with shading lit from the sensor."""
    if not scan.valid.any() or min(scan.valid.shape) < 2:
        return Image.new("RGB", scan.valid.shape[::-1])
    depth = scan.points[..., 2]
    near_mm = face.anchors_in_camera_frame["nose_tip"][2] if face else depth[scan.valid].min()
    span_mm = DEPTH_RANGE_MM if face else max(float(depth.max() - near_mm), 1)
    proximity = Image.fromarray(
        (255 * np.clip(1 - (depth - near_mm) / span_mm, 0, 1)).astype(np.uint8)
    )
    tint = np.asarray(ImageOps.colorize(proximity, "#3050a0", "#fff0d8"))
    # Fill holes from the nearest valid pixel, or their borders would be shaded black.
    nearest = ndimage.distance_transform_edt(
        ~scan.valid, return_distances=False, return_indices=True
    )
    normals = np.cross(*np.gradient(scan.points[tuple(nearest)], axis=(0, 1)))
    shading = np.abs(normals[..., 2]) / (np.linalg.norm(normals, axis=-1) + 1e-9)
    return Image.fromarray(
        (tint * (scan.valid * (0.2 + 0.8 * shading))[..., None]).astype(np.uint8)
    )
