"""The `evaluate` and `calibrate` commands."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from rangegate.lab.baselines.lu_jain import match_lu_jain
from rangegate.reporting.evaluation.breakdown import group_attempts
from rangegate.reporting.evaluation.dataset import read_dataset
from rangegate.reporting.evaluation.runner import run_evaluation
from tests.support.cli import run_cli
from tests.support.recognizers import BASELINE_RECOGNIZER

MARKUP = "<img src=x>[red]"


@pytest.fixture
def dataset_copy(dataset, tmp_path):
    return shutil.copytree(dataset, tmp_path / "set")


def test_evaluate_matches_identify(dataset, enrolled_state, identify_results):
    gallery_options = "--state", enrolled_state, "--json"
    [summary] = run_cli("evaluate", dataset, "--by", "Person", *gallery_options).results
    decisions = [
        (decision["scans"], decision["person"], decision["reason"], decision["stage"])
        for decision in summary["decisions"]
    ]
    assert decisions == [
        ([result["scan"]], result["person"], result["reason"], result["stage"])
        for result in identify_results
    ]
    claimed = run_cli(
        "identify", dataset / "probe/p0000", "--claim", "p0000", *gallery_options
    ).results
    false_non_match_count = summary["breakdown"]["person"]["p0000"]["fnmr"]["count"]
    assert false_non_match_count == sum(result["person"] is None for result in claimed)


def test_report_escapes_markup_and_counts_unreadable_scans(dataset_copy):
    truth_path = dataset_copy / "truth.csv"
    truth_path.write_text(truth_path.read_text().replace(",smile,", f",{MARKUP}\x1b,"))
    (dataset_copy / "enroll" / MARKUP).mkdir()
    (dataset_copy / "enroll" / MARKUP / "broken.abs").write_text("no scan")
    (dataset_copy / "probe/p0000/neutral-front.depth.png").write_text("no scan")
    arguments = (
        "--approach",
        3,
        "--no-color",
        "--report",
        dataset_copy / "r.html",
        "--state",
        dataset_copy / "none",
    )
    process = run_cli("evaluate", dataset_copy, *arguments, expected_status=1)
    assert "broken.abs" in process.stderr and "neutral-front" in process.stderr
    assert f"{MARKUP}\\x1b" in process.stdout and "\x1b" not in process.stdout
    html = (dataset_copy / "r.html").read_text()
    assert "<img" not in html and "&lt;img" in html
    assert html.count("<svg") == 5 and "<td>1 of 4</td>" in html


def test_report_starts_with_summary(dataset_copy, identify_results):
    for index in range(20):
        (dataset_copy / f"probe/blank{index}").mkdir()
        (dataset_copy / f"probe/blank{index}/scan.abs").write_text("no scan")
    process = run_cli(
        "evaluate",
        dataset_copy,
        "--report",
        dataset_copy / "r.html",
        "--state",
        dataset_copy / "none",
        expected_status=1,
    )
    accept_count = sum(result["person"] is not None for result in identify_results)
    html = (dataset_copy / "r.html").read_text()
    for text in " ".join(process.stdout.split()), html:
        introduction = text.partition("Rank-1")[0]
        assert f"Your people got in on {accept_count} of 18 tries." in introduction
        assert "Strangers got in on 0 of 6 tries." in introduction
        assert (
            "that is 0 of 1" in introduction
            and "under 95.0%" in introduction
            and "out 20 tries" in introduction
        )
        assert "cannot confirm the budget of 1 false accept in 1,000" in introduction
    assert html.count(">threshold ") == 2


def test_baseline_method_table_is_not_truncated(dataset):
    rows = [
        line.split() for line in run_cli("evaluate", dataset, "--method", "he").stdout.split("\n")
    ]
    assert ["m2hd", "100.0%", "92.8%"] in [[row[0], *row[3:]] for row in rows if row]
    assert {"hd", "shd", "wphd"} < {row[0] for row in rows if row}


def test_lu_jain_hierarchy_accepts_neutral_probes(dataset):
    trials = run_evaluation(
        read_dataset(dataset), match_lu_jain, BASELINE_RECOGNIZER
    ).trials_by_method["fused-hierarchy"]
    neutral = group_attempts(trials.dataset, "expression")["neutral"] & trials.is_mated
    assert trials.is_true_accept[neutral].all()
    assert {result.stage for result in trials.results} == {"global", "appearance"}


def test_calibration_is_audited_and_applied(
    dataset_copy, state_directory, accepted_probes, start_replay
):
    scan, person = accepted_probes[0]
    # Relabel mated probes as an impostor's, so that they count as false accepts.
    (dataset_copy / "probe" / person).rename(dataset_copy / "probe/double")
    [result] = run_cli("calibrate", dataset_copy, "--state", state_directory, "--json").results
    assert result["identify"]["shift"] > 0
    process = run_cli("identify", scan, "--state", state_directory, "--json")
    assert process.results[0]["person"] is None
    assert {
        event["decision"] for event in start_replay(dataset_copy / "probe/double").iter_decisions()
    } == {"reject"}
    [summary] = run_cli("evaluate", dataset_copy, "--state", state_directory, "--json").results
    assert summary["settings"]["calibrated"] and summary["rates"]["fpir"]["count"] == 0
    run_cli("calibrate", "--reset", "--state", state_directory)
    with closing(sqlite3.connect(state_directory / "gallery.db")) as database:
        records = database.execute("SELECT detail FROM audit WHERE kind = 'calibrate'").fetchall()
    assert [json.loads(detail)["tighten"] > 0 for (detail,) in records] == [True, False]


def test_wrong_usage_exits_2(dataset, tmp_path):
    process = run_cli("calibrate", dataset, "--state", tmp_path, expected_status=2)
    assert "no gallery" in process.stderr
    process = run_cli("evaluate", tmp_path, "--state", tmp_path, expected_status=2)
    assert "no scans" in process.stderr
    assert "--scale" in run_cli("train", tmp_path, "--scale", "nan", expected_status=2).stderr
