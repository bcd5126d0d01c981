"""Times CLI commands end to end, at a typical data size and at ten times that size."""

import gzip
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from PIL import Image

from benchmarks.accuracy.large_gallery import sample_frontal_parameters
from benchmarks.galleries import get_or_build_gallery, simulate_probe
from benchmarks.speed.harness import print_measurement, start_command, time_call, time_command
from rangegate.drivers.formats import read_scan
from rangegate.gallery.sqlite.store import Store
from rangegate.lab.simulator import SENSORS

PERSON_COUNT = 10
RECORD_COUNT = 20_000


def measure_median(measure, *arguments):
    return np.median([measure(*arguments) for _ in range(5)])


def write_abs(path):
    scan = simulate_probe(3, SENSORS["vivid-fine"], sample_frontal_parameters)[0]
    planes = np.where(scan.valid, np.moveaxis(scan.points * (1, -1, -1), -1, 0), -999999)
    with gzip.open(path, "wt") as file:
        file.write("480 rows\n640 columns\npixels (flag X Y Z):\n")
        np.savetxt(file, scan.valid.reshape(1, -1), "%d")
        np.savetxt(file, planes.reshape(3, -1), "%.6f")
    Image.fromarray(scan.color).save(str(path).replace(".abs.gz", ".ppm"))


def time_first_line(*arguments):
    started_at = time.perf_counter()
    with start_command(*arguments) as process:
        process.stderr.readline()
        return time.perf_counter() - started_at


def report_startup_times(directory):
    state_options, scan = ("--state", get_or_build_gallery(1000)), directory / "scan.abs.gz"
    write_abs(scan)
    print_measurement(
        "Reading a 640 x 480 .abs.gz",
        f"{measure_median(time_call, read_scan, scan):.3f} s",
        "0.15 s",
    )
    print_measurement(
        "identify, that scan",
        f"{measure_median(time_command, 'identify', scan, *state_options):.2f} s",
        "2 s",
    )
    print_measurement("--help", f"{measure_median(time_command, '--help'):.2f} s", "0.4 s")
    print_measurement(
        "people", f"{measure_median(time_command, 'people', *state_options):.2f} s", "0.4 s"
    )
    (directory / "idle.toml").write_text("scanner = {driver = 'replay', trigger = 'request'}")
    with start_command(
        "run", "--replay", scan, "--config", directory / "idle.toml", *state_options
    ) as daemon:
        while b'"ready"' not in daemon.stderr.readline():
            pass
        print_measurement(
            "status", f"{measure_median(time_command, 'status', *state_options):.2f} s", "0.4 s"
        )
        watch_s = measure_median(time_first_line, "watch", "--replay", *state_options)
        print_measurement("watch, to its first line", f"{watch_s:.2f} s", "0.4 s")


def time_bulk_commands(directory, scale):
    scan_directory = directory / "set"
    state_options = ("--state", directory / "state")
    person_count = PERSON_COUNT * scale
    durations = {
        "simulate": time_command(
            "simulate", scan_directory, "--people", person_count, "--strangers", person_count // 2
        ),
        "enroll --from": time_command(
            "enroll", "--from", scan_directory / "enroll", *state_options
        ),
        "evaluate": time_command("evaluate", scan_directory, *state_options),
    }
    with Store(directory / "state") as store, store.database.transaction():
        enrolled = store.people.list_people()
        for index in range(RECORD_COUNT * scale):
            store.audit.record_change("request", enrolled[index % len(enrolled)], op="trigger")
    return durations | {
        "audit --csv": time_command("audit", "--csv", *state_options),
        "audit --verify": time_command("audit", "--verify", *state_options),
        "backup": time_command("backup", directory / "backup", *state_options),
        "restore": time_command("restore", directory / "backup", *state_options),
    }


def main():
    print("Whole commands, 1,000 enrolled")
    with TemporaryDirectory() as base_directory, TemporaryDirectory() as large_directory:
        report_startup_times(Path(base_directory))
        print(
            f"{PERSON_COUNT} people and {RECORD_COUNT:,} audit records, and then ten times as many"
        )
        base_durations, large_durations = (
            time_bulk_commands(Path(base_directory), 1),
            time_bulk_commands(Path(large_directory), 10),
        )
    for name in base_durations:
        print_measurement(name, f"{base_durations[name]:.1f} s, {large_durations[name]:.1f} s")
