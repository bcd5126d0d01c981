"""Measures the latency from a laser scan in memory to its event at a subscriber."""

from dataclasses import replace

import numpy as np

from benchmarks.galleries import FIRST_IMPOSTOR_INDEX, get_or_build_gallery, simulate_probe
from benchmarks.speed.harness import print_measurement, record_target_result, run_daemon
from rangegate.common.process_pool import map_in_processes
from rangegate.lab.simulator import SENSORS
from rangegate.matcher.scan import Intrinsics
from rangegate.matcher.workers import keep_freed_memory

# The kernels were not tuned on any of these people.
ENROLLED_INDICES = range(500, 800)
IMPOSTOR_INDICES = range(FIRST_IMPOSTOR_INDEX + 500, FIRST_IMPOSTOR_INDEX + 700)
HIGH_RESOLUTION_SCAN_COUNT = 80  # per resolution
RESOLUTION_TARGETS = {(640, 480): "1.5x", (1280, 720): "2.5x"}


def simulate_scans(person_indices, sensor=SENSORS["vivid"]):
    return map_in_processes(
        lambda index: simulate_probe(person_indices[index], sensor)[0],
        len(person_indices),
        "Simulating",
    )


def make_sensor(width, height):
    """Return a sensor with the Vivid's vertical field of view and `width` x `height` pixels."""
    focal_length = SENSORS["vivid"].intrinsics.fy * height / SENSORS["vivid"].height
    intrinsics = Intrinsics(focal_length, focal_length, (width - 1) / 2, (height - 1) / 2)
    return replace(SENSORS["vivid"], width=width, height=height, intrinsics=intrinsics)


def format_latency(latency_ms):
    return f"median {np.median(latency_ms):.1f} ms, 99% {np.percentile(latency_ms, 99):.1f} ms"


def simulate_empty_scene(rng, count):
    """Return `count` depth images of furniture, with noise and random dropouts."""
    depth = np.full((480, 640), 2400.0)
    for top, left, height, width in rng.integers((0, 0, 40, 40), (400, 560, 200, 120), (12, 4)):
        depth[top : top + height, left : left + width] = rng.uniform(900, 2200)
    return [
        rng.normal(depth, depth**2 * 3e-6) * (rng.random(depth.shape) > 0.02) for _ in range(count)
    ]


def main():
    keep_freed_memory()
    mated_scans, impostor_scans = simulate_scans(ENROLLED_INDICES), simulate_scans(IMPOSTOR_INDICES)
    print("Frame in memory to event at a subscriber, simulated Vivid scans")
    medians = {}
    for size, targets in (1000, ("15 ms, 99% 40 ms", "30 ms")), (100_000, ("", "")):
        run = run_daemon(get_or_build_gallery(size), mated_scans + impostor_scans)
        mated_ms, impostor_ms = np.split(run.latency_ms, [len(mated_scans)])
        medians[size] = np.array(
            [*map(np.median, (mated_ms, impostor_ms, mated_ms[:HIGH_RESOLUTION_SCAN_COUNT]))]
        )
        print_measurement(
            f"{size:,} enrolled: enrolled people", format_latency(mated_ms), targets[0]
        )
        for stage in "global", "local", "appearance":
            stage_ms = mated_ms[[event.stage == stage for event in run.events[: len(mated_scans)]]]
            print_measurement(
                f"    {len(stage_ms)} ending at {stage}",
                format_latency(stage_ms) if len(stage_ms) else "",
            )
        print_measurement(f"{size:,} enrolled: impostors", format_latency(impostor_ms), targets[1])
        print_measurement(
            f"{size:,} enrolled: peak resident memory", f"{run.peak_mb:.0f} MB", "600 MB"
        )
    ratios = medians[100_000] / medians[1000]
    record_target_result(
        "An enrolled person: 100,000 against 1,000", f"{ratios[0]:.2f}x", "1.5x", ratios[0] <= 1.5
    )
    impostor_ratio = medians[1000][1] / medians[1000][0]
    record_target_result(
        "An impostor against an enrolled person",
        f"{impostor_ratio:.2f}x",
        "1.5x",
        impostor_ratio <= 1.5,
    )
    for resolution, target in RESOLUTION_TARGETS.items():
        latency_ms = run_daemon(
            get_or_build_gallery(1000),
            simulate_scans(ENROLLED_INDICES[:HIGH_RESOLUTION_SCAN_COUNT], make_sensor(*resolution)),
        ).latency_ms
        ratio = np.median(latency_ms) / medians[1000][2]
        print_measurement(
            "{} x {}".format(*resolution),
            f"median {np.median(latency_ms):.1f} ms, {ratio:.2f}x",
            target,
        )
