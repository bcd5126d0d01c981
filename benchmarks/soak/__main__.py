"""Runs the soak trials, and exits with status 1 if an invariant is violated."""

import argparse
import os
import sys
import time
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import NamedTuple

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as the command sets it, before numpy loads

from benchmarks.soak.crash_recovery import run_crash_recovery_trial
from benchmarks.soak.endurance import run_endurance_trial
from benchmarks.soak.fault_injection import (
    run_full_disk_trial,
    run_matcher_fault_trial,
    run_scanner_fault_trial,
)
from benchmarks.soak.fuzz import run_fuzz_trial
from benchmarks.soak.harness import InvariantViolationError, SoakHarness
from benchmarks.soak.malformed_input import run_malformed_request_trial, run_malformed_scan_trial


class TrialSize(NamedTuple):
    kill_count: int
    decision_count: int
    retry_count: int
    outage_s: float
    fuzzed_file_count: int  # per file format


FULL_SIZE = TrialSize(
    kill_count=200, decision_count=50_000, retry_count=5, outage_s=3, fuzzed_file_count=500
)
SMALL_SIZE = TrialSize(
    kill_count=4, decision_count=500, retry_count=3, outage_s=0.3, fuzzed_file_count=10
)
# By `--only` value. A trial takes (harness, size, random) and yields its findings.
TRIALS = {
    "kills": run_crash_recovery_trial,
    "scanner_faults": run_scanner_fault_trial,
    "matcher_fault": run_matcher_fault_trial,
    "full_disk": run_full_disk_trial,
    "endurance": run_endurance_trial,
    "hostile_scans": run_malformed_scan_trial,
    "fuzzed_files": run_fuzz_trial,
    "malformed_requests": run_malformed_request_trial,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=TRIALS)
    parser.add_argument("--small", action="store_true", help="the sizes that the tests use")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scans", type=Path, help="a simulated set of three people or more")
    options = parser.parse_args()
    size = SMALL_SIZE if options.small else FULL_SIZE
    failure_count = 0
    with TemporaryDirectory(prefix="soak-") as temporary:
        directory = Path(temporary)
        scan_directory = options.scans or directory / "scans"
        with SoakHarness(directory / "enrolled", scan_directory) as setup_harness:
            if not options.scans:
                setup_harness.wait_for_exit(
                    setup_harness.start_command(
                        "simulate", scan_directory, "--people", 3, "--strangers", 0
                    )
                )
            setup_harness.wait_for_exit(
                setup_harness.start_command("enroll", "--from", scan_directory / "enroll")
            )
        for name in options.only or TRIALS:
            with SoakHarness(directory / name, scan_directory) as harness:
                harness.copy_gallery(setup_harness.state_directory)
                findings = TRIALS[name](harness, size, Random(options.seed))
                if not report_trial(name, harness, findings):
                    failure_count += 1
    return int(failure_count > 0)


def report_trial(name, harness, findings):
    """Run a trial by printing its `findings`. Return whether every invariant held."""
    started_at = time.monotonic()
    print(name, flush=True)
    try:
        for finding in findings:
            print(f"  {finding}", flush=True)
    except InvariantViolationError as error:
        log_tail = Path(harness.log_path).read_text()[-2000:]
        print(f"  FAILED invariant: {error}\n{log_tail}", flush=True)
        return False
    print(f"  holds ({time.monotonic() - started_at:.0f} s)", flush=True)
    return True


if __name__ == "__main__":
    sys.exit(main())
