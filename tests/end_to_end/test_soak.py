"""The soak benchmark, at a reduced size."""

import subprocess
import sys
from pathlib import Path


def test_small_soak_passes_every_trial(dataset):
    command = [sys.executable, "-m", "benchmarks.soak", "--small", "--scans", dataset]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.count("  holds") == 8
