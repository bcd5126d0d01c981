"""Accept rate and latency over the last hour, in bounded memory."""

import math
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from datetime import datetime
from itertools import accumulate

from rangegate.daemon.events.messages import Decision, Source

WINDOW_MINUTES = 60


@dataclass
class _MinuteBucket:
    accept_count: int = 0
    latencies: Counter[float] = field(default_factory=Counter)  # rounded to 2 significant digits


@dataclass(frozen=True)
class Figures:
    decisions: int
    accepts: int
    median_ms: float | None
    p95_ms: float | None


def is_in_window(event: Decision) -> bool:
    return _get_event_minute(event) > _get_current_minute() - WINDOW_MINUTES


class RollingStatistics:
    """Counts decisions per minute and source, since replay shares the live door's audit log."""

    def __init__(self) -> None:
        self._buckets: defaultdict[tuple[Source, int], _MinuteBucket] = defaultdict(_MinuteBucket)

    def add_decision(self, event: Decision) -> None:
        bucket = self._buckets[event.source, _get_event_minute(event)]
        if event.decision == "accept":
            bucket.accept_count += 1
        bucket.latencies[float(f"{event.elapsed_ms:.2g}")] += 1
        first_minute = _get_current_minute() - WINDOW_MINUTES + 1
        for key in [key for key in self._buckets if key[1] < first_minute]:
            del self._buckets[key]

    def compute_totals(self, source: Source) -> Figures:
        return _summarize_buckets(self._get_window(source))

    def compute_per_minute(self, source: Source) -> list[Figures]:
        """Return the statistics of `source` for each minute of the window, oldest first."""
        return [_summarize_buckets([bucket]) for bucket in self._get_window(source)]

    def _get_window(self, source: Source) -> list[_MinuteBucket]:
        first_minute = _get_current_minute() - WINDOW_MINUTES + 1
        return [
            self._buckets.get((source, first_minute + offset), _MinuteBucket())
            for offset in range(WINDOW_MINUTES)
        ]


def _get_current_minute() -> int:
    return int(time.time() // 60)


def _get_event_minute(event: Decision) -> int:
    """Return the minute of `event`, clamped to now because the daemon's clock may be ahead."""
    return min(int(datetime.fromisoformat(event.time).timestamp() // 60), _get_current_minute())


def _summarize_buckets(buckets: list[_MinuteBucket]) -> Figures:
    latencies: Counter[float] = Counter()
    for bucket in buckets:
        latencies.update(bucket.latencies)
    accept_count = sum(bucket.accept_count for bucket in buckets)
    return Figures(
        decisions=latencies.total(),
        accepts=accept_count,
        median_ms=_compute_quantile(latencies, 0.5),
        p95_ms=_compute_quantile(latencies, 0.95),
    )


def _compute_quantile(histogram: Counter[float], probability: float) -> float | None:
    values = sorted(histogram)
    rank = math.ceil(probability * histogram.total())
    cumulative_counts = accumulate(histogram[value] for value in values)
    return next(
        (
            value
            for value, cumulative_count in zip(values, cumulative_counts, strict=True)
            if cumulative_count >= rank
        ),
        None,
    )
