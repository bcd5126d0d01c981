"""Draw the inspection sheet's quality, score and timing bar charts."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes

from rangegate.matcher.explanation import QualityLimit
from rangegate.matcher.scan import Scan
from rangegate.matcher.scoring.calibration import MIN_LOG_ODDS
from rangegate.matcher.scoring.cascade import StageResult, StageTrace
from rangegate.matcher.scoring.score_table import Stage

TEXT_COLOR = "#1b2430"
MUTED_COLOR = "#5b6675"
BAR_BACKGROUND_COLOR = "#e9edf2"
PASS_COLOR = "#17794a"
FAIL_COLOR = "#b3261e"
SHAPE_SCORE_COLOR = "#35609f"
APPEARANCE_SCORE_COLOR = "#e9a23b"

_MIN_ROW_COUNT = 4
_BAR_HEIGHT = 0.24


def draw_quality_chart(axes: Axes, limits: list[QualityLimit]) -> None:
    _configure_axes(axes, 1)
    for row, limit in enumerate(limits):
        full_scale = 100 if limit.unit == "%" else 1.25 * limit.limit
        digits = 0 if limit.unit == "%" else 2
        _draw_label(axes, row, f"{limit.name} {limit.value:.{digits}f} {limit.unit}")
        bound = f"{'at least' if limit.is_minimum else 'at most'} {limit.limit:g}"
        _draw_check_result(axes, row, bound, limit.is_met)
        axes.barh(
            row,
            [1, limit.value / full_scale],
            _BAR_HEIGHT,
            color=[BAR_BACKGROUND_COLOR, SHAPE_SCORE_COLOR if limit.is_met else FAIL_COLOR],
        )
        _draw_limit_marker(axes, row, limit.limit / full_scale)


def draw_score_chart(axes: Axes, stage_traces: list[StageTrace], names: Mapping[int, str]) -> None:
    x_max = 1.1 * max(
        max(result.accept_threshold, result.best_score.fused_log_odds) for _, result in stage_traces
    )
    _configure_axes(axes, x_max)
    for row, (stage, decision) in enumerate(stage_traces):
        score, threshold = decision.best_score.fused_log_odds, decision.accept_threshold
        total = max(score, 0)
        uses_appearance = stage not in (Stage.GLOBAL, Stage.LOCAL)
        shape = min(max(decision.best_score.shape_log_odds, 0), total) if uses_appearance else total
        axes.barh(row, [x_max, shape], _BAR_HEIGHT, color=[BAR_BACKGROUND_COLOR, SHAPE_SCORE_COLOR])
        if decision.passes_shape_check:
            axes.barh(row, total - shape, _BAR_HEIGHT, shape, color=APPEARANCE_SCORE_COLOR)
        else:
            axes.barh(
                row,
                total - shape,
                _BAR_HEIGHT,
                shape,
                fc="white",
                ec=APPEARANCE_SCORE_COLOR,
                hatch="////",
                lw=0,
            )
        _draw_limit_marker(axes, row, threshold)
        _draw_label(axes, row, f"{stage}: {names[decision.best_id]}")
        score_text = f"{score:z.1f}" if score > MIN_LOG_ODDS else "none"
        _draw_check_result(axes, row, f"{score_text}, needs {threshold:.1f}", score >= threshold)
        notes = "  ·  ".join(_format_stage_notes(decision, uses_appearance, names))
        axes.text(0, row + 0.36, notes, color=MUTED_COLOR, size=8.5)
    if len(stage_traces) == 1:
        axes.text(0, 0.76, "The later stages were not needed.", color=MUTED_COLOR)


def draw_timing_chart(axes: Axes, timings_ms: Mapping[str, float]) -> None:
    _configure_axes(axes, sum(timings_ms.values()), max(_MIN_ROW_COUNT, len(timings_ms)))
    start = 0.0
    for row, (name, duration_ms) in enumerate(timings_ms.items()):
        _draw_label(axes, row, "shortlist and global" if name == "global" else name)
        _draw_label(axes, row, f"{duration_ms:.1f} ms", x=1, ha="right")
        axes.barh(row, sum(timings_ms.values()), _BAR_HEIGHT, color=BAR_BACKGROUND_COLOR)
        axes.barh(row, duration_ms, _BAR_HEIGHT, start, color=MUTED_COLOR)
        start += duration_ms


def draw_depth_histogram(axes: Axes, scan: Scan) -> None:
    """Plot the valid depths of `scan`, which reveal a wrong scale or an empty scene."""
    axes.hist(scan.points[..., 2][scan.valid] / 1000, 40, color=SHAPE_SCORE_COLOR)
    axes.set(xlabel="metres from the sensor", yticks=[])
    axes.locator_params(axis="x", nbins=5)
    axes.spines[["top", "left", "right"]].set_visible(False)


def _format_stage_notes(
    decision: StageResult, uses_appearance: bool, names: Mapping[int, str]
) -> list[str]:
    score, notes = decision.best_score, []
    if uses_appearance and score.shape_log_odds > MIN_LOG_ODDS:
        shape = f"shape alone {score.shape_log_odds:z.1f}, needs {decision.min_shape_score:.1f}"
        notes.append(f"{'✓' if decision.passes_shape_check else '✗'} {shape}")
    if decision.runner_up_id is None:
        return [*notes, "no rival near"]
    margin_text = f"by {decision.rank1_margin:.1f}, needs {decision.min_rank1_margin:.1f}"
    symbol = "✓" if decision.is_unambiguous else "✗"
    return [*notes, f"{symbol} leads {names[decision.runner_up_id]} {margin_text}"]


def _configure_axes(axes: Axes, x_max: float, row_count: int = _MIN_ROW_COUNT) -> None:
    axes.set(xlim=(0, x_max), ylim=(row_count - 0.5, -0.55))
    axes.set_axis_off()


def _draw_label(
    axes: Axes, row: int, text: str, x: float = 0, ha: str = "left", color: str = TEXT_COLOR
) -> None:
    axes.text(x, row - 0.24, text, ha=ha, color=color, transform=axes.get_yaxis_transform())


def _draw_check_result(axes: Axes, row: int, text: str, is_met: bool) -> None:
    _draw_label(
        axes,
        row,
        f"{text} {'✓' if is_met else '✗'}",
        1,
        "right",
        PASS_COLOR if is_met else FAIL_COLOR,
    )


def _draw_limit_marker(axes: Axes, row: int, position: float) -> None:
    axes.plot(
        [position, position],
        row + np.array([-0.7, 0.7]) * _BAR_HEIGHT,
        color=TEXT_COLOR,
        lw=2,
        solid_capstyle="butt",
    )
