"""Runs and measures the real CLI and daemon as subprocesses."""

import os
import pickle
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from rangegate.daemon.client import Received, Subscriber

CLI_COMMAND = [sys.executable, "-m", "rangegate.cli"]
TARGET_RESULTS = []


def time_call(function, *arguments, **options):
    """Return the duration of one call to `function`, in seconds."""
    started_at = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started_at


class ResourceUsage(NamedTuple):
    seconds: float
    peak_mb: float


def measure_command(*arguments, **environment):
    """Run a CLI command under GNU time, since `wait4` would include this process's peak memory."""
    command_line = ["/usr/bin/time", "--format", "%M", *CLI_COMMAND, *map(str, arguments)]
    env, started_at = os.environ | environment, time.perf_counter()
    completed = subprocess.run(command_line, capture_output=True, env=env, text=True)
    elapsed_s = time.perf_counter() - started_at
    # Among hundreds of simulated views, one has no detectable face.
    if completed.returncode and not (completed.returncode == 1 and "--from" in arguments):
        raise RuntimeError(completed.stderr)
    return ResourceUsage(elapsed_s, int(completed.stderr.split()[-1]) * 1024e-6)


def time_command(*arguments, **environment):
    return measure_command(*arguments, **environment).seconds


@contextmanager
def start_command(*arguments):
    with subprocess.Popen([*CLI_COMMAND, *map(str, arguments)], stderr=subprocess.PIPE) as process:
        yield process
        process.terminate()


def print_measurement(name, value, target=""):
    target_label = f"target {target}" if target else ""
    print(f"  {name:52} {value:34} {target_label}".rstrip(), flush=True)


def record_target_result(name, value, target, is_met):
    """Print a measurement, and record it for the summary table."""
    print_measurement(name, value, target)
    TARGET_RESULTS.append((name, value, target, "met" if is_met else "MISSED"))


def create_driver_environment(directory):
    """Register the fake drivers in `directory`, and return the environment."""
    (metadata_directory := directory / "bench-1.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text("Name: bench\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text(
        "[rangegate.drivers]\n"
        "bench = benchmarks.speed.fake_drivers:SingleScanDriver\n"
        "stream = benchmarks.speed.fake_drivers:StreamDriver\n"
        "playback = benchmarks.speed.fake_drivers:PlaybackDriver\n"
    )
    return os.environ | {"PYTHONPATH": f"{directory}:{Path(__file__).parents[2]}"}


class DaemonRun(NamedTuple):
    events: list[Received]
    latency_ms: np.ndarray  # from the frame being in memory to its event being at the subscriber
    startup_s: float
    peak_mb: float


def run_daemon(
    state_directory,
    scans,
    on_decision=lambda decision_count: None,
    endpoint=None,
    pause_s=0.005,
    **environment,
):
    """Feed `scans` to a daemon with default settings, except that the throttle never triggers.

    `on_decision` is called after each decision, with the number received so far.
    """
    with TemporaryDirectory() as temporary:
        directory = Path(temporary)
        for index, scan in enumerate(scans):
            (directory / f"{index:05}.scan").write_bytes(pickle.dumps(scan))
        (directory / "config.toml").write_text(
            f"throttle.failures = 1000\n[scanner]\ndriver = 'bench'\n"
            f"options = {{directory = '{directory}', pause_s = {pause_s}}}"
        )
        os.sync()  # otherwise the audit log's commits would wait behind these files
        endpoint = endpoint or f"ipc://{directory}/events"
        command_line = [
            "run",
            "--state",
            state_directory,
            "--config",
            directory / "config.toml",
            "--publish",
            endpoint,
        ]
        env = create_driver_environment(directory) | environment
        events, arrival_times = [], []
        startup_s = None
        peak_mb = 0
        started_at = time.monotonic()
        with (
            Subscriber(endpoint) as subscriber,
            subprocess.Popen(
                [*CLI_COMMAND, *command_line, "--wait-for-subscriber"],
                stderr=subprocess.DEVNULL,
                env=env,
            ) as daemon,
        ):
            while (event := subscriber.receive(0.2)) or daemon.poll() is None:
                if isinstance(event, Received):
                    arrival_times.append(time.monotonic())
                    events.append(event)
                    on_decision(len(events))
                elif event:
                    startup_s = startup_s or time.monotonic() - started_at
                    peak_mb = max(peak_mb, _read_peak_mb(daemon.pid))
        if daemon.returncode:
            raise RuntimeError(f"the daemon exited with status {daemon.returncode}")
        latency_ms = (arrival_times - np.load(directory / "times.npy")) * 1000
        return DaemonRun(events, latency_ms, startup_s, peak_mb)


def _read_peak_mb(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024e-6 for line in lines if "VmHWM" in line), 0)
