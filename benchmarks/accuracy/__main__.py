"""`make accuracy`: checks the accuracy targets on the test sets, then the false accept rates."""

import os
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.accuracy import real_faces
from benchmarks.accuracy.rows import Row, format_maximum_row, format_minimum_row, print_table
from rangegate.common.process_pool import map_in_processes
from rangegate.drivers.formats import read_scan
from rangegate.lab.simulator import load_heads, write_dataset
from rangegate.lab.training.embedding_calibration import embed_collections, iter_impostor_pairs
from rangegate.lab.training.portraits import read_portrait_collections
from rangegate.matcher.enrollment import (
    build_template,
    find_duplicate_enrollment,
    locate_view_faces,
)
from rangegate.matcher.scoring.calibration import CALIBRATION_FMRS
from rangegate.matcher.scoring.thresholds import Budget
from rangegate.reporting.evaluation.breakdown import group_attempts
from rangegate.reporting.evaluation.dataset import read_dataset
from rangegate.reporting.evaluation.memory_gallery import EnrollmentRecord, build_gallery
from rangegate.reporting.evaluation.methods import (
    DEFAULT_METHOD,
    create_multi_frame_method,
    create_single_frame_method,
)
from rangegate.reporting.evaluation.metrics import estimate_rate
from rangegate.reporting.evaluation.runner import TrialResults, run_evaluation
from rangegate.reporting.evaluation.summary import compute_rates
from tests.support.recognizers import BASELINE_RECOGNIZER, load_embedding_recognizer

MAX_FRONTAL_YAW_DEG = 20


def report_portrait_fmrs(data_directory: Path) -> None:
    calibration = load_embedding_recognizer().model.embedding_calibration
    collections = read_portrait_collections(data_directory / "portraits")

    def iter_rows() -> Iterator[Row]:
        for entry in embed_collections(collections, load_embedding_recognizer().embedding_model):
            for name, pairing, *_, similarities in iter_impostor_pairs(entry, calibration):
                rates = (
                    f"{(similarities >= threshold).mean():.1e}"
                    for threshold in calibration.impostor_quantiles[pairing]
                )
                channels = " / ".join(channel.name.lower() for channel in pairing)
                yield f"{name}, {channels}", f"{len(similarities) // 2:,}", *rates

    title = "Impostor portrait pairs (real) that reach the embedding threshold for each FMR"
    print_table(
        title, iter_rows(), ("portraits", "pairs", *(f"{fmr:g}" for fmr in CALIBRATION_FMRS))
    )


def run_dataset_trials(
    directory: Path, frames_per_attempt: int = 1, color: bool = True, recognizer=BASELINE_RECOGNIZER
) -> TrialResults:
    if frames_per_attempt > 1:
        method = create_multi_frame_method(Budget())
    else:
        method = create_single_frame_method(Budget())
    return run_evaluation(
        read_dataset(directory, frames_per_attempt), method, recognizer, color=color
    ).trials_by_method[DEFAULT_METHOD]


def iter_accept_rows(trials: TrialResults, accept_target: float | None) -> Iterator[Row]:
    yield format_minimum_row("rank-1", compute_rates(trials).rank_1)
    yield format_minimum_row(
        "genuine accepted", estimate_rate(trials.is_true_accept[trials.is_mated]), accept_target
    )
    yield format_maximum_row(
        "false accepts or misidentifications", estimate_rate(trials.is_misidentified)
    )


