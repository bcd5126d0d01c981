"""Measures backup, restore and identify at 10,000 and at 100,000 people."""

from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.galleries import CACHE_DIRECTORY, get_or_build_gallery
from benchmarks.speed.commands import write_abs
from benchmarks.speed.harness import measure_command, record_target_result

GALLERY_SIZES = (10_000, 100_000)
MAX_TIME_RATIO = 12
MAX_PEAK_MB = 600


def measure_storage_commands(size):
    with TemporaryDirectory(dir=CACHE_DIRECTORY) as temporary:
        directory, state_directory = Path(temporary), get_or_build_gallery(size)
        write_abs(scan_path := directory / "scan.abs.gz")
        backup_path, restore_options = directory / "backup", ("--state", directory / "new")
        key_options = ("--key", state_directory / "key")
        return {
            "identify": measure_command("identify", scan_path, "--state", state_directory),
            "backup": measure_command("backup", backup_path, "--state", state_directory),
            "restore, on a new machine": measure_command(
                "restore", backup_path, *key_options, *restore_options
            ),
            "restore, over the gallery": measure_command("restore", backup_path, *restore_options),
        }


def main():
    print("Whole commands, at {:,} and at {:,} people".format(*GALLERY_SIZES))
    small_usage, large_usage = map(measure_storage_commands, GALLERY_SIZES)
    for name, (seconds, peak_mb) in large_usage.items():
        small_s = small_usage[name].seconds
        ratio = seconds / small_s
        value = f"{ratio:.1f}x ({small_s:.1f} s, {seconds:.1f} s), {peak_mb:.0f} MB"
        is_met = ratio <= MAX_TIME_RATIO and peak_mb <= MAX_PEAK_MB
        record_target_result(
            f"100,000 against 10,000: {name}", value, f"{MAX_TIME_RATIO}x, {MAX_PEAK_MB} MB", is_met
        )
