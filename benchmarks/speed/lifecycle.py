"""Times startup, enrollment and removal at 1,000 and at 100,000 people."""

import threading
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.galleries import HEAD_MODEL, get_or_build_gallery
from benchmarks.speed.harness import (
    print_measurement,
    record_target_result,
    run_daemon,
    time_call,
    time_command,
)
from benchmarks.speed.latency import ENROLLED_INDICES, format_latency, simulate_scans
from rangegate.gallery.index import GalleryIndex
from rangegate.gallery.location import Location
from rangegate.gallery.sqlite.store import DATABASE_FILE, Store
from rangegate.lab.simulator import write_dataset
from rangegate.matcher.warmup import warm_up_recognizer
from rangegate.matcher.workers import keep_freed_memory
from tests.support.recognizers import BASELINE_RECOGNIZER

NEW_PERSON_COUNT = 9


def time_gallery_changes(state_directory, scan_directories):
    """Return the median seconds to enroll (including reading five scans) and to remove."""
    with Location(state_directory).administer("benchmark") as admin:
        # The first enrolment loads the gallery, and does not affect the median.
        enrollment_s = [
            time_call(admin.enrol, scan_directory.name, [scan_directory], BASELINE_RECOGNIZER)
            for scan_directory in scan_directories
        ]
        return np.median(enrollment_s), np.median(
            [time_call(admin.remove, directory.name) for directory in scan_directories]
        )


def time_changes_under_load(state_directory, scan_directory, scans):
    """Return the enroll and remove durations, the concurrent latencies and the startup time."""
    durations = []

    def enroll_and_remove():
        durations.append(
            time_command("enroll", scan_directory.name, scan_directory, "--state", state_directory)
        )
        durations.append(time_command("remove", scan_directory.name, "--state", state_directory))

    thread, is_concurrent = threading.Thread(target=enroll_and_remove), []

    def on_decision(decision_count):
        is_concurrent.append(thread.is_alive())
        if decision_count == 1:
            thread.start()

    run = run_daemon(state_directory, scans, on_decision)
    thread.join()
    return *durations, run.latency_ms[is_concurrent], run.startup_s


def time_index_rebuild(state_directory):
    with Store(state_directory) as store:
        store.database.run("DELETE FROM signatures")
        return time_call(GalleryIndex(store.people, BASELINE_RECOGNIZER).refresh)


def main():
    keep_freed_memory()
    warm_up_recognizer(BASELINE_RECOGNIZER)
    scans = simulate_scans(ENROLLED_INDICES)
    print("Starting, enrolling and removing")
    with TemporaryDirectory() as temporary:
        write_dataset(
            Path(temporary, "set"),
            HEAD_MODEL,
            enrolled_count=NEW_PERSON_COUNT,
            impostor_count=0,
            seed=77,
        )
        scan_directories = sorted(Path(temporary, "set/enroll").iterdir())
        (kernel_cache := Path(temporary, "kernels")).mkdir()
        cold_run = run_daemon(get_or_build_gallery(1000), [], NUMBA_CACHE_DIR=str(kernel_cache))
        assert any(kernel_cache.rglob("*.nbc")), "the daemon used another cache"
        # `setup` performs this cold start, before any scan is processed.
        compiled = set(kernel_cache.rglob("*.nbc"))
        warm_run = run_daemon(get_or_build_gallery(1000), scans, NUMBA_CACHE_DIR=str(kernel_cache))
        late_kernel_count = len(set(kernel_cache.rglob("*.nbc")) - compiled)
        value = (
            f"{late_kernel_count} kernels "
            f"({cold_run.startup_s:.0f} s, then {warm_run.startup_s:.1f} s)"
        )
        record_target_result(
            "Left to compile after the start that setup makes", value, "none", not late_kernel_count
        )
        print_measurement(
            "Rebuilding the index features of 1,000 people",
            f"{time_index_rebuild(get_or_build_gallery(1000)):.1f} s",
        )
        for size, target in (1000, "3 s"), (100_000, "10 s"):
            state_directory = get_or_build_gallery(size)
            enrollment_s, removal_s = time_gallery_changes(state_directory, scan_directories)
            enroll_command_s, remove_command_s, latency_ms, startup_s = time_changes_under_load(
                state_directory, scan_directories[0], scans
            )
            print(f"  {size:,} enrolled")
            print_measurement("    start to ready", f"{startup_s:.1f} s", target)
            print_measurement("    enrolling five views", f"{enrollment_s:.3f} s", "0.4 s")
            print_measurement("    removing", f"{removal_s:.3f} s", "0.1 s")
            print_measurement(
                "    as commands, beside a busy daemon",
                f"{enroll_command_s:.1f} s and {remove_command_s:.2f} s",
            )
            print_measurement(
                "    concurrent decisions",
                f"{format_latency(latency_ms)}, worst {latency_ms.max():.0f} ms",
            )
            bytes_per_person = (state_directory / DATABASE_FILE).stat().st_size / size
            print_measurement(
                "    on disk, per person", f"{bytes_per_person / 1000:.1f} KB", "96 KB"
            )
