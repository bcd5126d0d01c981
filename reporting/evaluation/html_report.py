"""Render a self-contained HTML report with tables and inline SVG charts."""

import io
import math
from collections.abc import Sequence
from importlib.resources import files

import jinja2
import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, PercentFormatter

from rangegate.reporting.evaluation.conclusions import Conclusion, build_conclusions
from rangegate.reporting.evaluation.metrics import RateEstimate
from rangegate.reporting.evaluation.summary import DetSummary, EvaluationSummary
from rangegate.reporting.evaluation.tables import Table, format_dataset_description, format_percent


def render_html_report(summaries: Sequence[EvaluationSummary], tables: Sequence[Table]) -> str:
    """Render `summaries` and `tables`. Charts contain no dataset text; all else is escaped."""
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        charts = [(summary.method, _render_charts(summary)) for summary in summaries]
    first_summary = summaries[0]
    conclusions = build_conclusions(first_summary) if len(summaries) == 1 else []
    description = format_dataset_description(first_summary)
    return render_html_page(first_summary.set, description, conclusions, tables, charts)


def render_html_page(
    subject: str,
    description: str,
    conclusions: Sequence[Conclusion],
    tables: Sequence[Table],
    charts: Sequence[tuple[str, list[Markup]]] = (),
) -> str:
    """Render a report on `subject`. `charts` pairs each method's name with its charts."""
    template_source = (files(__package__) / "data/report.html").read_text("utf-8")
    template = jinja2.Template(template_source, autoescape=True, undefined=jinja2.StrictUndefined)
    page: str = template.render(
        dataset_name=subject,
        description=description,
        conclusions=conclusions,
        tables=tables,
        charts=charts,
    )
    return page


def _render_charts(summary: EvaluationSummary) -> list[Markup]:
    rates = summary.rates
    chart_axes = [_plot_cmc(summary.cmc)] if summary.cmc else []
    modes = (
        ("Identification", summary.identification, ("FPIR", "FNIR"), (rates.fpir, rates.fnir)),
        ("Claimed identity", summary.verification, ("FMR", "FNMR"), (rates.fmr, rates.fnmr)),
    )
    chart_axes += [
        _plot_det(title, curve, axis_labels, *operating_point)
        for title, curve, axis_labels, operating_point in modes
        if curve
    ]
    chart_axes += [_plot_score_histogram(title, curve) for title, curve, *_ in modes if curve]
    return [_render_svg(axes) for axes in chart_axes]


def _create_axes(title: str, x_label: str, y_label: str) -> Axes:
    axes = Figure((4.4, 3.7), layout="constrained").add_subplot(xlabel=x_label, ylabel=y_label)
    axes.set_title(title, loc="left", pad=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    return axes


def _plot_cmc(identification_rates: list[float]) -> Axes:
    axes = _create_axes("Cumulative match (CMC)", "rank", "mates within this rank")
    axes.plot(
        range(1, len(identification_rates) + 1), identification_rates, marker=".", clip_on=False
    )
    axes.set_ylim(max(math.floor(20 * identification_rates[0] - 1) / 20, 0), 1)
    axes.set_xlim(0.5, len(identification_rates) + 0.5)
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return axes


def _plot_det(
    title: str,
    curve: DetSummary,
    axis_labels: tuple[str, str],
    false_positive: RateEstimate,
    false_negative: RateEstimate,
) -> Axes:
    axes = _create_axes(f"{title}: DET", *axis_labels)
    # A logarithmic axis has no zero, so zero errors are plotted at its limit, as 0.5 errors.
    x_min, y_min = (min(0.5 / estimate.total, 0.1) for estimate in (false_positive, false_negative))
    x_values = np.maximum([1, *curve.false_positive, 0], x_min)
    y_values = np.maximum([curve.false_negative[0], *curve.false_negative, 1], y_min)
    axes.step(
        x_values, y_values, where="pre", label=f"EER {format_percent(curve.eer)}", clip_on=False
    )
    operating_point = max(false_positive.rate or 0, x_min), max(false_negative.rate or 0, y_min)
    axes.plot(*operating_point, "o", label="operating point", clip_on=False)
    axes.set(xscale="log", yscale="log", xlim=(x_min, 1), ylim=(y_min, 1))
    axes.minorticks_off()
    for axis, axis_min in (axes.xaxis, x_min), (axes.yaxis, y_min):
        # A small dataset spans too few decades, so add ticks at multiples of 2 and 5.
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if axis_min > 0.005 else (1,)))
        axis.set_major_formatter(lambda rate, _: f"{rate * 100:g}%")
    _add_legend(axes)
    return axes


def _plot_score_histogram(title: str, curve: DetSummary) -> Axes:
    axes = _create_axes(f"{title}: scores", "score", "share of scores")
    edges, width = curve.bin_edges, curve.bin_edges[1] - curve.bin_edges[0]
    unscored_x = edges[0] - (edges[-1] - edges[0]) / 6  # position of the bars for unscored attempts
    for label, counts, unscored, color in (
        ("right person", curve.mated, curve.mated_unscored, "C0"),
        ("somebody else", curve.non_mated, curve.non_mated_unscored, "C1"),
    ):
        total = sum(counts) + unscored
        legend_label = f"{label}: {total:,}"
        axes.stairs(
            np.divide(counts, total), edges, fill=True, alpha=0.6, color=color, label=legend_label
        )
        axes.bar(unscored_x, unscored / total, width, alpha=0.6, color=color, hatch="//")
    ticks = [
        tick
        for tick in MaxNLocator(5).tick_values(edges[0], edges[-1])
        if edges[0] <= tick <= edges[-1]
    ]
    axes.set_xticks([unscored_x, *ticks], ["none", *(f"{tick:g}" for tick in ticks)])
    if (threshold := curve.operating_threshold) is not None:
        axes.axvline(threshold, color="#1c2430", linestyle="--", label=f"threshold {threshold:.1f}")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    _add_legend(axes)
    return axes


def _add_legend(axes: Axes) -> None:
    """Add the legend below `axes`, where it occludes no data."""
    axes.legend(loc="upper center", bbox_to_anchor=(0.45, -0.22), ncols=2, frameon=False)


def _render_svg(axes: Axes) -> Markup:
    buffer = io.StringIO()
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(
        buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return Markup("<svg" + buffer.getvalue().partition("<svg")[2])
