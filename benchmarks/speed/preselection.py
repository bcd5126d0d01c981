"""Measures the preselection hit rate and the true accept rate at 100,000 people."""

from benchmarks.accuracy.large_gallery import run_mated_trials
from benchmarks.speed.harness import record_target_result


def main():
    preselection_rate, accept_rate, _ = run_mated_trials()[:, -1].mean(axis=0)
    record_target_result(
        "100,000: frontal scans preselected",
        f"{preselection_rate:.1%}",
        "99.5%",
        preselection_rate >= 0.995,
    )
    record_target_result("100,000: accepted", f"{accept_rate:.1%}", "85%", accept_rate >= 0.85)