def iter_laser_rows(trials: TrialResults, accept_target: float) -> Iterator[Row]:
    dataset, is_mated = trials.dataset, trials.is_mated
    yield from iter_accept_rows(trials, accept_target)
    for expression, is_in_group in group_attempts(dataset, "expression").items():
        yield format_minimum_row(
            f"accepted, {expression}", estimate_rate(trials.is_true_accept[is_mated & is_in_group])
        )
    is_frontal = (
        np.abs([float(attempt.labels[0]["yaw"]) for attempt in dataset.attempts])
        < MAX_FRONTAL_YAW_DEG
    )
    yield format_minimum_row(
        "accepted, frontal", estimate_rate(trials.is_true_accept[is_mated & is_frontal])
    )
    yield format_minimum_row(
        "true claims accepted", estimate_rate(trials.verified_mask[trials.mate_mask])
    )
    yield format_maximum_row("false claims accepted", compute_rates(trials).fmr)
    is_early_accept = [
        result.stage == "global" for result in trials.results if result.accepted_index is not None
    ]
    yield format_minimum_row("accepts at the global stage", estimate_rate(is_early_accept), 0.5)
    is_lightest, *_, is_darkest = group_attempts(dataset, "skin_tone").values()
    for name, is_in_group in ("lightest", is_lightest), ("darkest", is_darkest):
        yield format_minimum_row(
            f"accepted, {name} third", estimate_rate(trials.is_true_accept[is_mated & is_in_group])
        )


def iter_duplicate_rows(directory: Path) -> Iterator[Row]:
    """Check each subject of the set in `directory` against all who were enrolled before them."""
    scan_paths = list(read_dataset(directory).enrollment_paths.values())

    def enroll_subject(index):
        views = locate_view_faces([*map(read_scan, scan_paths[index])], BASELINE_RECOGNIZER)
        faces = list(views.faces.values())
        template = build_template(faces, BASELINE_RECOGNIZER).template
        return faces, EnrollmentRecord.from_template(template, BASELINE_RECOGNIZER)

    faces, records = zip(
        *map_in_processes(enroll_subject, len(scan_paths), "Enrolling"), strict=True
    )
    refusals = [
        find_duplicate_enrollment(
            faces[index], build_gallery(enumerate(records[:index])), BASELINE_RECOGNIZER
        )
        is not None
        for index in range(len(records))
    ]
    yield format_maximum_row(
        "different people rejected as duplicates", estimate_rate(refusals), 1 / 200
    )


def report_simulated_datasets(data_directory: Path) -> None:
    vivid_directory = data_directory / "sets/vivid-sim"
    print_table("vivid-sim (simulated)", iter_laser_rows(run_dataset_trials(vivid_directory), 0.95))
    print_table("vivid-sim, enrolled one by one", iter_duplicate_rows(vivid_directory))
    print_table(
        "vivid-sim, with the embedding model",
        iter_accept_rows(
            run_dataset_trials(vivid_directory, recognizer=load_embedding_recognizer()), 0.95
        ),
    )
    print_table(
        "vivid-sim, three frames per attempt",
        iter_accept_rows(run_dataset_trials(vivid_directory, frames_per_attempt=3), None),
    )
    print_table(
        "vivid-sim, without colour",
        iter_accept_rows(run_dataset_trials(vivid_directory, color=False), None),
    )
    with TemporaryDirectory() as directory:
        write_dataset(
            Path(directory),
            load_heads(),
            enrolled_count=100,
            impostor_count=50,
            include_smile=True,
            seed=12,
        )
        print_table(
            "The simulator's laser, with a smile enrolled",
            iter_laser_rows(run_dataset_trials(Path(directory)), 0.97),
        )


def main(parts: list[str]) -> None:
    data_directory = os.environ.get("RANGEGATE_DATA")
    dataset_reports = {
        "real": lambda _: real_faces.main(),
        "photographs": report_portrait_fmrs,
        "simulated": report_simulated_datasets,
    }
    all_parts = (
        *dataset_reports,
        "multi_frame",
        "held_out",
        "template_drift",
        "false_accepts",
        "large_gallery",
    )
    for name in parts or all_parts:
        if name not in dataset_reports:
            import_module(f"benchmarks.accuracy.{name}").main()
        elif data_directory:
            dataset_reports[name](Path(data_directory))
        else:
            print(f"RANGEGATE_DATA is not set, so `{name}` is skipped.")


if __name__ == "__main__":
    main(sys.argv[1:])
