"""The `evaluate` and `calibrate` commands, which run the matcher on a labeled dataset."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from rangegate.cli.context import CommandContext
from rangegate.cli.options import json_option, scan_context_options
from rangegate.cli.output import (
    escape_unprintable,
    print_error,
    print_json,
    print_line,
    start_logging,
)

if TYPE_CHECKING:
    from rangegate.reporting.evaluation.dataset import Dataset
    from rangegate.reporting.evaluation.tables import Table

_DATASET_PATH = click.Path(exists=True, file_okay=False, path_type=Path)


def _validate_report_path(
    _context: click.Context, _option: click.Parameter, report_file: Path | None
) -> Path | None:
    if report_file and not report_file.parent.is_dir():
        raise click.UsageError(
            f"--report: there is no folder {escape_unprintable(str(report_file.parent))}"
        )
    return report_file


report_option = click.option(
    "--report",
    "report_file",
    metavar="FILE.html",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    callback=_validate_report_path,
    help="Also write the results as a web page.",
)


@click.command("evaluate")
@click.argument("dataset_directory", metavar="SET", type=_DATASET_PATH, required=False)
@click.option(
    "--walk-test",
    "use_walk_tests",
    is_flag=True,
    help="Instead of SET, use what walk tests captured.",
)
@click.option(
    "--method",
    metavar="NAME",
    help="A paper's whole table (lu-jain, he) or one row of it.  [default: cascade, the door's]",
)
@click.option(
    "--approach",
    "frames_per_attempt",
    metavar="N",
    type=click.IntRange(min=1),
    default=1,
    help="Take each N consecutive probes as one multi-frame attempt.",
)
@click.option("--no-color", is_flag=True, help="Use range alone, as in the dark.")
@click.option(
    "--by",
    "breakdown_columns",
    metavar="COLUMN",
    multiple=True,
    help="Break down by this truth.csv column.",
)
@report_option
@json_option
@scan_context_options
def evaluate_accuracy(
    context: CommandContext,
    dataset_directory: Path | None,
    use_walk_tests: bool,
    method: str | None,
    frames_per_attempt: int,
    no_color: bool,
    breakdown_columns: tuple[str, ...],
    report_file: Path | None,
    as_json: bool,
) -> None:
    """Measure error rates, of identification and of verification, on a labelled set.

    SET holds enroll/PERSON and probe/PERSON directories; a person with probes only is an impostor.
    The site's target rates and calibration apply, but its gallery is neither needed nor changed.
    """
    if use_walk_tests == (dataset_directory is not None) or (
        use_walk_tests and frames_per_attempt > 1
    ):
        raise click.UsageError("give either SET or --walk-test, which has no --approach")
    _start_fork_server()

    from rangegate.daemon.loading import configured_recognizer
    from rangegate.lab.baselines.papers import PAPER_BY_METHOD, PAPERS
    from rangegate.reporting.evaluation.breakdown import select_breakdown_columns
    from rangegate.reporting.evaluation.conclusions import build_conclusions
    from rangegate.reporting.evaluation.methods import (
        DEFAULT_METHOD,
        create_multi_frame_method,
        create_single_frame_method,
    )
    from rangegate.reporting.evaluation.runner import run_evaluation
    from rangegate.reporting.evaluation.summary import summarize_trials
    from rangegate.reporting.evaluation.tables import (
        build_summary_tables,
        format_dataset_description,
    )

    method = method or DEFAULT_METHOD
    if method not in (known_methods := [DEFAULT_METHOD, *PAPER_BY_METHOD]):
        raise click.UsageError(f"--method must be one of {', '.join(known_methods)}")
    paper = PAPER_BY_METHOD.get(method)
    if paper and frames_per_attempt > 1:
        raise click.UsageError("--approach needs the default method; the papers judge single scans")
    start_logging()
    recognizer = configured_recognizer(context.config)
    operating_point = context.config.false_accepts.operating_point
    settings: dict[str, object] = {"scans_per_attempt": frames_per_attempt, "color": not no_color}
    if not paper:
        if context.gallery_config.has_store():
            with context.open_store(read_only=True) as store:
                operating_point = store.site_calibration.apply_calibration(
                    operating_point, recognizer.version
                )
        settings |= {
            "budget": operating_point.target_fpir,
            "claim_budget": operating_point.target_fmr,
        }
        settings |= {
            "calibrated": any(operating_point.site_calibration),
            "embedding": bool(recognizer.embedding_model),
        }
    if paper:
        methods = paper.match_function
    elif frames_per_attempt > 1:
        methods = create_multi_frame_method(operating_point)
    else:
        methods = create_single_frame_method(operating_point)
    with _map_dataset_errors():
        dataset = _load_dataset(context, dataset_directory, frames_per_attempt)
        columns = select_breakdown_columns(dataset, breakdown_columns)
        trials, read_errors = run_evaluation(
            dataset, methods, recognizer, color=not no_color, file_settings=context.config.files
        )
    compared_paper = PAPERS.get(method)
    method_names = compared_paper.published_rank1_rates if compared_paper else [method]
    summaries = [
        summarize_trials(name, trials[name], columns, settings, None if paper else operating_point)
        for name in method_names
    ]
    tables = (
        compared_paper.build_comparison_tables(trials)
        if compared_paper
        else build_summary_tables(summaries[0])
    )
    if report_file:  # first, so that a closed pipe cannot lose it
        from rangegate.reporting.evaluation.html_report import render_html_report

        report_file.write_text(render_html_report(summaries, tables), "utf-8")
    if as_json:
        for summary in summaries:
            print_json(summary)
    else:
        print_line(escape_unprintable(format_dataset_description(summaries[0])))
        print_conclusions([] if compared_paper else build_conclusions(summaries[0]))
        print_tables(tables)
    _exit_with_read_errors(read_errors)


@click.command("calibrate")
@click.argument("dataset_directory", metavar="SET", type=_DATASET_PATH, required=False)
@click.option(
    "--walk-test",
    "use_walk_tests",
    is_flag=True,
    help="Instead of SET, use what walk tests captured.",
)
@click.option("--reset", "should_reset", is_flag=True, help="Return to the shipped thresholds.")
@json_option
@scan_context_options
def calibrate_thresholds(
    context: CommandContext,
    dataset_directory: Path | None,
    use_walk_tests: bool,
    should_reset: bool,
    as_json: bool,
) -> None:
    """Fit the thresholds to a labelled set from this site's own scanner.

    Any set may tighten them. They loosen only as far as its impostors prove the target rate. This
    replaces the last calibration, and a running daemon takes it up when it restarts.
    """
    if should_reset + use_walk_tests + (dataset_directory is not None) != 1:
        raise click.UsageError("give either SET or --reset or --walk-test")
    start_logging()
    context.open_store().close()  # fail before the slow part, and start workers with nothing open

    _start_fork_server()

    from rangegate.daemon.loading import configured_recognizer
    from rangegate.reporting.evaluation.methods import DEFAULT_METHOD, create_single_frame_method
    from rangegate.reporting.evaluation.runner import run_evaluation
    from rangegate.reporting.evaluation.site_calibration import (
        compute_required_impostor_count,
        fit_site_calibration,
    )

    recognizer = configured_recognizer(context.config)
    operating_point = context.config.false_accepts.operating_point
    calibration = operating_point.site_calibration
    gallery_size = impostor_count = 0
    read_errors: list[str] = []
    if not should_reset:
        with _map_dataset_errors():
            trials, read_errors = run_evaluation(
                _load_dataset(context, dataset_directory),
                create_single_frame_method(operating_point),
                recognizer,
                file_settings=context.config.files,
            )
            calibration, impostor_count = fit_site_calibration(
                trials[DEFAULT_METHOD], operating_point
            )
        gallery_size = len(trials[DEFAULT_METHOD].gallery_names)
    source: str | None
    if dataset_directory:
        source = escape_unprintable(str(dataset_directory.resolve()))
    else:
        source = "walk test" if use_walk_tests else None
    provenance: dict[str, object] = {
        "set": source,
        "people": gallery_size,
        "strangers": impostor_count,
    }
    with context.open_store() as store:
        store.site_calibration.save_calibration(calibration, recognizer.version, provenance)

    threshold_changes = {}
    for name, target_rate, is_verification in (
        ("identify", operating_point.target_fpir, False),
        ("claim", operating_point.target_fmr, True),
    ):
        default_threshold, calibrated_threshold = (
            replace(operating_point, site_calibration=candidate).compute_accept_threshold(
                gallery_size, is_verification
            )
            for candidate in (operating_point.site_calibration, calibration)
        )
        required_count = compute_required_impostor_count(target_rate)
        threshold_changes[name] = {
            "shift": calibrated_threshold - default_threshold,
            "strangers_needed": required_count,
        }
        direction = "tightened" if calibrated_threshold > default_threshold else "loosened"
        change = f"{direction} by {abs(calibrated_threshold - default_threshold):.2f}"
        if calibrated_threshold == default_threshold:
            change = "as shipped"
            if not should_reset and impostor_count < required_count:
                change += f"; to loosen takes {required_count:,} strangers, not {impostor_count}"
        if not as_json:
            print_line(f"{name} threshold: {change}")
    if as_json:
        print_json(provenance | threshold_changes)
    else:
        state_directory = escape_unprintable(str(context.state_directory))
        print_line(f"saved in {state_directory}; reload the daemon to use it")
    _exit_with_read_errors(read_errors)


def print_conclusions(conclusions: Iterable[tuple[str, str]]) -> None:
    for headline, detail in conclusions:
        print_line(f"\n{click.style(headline, bold=True)}\n{click.wrap_text(detail)}")


def print_tables(tables: Iterable[Table]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    console = Console(markup=False, emoji=False, highlight=False)
    for title, (first_heading, *other_headings), rows in tables:
        columns = (
            Column(escape_unprintable(name), justify="right", overflow="fold")
            for name in other_headings
        )
        first_column = Column(escape_unprintable(first_heading), overflow="fold")
        table = Table(first_column, *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for row in rows:
            table.add_row(*map(escape_unprintable, row))
        console.print(f"\n{escape_unprintable(title)}", style="bold")
        console.print(table)


def _load_dataset(
    context: CommandContext, dataset_directory: Path | None, frames_per_attempt: int = 1
) -> Dataset:
    from rangegate.reporting.evaluation.dataset import read_dataset, read_walk_tests

    if dataset_directory:
        return read_dataset(dataset_directory, frames_per_attempt)
    with context.open_store(read_only=True) as store:
        return read_walk_tests(store)


@contextmanager
def _map_dataset_errors() -> Iterator[None]:
    """Convert DatasetError to click.UsageError."""
    from rangegate.reporting.evaluation.dataset import DatasetError

    try:
        yield
    except DatasetError as error:
        raise click.UsageError(escape_unprintable(str(error))) from error


def _exit_with_read_errors(read_errors: list[str]) -> None:
    for message in read_errors:
        print_error(message)
    sys.exit(int(bool(read_errors)))


def _start_fork_server() -> None:
    """Let the workers' server import the matcher while this process does."""
    from rangegate.common.process_pool import start_fork_server

    start_fork_server(["rangegate.common.process_pool", "rangegate.reporting.evaluation.runner"])


COMMANDS = (calibrate_thresholds, evaluate_accuracy)
