"""Fuzzes every file format. A reader must return a scan or a rejection with its cause."""

import re
import resource
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import get_context

import numpy as np
import structlog

from benchmarks.soak.harness import check_invariant
from rangegate.drivers.file_settings import FileSettings
from rangegate.drivers.formats import read_frame
from rangegate.drivers.formats.warmup import warm_up_readers
from rangegate.matcher.scan import Scan
from tests.support.scan_writers import GEOMETRY_WRITERS, RANGE_WRITERS, make_random_point_grid

MAX_READ_S = 2
MAX_PEAK_MB = 1500
BOUNDARY_VALUES = [
    b"-1",
    b"0",
    b"65536",
    b"2147483647",
    b"4294967296",
    b"9" * 30,
    b"1e39",
    b"nan",
    b"",
]


def mutate_bytes(original, rng):
    """Return `original` with a range deleted or repeated, or a number or three bytes replaced."""
    start, end = sorted(rng.integers(len(original) + 1, size=2))
    # Headers hold the counts, and the counts are what a reader must not trust.
    numbers = list(re.finditer(rb"\d+", original[: rng.choice([400, 1500, len(original)])]))
    match rng.integers(5):
        case 0:
            return original[:start] + original[rng.choice([end, len(original)]) :]
        case 1:
            return original[:end] + original[start:]
        case 2 | 3 if numbers:
            number = numbers[rng.integers(len(numbers))]
            replacement = BOUNDARY_VALUES[rng.integers(len(BOUNDARY_VALUES))].rjust(len(number[0]))
            return original[: number.start()] + replacement + original[number.end() :]
    mutated = np.frombuffer(original, np.uint8).copy()
    mutated[rng.integers(rng.choice([min(64, len(original)), len(original)]), size=3)] = list(
        rng.bytes(3)
    )
    return mutated.tobytes()


def initialize_worker():
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    warm_up_readers()


def fuzz_format(directory, filename, mutation_count, seed):
    """Read `mutation_count` corrupted copies of a file in the format of `filename`.

    Return the number that were readable, the longest read in CPU seconds, and the first failure.
    """
    rng = np.random.default_rng([seed, *filename.encode()])
    readable_count, slowest_s = 0, 0.0
    settings = FileSettings(units="mm", axes="y-down")
    directory.mkdir(parents=True)
    (GEOMETRY_WRITERS | RANGE_WRITERS)[filename](directory / filename, make_random_point_grid(rng))
    if not isinstance(read_frame(str(directory / filename), settings).scan, Scan):
        return readable_count, slowest_s, "the uncorrupted file was rejected"
    paths = sorted(directory.iterdir())
    for _ in range(mutation_count):
        path = paths[rng.integers(len(paths))]
        original, started_at = path.read_bytes(), time.process_time()
        path.write_bytes(mutate_bytes(original, rng))
        try:
            readable_count += isinstance(read_frame(str(directory / filename), settings).scan, Scan)
        except Exception:
            return readable_count, slowest_s, traceback.format_exc()
        slowest_s = max(slowest_s, time.process_time() - started_at)
        path.write_bytes(original)
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    return (
        readable_count,
        slowest_s,
        f"peak memory {peak_mb:.0f} MB exceeds {MAX_PEAK_MB} MB" if peak_mb > MAX_PEAK_MB else None,
    )


def run_fuzz_trial(harness, size, random):
    filenames = [*GEOMETRY_WRITERS, *RANGE_WRITERS]
    seed = random.getrandbits(32)
    readable_count, slowest_s = 0, 0.0
    # In another process, because a kernel that reads out of bounds crashes its process.
    with ProcessPoolExecutor(1, get_context("forkserver"), initialize_worker) as pool:
        for filename in filenames:
            future = pool.submit(
                fuzz_format, harness.directory / filename, filename, size.fuzzed_file_count, seed
            )
            try:
                format_readable_count, format_slowest_s, failure = future.result()
            except BrokenProcessPool:
                format_readable_count, format_slowest_s, failure = 0, 0.0, "the reader crashed"
            check_invariant(not failure, f"a corrupted {filename} is read or refused ({failure})")
            check_invariant(
                format_slowest_s < MAX_READ_S,
                f"a corrupted {filename} is processed "
                f"within {MAX_READ_S} s ({format_slowest_s:.1f} s)",
            )
            readable_count, slowest_s = (
                readable_count + format_readable_count,
                max(slowest_s, format_slowest_s),
            )
    file_count = size.fuzzed_file_count * len(filenames)
    yield (
        f"{file_count:,} files of {len(filenames)} formats: "
        f"{file_count - readable_count:,} rejected, the slowest in {slowest_s:.2f} s"
    )
