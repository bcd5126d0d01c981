"""Draw the inspection sheet's image panels: the annotated scan and the region residuals."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize

from rangegate.matcher.arrays import FloatArray
from rangegate.matcher.detection.face import Face
from rangegate.matcher.geometry.cylindrical_map import BLOCK_GRID_SHAPE
from rangegate.matcher.geometry.transforms import invert_transform, transform_points
from rangegate.matcher.model import MorphableModel
from rangegate.matcher.scan import Scan
from rangegate.matcher.templates.alignment import ControlPoints
from rangegate.reporting.visualization.charts import BAR_BACKGROUND_COLOR, MUTED_COLOR, TEXT_COLOR
from rangegate.reporting.visualization.scan_image import (
    ANCHOR_COLORS,
    compute_crop_region,
    project_to_pixels,
    render_channel,
    render_shaded_depth,
    select_display_channel,
)

_HEATMAP_COLORMAP = "YlOrRd"  # monotonic in luminance, so legible in grayscale
_MAX_RESIDUAL_MM = 5.0
_VIEW_WIDTH_MM = 210


class ScanPanels:
    """Panels of one scan with a common crop region."""

    def __init__(self, scan: Scan, face: Face | None) -> None:
        self._scan, self._face = scan, face
        self._corner, self._side, self._anchors = compute_crop_region(scan, face, _VIEW_WIDTH_MM)
        self.channel = select_display_channel(scan, face)
        self._shaded_depth = render_shaded_depth(scan, face)

    def draw_range_image(self, axes: Axes) -> None:
        self._show_image(axes, np.asarray(self._shaded_depth))
        self._mark_anchors(axes)
        if face := self._face:
            yaw, pitch, roll = face.pose
            pose = f"yaw {yaw:z.0f}°, pitch {pitch:z.0f}°, roll {roll:z.0f}°"
            _draw_caption(
                axes, f"{face.anchors_in_camera_frame['nose_tip'][2] / 1000:.2f} m, {pose}"
            )

    def draw_image(self, axes: Axes) -> None:
        if self.channel is None:
            axes.set_axis_off()
            axes.text(0.5, 0.5, "this scan has no image", color=MUTED_COLOR, ha="center")
            return
        self._show_image(axes, render_channel(self._scan, self._face, self.channel))
        self._mark_anchors(axes)
        if self._face:
            _draw_caption(axes, "anchors: nose tip and eye corners")

    def draw_control_points(self, axes: Axes, face: Face) -> None:
        self._show_grayscale_depth(axes)
        control = ControlPoints(face)
        for points, marker, color in (
            (control.global_points, "o", "#1f5fd0"),
            (control.local_points, "+", "#c2410c"),
        ):
            pixels = project_to_pixels(
                self._scan,
                transform_points(invert_transform(face.camera_to_face), points).T.astype(
                    np.float64
                ),
            )
            size, line_width = (5, 0) if marker == "o" else (12, 0.7)
            axes.scatter(
                pixels[:, 0], pixels[:, 1], s=size, c=color, marker=marker, linewidths=line_width
            )
        _draw_caption(
            axes,
            f"● {control.global_points.shape[1]} wide    + {control.local_points.shape[1]} local",
        )

    def draw_residual_heatmap(self, axes: Axes, face: Face, distances_mm: FloatArray) -> None:
        self._show_grayscale_depth(axes)
        heatmap = np.full(self._scan.valid.shape, np.nan)
        heatmap.flat[face.pixel_indices] = distances_mm
        rows, columns = self._scan.valid.shape
        image = axes.imshow(
            heatmap, _HEATMAP_COLORMAP, vmin=0, vmax=_MAX_RESIDUAL_MM, extent=(0, columns, rows, 0)
        )
        colorbar = axes.figure.colorbar(
            image, axes.inset_axes((0.02, -0.07, 0.9, 0.04)), orientation="horizontal"
        )
        ticks = np.arange(_MAX_RESIDUAL_MM + 1).tolist()
        colorbar.set_ticks(
            ticks, labels=[*(f"{tick:g}" for tick in ticks[:-1]), f"≥{_MAX_RESIDUAL_MM:g} mm"]
        )
        colorbar.ax.tick_params(labelsize=9, labelcolor=MUTED_COLOR, length=2)

    def _show_image(self, axes: Axes, image: np.typing.NDArray[np.uint8]) -> None:
        (left, top), (rows, columns) = self._corner, image.shape[:2]
        axes.imshow(image, "gray", vmin=0, vmax=255, extent=(0, columns, rows, 0))
        axes.set(xlim=(left, left + self._side), ylim=(top + self._side, top))
        axes.set(xticks=[], yticks=[], facecolor="black")
        axes.spines[:].set_visible(False)

    def _show_grayscale_depth(self, axes: Axes) -> None:
        self._show_image(axes, np.asarray(self._shaded_depth.convert("L")))

    def _mark_anchors(self, axes: Axes) -> None:
        for name, (x, y) in self._anchors.items():
            marker = "D" if name == "nose_tip" else "o"
            axes.plot(
                x, y, marker, ms=5.5, mfc=ANCHOR_COLORS[name.split("_")[0]], mec="black", mew=0.8
            )


def draw_region_residuals(axes: Axes, rms_mm: FloatArray, shape_model: MorphableModel) -> None:
    """Draw `rms_mm` per region on the cylindrical map, which is independent of pose."""
    regions = shape_model.block_regions.reshape(BLOCK_GRID_SHAPE)
    face_mask = shape_model.face_block_mask.reshape(BLOCK_GRID_SHAPE)
    # Upsample the blocks, so that region borders can be drawn as thin lines.
    upsampled = np.where(face_mask, regions, -1).repeat(6, 0).repeat(6, 1)
    border = (upsampled != np.roll(upsampled, 1, 0)) | (upsampled != np.roll(upsampled, 1, 1))
    heatmap = np.ma.masked_array(np.nan_to_num(rms_mm, nan=-1)[upsampled], border | (upsampled < 0))
    image = axes.imshow(
        heatmap,
        _HEATMAP_COLORMAP,
        Normalize(0, _MAX_RESIDUAL_MM),
        aspect="auto",
        interpolation="nearest",
    )
    image.set_cmap(image.get_cmap().with_extremes(under=BAR_BACKGROUND_COLOR))
    for region, residual_mm in enumerate(rms_mm):
        if len(pixels := np.argwhere(upsampled == region)):
            y, x = pixels.mean(axis=0)
            text = "\N{EN DASH}" if np.isnan(residual_mm) else f"{residual_mm:.1f}"
            axes.text(
                x,
                y,
                text,
                color="white" if residual_mm > 0.6 * _MAX_RESIDUAL_MM else TEXT_COLOR,
                ha="center",
                va="center",
            )
    axes.set_axis_off()
    _draw_caption(axes, "RMS residual in mm")


def _draw_caption(axes: Axes, text: str) -> None:
    axes.text(0, -0.035, text, color=MUTED_COLOR, size=9, va="top", transform=axes.transAxes)
