"""Render one scan's inspection sheet: the decision, the images and the measurements."""

import textwrap
from collections.abc import Mapping

import matplotlib.style
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.text import Text
from PIL import Image

from rangegate.matcher.explanation import (
    MatchExplanation,
    compute_residual_distances,
    list_quality_limits,
)
from rangegate.matcher.scan import Channel
from rangegate.reporting.visualization import charts, panels
from rangegate.reporting.visualization.charts import FAIL_COLOR, MUTED_COLOR, PASS_COLOR, TEXT_COLOR
from rangegate.reporting.visualization.decision_text import describe_decision

# The sheet is laid out in pixels, from the top left, on five columns.
_MARGIN, _PANEL_SIZE, _GAP = 30, 252, 20
_WIDTH = 2 * _MARGIN + 5 * _PANEL_SIZE + 4 * _GAP
_IMAGE_ROW_TOP, _CHART_ROW_TOP, _CHART_HEIGHT = 190, 540, 250
_DPI = 100
_MAX_NAME_LENGTH, _MAX_CANDIDATE_LENGTH, _MAX_LABEL_LENGTH = 28, 16, 60
_STYLE = {"text.parse_math": False, "text.color": TEXT_COLOR, "font.size": 10}


def render_inspection_sheet(
    explanation: MatchExplanation,
    label: str,
    context: str,
    reason: str | None,
    names: Mapping[int, str],
) -> Image.Image:
    """Render `explanation`.

    `reason` is None without a decision. `context` names the gallery and the operating point.
    """
    height = (
        _CHART_ROW_TOP + _CHART_HEIGHT + 10 if explanation.stage_traces else _CHART_ROW_TOP - 40
    )
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure((_WIDTH / _DPI, height / _DPI), _DPI)
        canvas = FigureCanvasAgg(figure)
        subtitle = f"{sanitize_label(label, _MAX_LABEL_LENGTH)}  ·  {sanitize_label(context, 100)}"
        _draw_header(figure, explanation, subtitle, reason, names)
        _draw_body(
            figure,
            explanation,
            {
                subject_id: sanitize_label(name, _MAX_CANDIDATE_LENGTH)
                for subject_id, name in names.items()
            },
        )
        pixels, size = canvas.print_to_buffer()  # type: ignore[no-untyped-call]
    return Image.frombytes("RGBA", size, pixels).convert("RGB")


def sanitize_label(text: str, max_length: int) -> str:
    """Escape characters that the font lacks, and elide the middle beyond `max_length`."""
    font = font_manager.get_font(font_manager.findfont("DejaVu Sans"))
    text = "".join(
        char if char.isprintable() and font.get_char_index(ord(char)) else ascii(char)[1:-1]
        for char in text
    )
    return (
        text
        if len(text) <= max_length
        else f"{text[: max_length // 2 - 1]}…{text[-(max_length // 2) :]}"
    )


def _draw_header(
    figure: Figure,
    explanation: MatchExplanation,
    subtitle: str,
    reason: str | None,
    names: Mapping[int, str],
) -> None:
    short_names = {
        subject_id: sanitize_label(name, _MAX_NAME_LENGTH) for subject_id, name in names.items()
    }
    description, advice = describe_decision(explanation, reason, short_names)
    badge_text, color = {"match": ("✓ ACCEPT", PASS_COLOR), None: ("FACE FOUND", MUTED_COLOR)}.get(
        reason, ("✗ REJECT", FAIL_COLOR)
    )
    header = _add_axes(figure, 0, 0, _WIDTH, 150)
    header.set(xlim=(0, _WIDTH), ylim=(150, 0))
    header.set_axis_off()
    header.add_patch(Rectangle((0, 0), _WIDTH, 140, color="#f3f5f8"))
    header.add_patch(Rectangle((_MARGIN, 24), _PANEL_SIZE, 92, color=color))
    middle, left = _MARGIN + _PANEL_SIZE / 2, _MARGIN + _PANEL_SIZE + _GAP
    header.text(middle, 72, badge_text, color="white", size=20, weight="bold", ha="center")
    header.text(middle, 99, reason or "no decision", color="white", size=11, ha="center")
    lines = textwrap.wrap(description, 108)
    header.text(left, 24, "\n".join(lines), size=12, weight="bold", va="top")
    header.text(left, 34 + 20 * len(lines), textwrap.fill(advice, 135), size=10.5, va="top")
    header.text(left, 120, subtitle, color=MUTED_COLOR, size=9)
    for text in header.texts:
        _shrink_text_to_width(text, _WIDTH - _MARGIN - left)


def _draw_body(figure: Figure, explanation: MatchExplanation, names: Mapping[int, str]) -> None:
    def add_panel(column: int, title: str, top: int = _IMAGE_ROW_TOP, span: int = 1) -> Axes:
        width, height = (
            span * (_PANEL_SIZE + _GAP) - _GAP,
            _PANEL_SIZE if top < _CHART_ROW_TOP else _CHART_HEIGHT,
        )
        axes = _add_axes(figure, _MARGIN + column * (_PANEL_SIZE + _GAP), top, width, height)
        _shrink_text_to_width(axes.set_title(title, loc="left", size=11, weight="bold"), width)
        return axes

    scan, face = explanation.scan, explanation.face
    scan_panels = panels.ScanPanels(scan, face)
    scan_panels.draw_range_image(add_panel(0, "Range"))
    is_infrared = scan_panels.channel is Channel.INFRARED
    scan_panels.draw_image(add_panel(1, "Infrared" if is_infrared else "Colour"))
    top = _CHART_ROW_TOP if explanation.stage_traces else _IMAGE_ROW_TOP
    total_ms = sum(explanation.timings_ms.values())
    charts.draw_timing_chart(add_panel(4, f"Time: {total_ms:.1f} ms", top), explanation.timings_ms)
    if face is None:
        title = f"Distances: {scan.valid.mean():.0%} of the pixels have a reading"
        charts.draw_depth_histogram(add_panel(2, title, span=2), scan)
        return
    scan_panels.draw_control_points(add_panel(2, "Control points"), face)
    charts.draw_quality_chart(
        add_panel(0 if explanation.stage_traces else 3, "Quality", top), list_quality_limits(face)
    )
    if explanation.score_table:
        residuals = compute_residual_distances(explanation.score_table, explanation.stage_traces)
        best_id = explanation.stage_traces[-1].result.best_id
        scan_panels.draw_residual_heatmap(
            add_panel(3, f"Residual to {names[best_id]}"), face, residuals.point_distances_mm
        )
        panels.draw_region_residuals(
            add_panel(4, "Fifteen regions"),
            residuals.region_rms_mm,
            explanation.score_table.model.shape_model,
        )
        score_axes = add_panel(1, "Evidence at each stage", top, span=3)
        charts.draw_score_chart(score_axes, explanation.stage_traces, names)


def _shrink_text_to_width(text: Text, width: int) -> None:
    """Reduce the font size of `text` if it is wider than `width` pixels."""
    if (width_ratio := text.get_window_extent().width / width) > 1:
        text.set_fontsize(0.96 * float(text.get_fontsize()) / width_ratio)


def _add_axes(figure: Figure, left: int, top: int, width: int, height: int) -> Axes:
    figure_width, figure_height = figure.get_size_inches() * _DPI
    return figure.add_axes(
        (
            left / figure_width,
            1 - (top + height) / figure_height,
            width / figure_width,
            height / figure_height,
        )
    )
