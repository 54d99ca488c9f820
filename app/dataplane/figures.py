"""What a worker has counted. Figures of several workers add up to the server's.

Plain numbers cost a request a third of what Prometheus's own metrics do, and serve Triton's
statistics too. Their keys come from loaded models and fixed lists, never from a request.
"""

import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from tensorserve.errors import Failure

Version = tuple[str, str]
"""A model's name and version; both empty for a request that reached none."""

_COARSE_SECONDS = (0.0005, 0.002, 0.01, 0.05, 0.25, 1, 5, 25, 125)
_DOUBLING_SECONDS = tuple(0.000125 * 2**power for power in range(24))
_ROWS = (1, 2, 4, 8, 16, 32, 64, 128)


class Histogram:
    def __init__(self, bounds: tuple[float, ...]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.total = 0.0

    def observe(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.total += value

    def add(self, other: "Histogram") -> None:
        self.counts = [own + more for own, more in zip(self.counts, other.counts, strict=True)]
        self.total += other.total


class Timing:
    """A request's seconds in each part of its way."""

    queue = reading = compute = writing = 0.0
    steps: tuple[tuple[str, float], ...] = ()
    """Of a pipeline: each step's model and seconds, in the order in which they ended."""


class VersionFigures:
    def __init__(self) -> None:
        self.statuses: Counter[int] = Counter()
        self.reasons: Counter[str] = Counter()
        self.request_seconds = Histogram(_DOUBLING_SECONDS)
        self.queue_seconds = Histogram(_COARSE_SECONDS)
        self.compute_seconds = Histogram(_COARSE_SECONDS)
        self.batch_size = Histogram(_ROWS)
        self.seconds: defaultdict[str, float] = defaultdict(float)
        """Of reading, of writing, and of the requests that failed."""
        self.runs: Counter[int] = Counter()
        self.run_seconds: defaultdict[int, float] = defaultdict(float)
        """Both by the rows in the run."""
        self.rows = 0
        self.last_request = 0.0

    def count_success(self, seconds: float, timing: Timing, rows: int) -> None:
        self.statuses[200] += 1
        self.request_seconds.observe(seconds)
        self.queue_seconds.observe(timing.queue)
        self.compute_seconds.observe(timing.compute)
        self.seconds["reading"] += timing.reading
        self.seconds["writing"] += timing.writing
        self.rows += rows
        self.last_request = time.time()

    def count_failure(self, seconds: float, failure: Failure) -> None:
        self.statuses[failure.status] += 1
        self.reasons[failure.reason] += 1
        self.seconds["failed"] += seconds
        self.last_request = time.time()

    def count_run(self, rows: int, seconds: float) -> None:
        self.runs[rows] += 1
        self.run_seconds[rows] += seconds

    def count_batch(self, rows: int, seconds: float) -> None:
        self.batch_size.observe(rows)
        self.count_run(rows, seconds)

    def add(self, other: "VersionFigures") -> None:
        for name, own in vars(self).items():
            more = getattr(other, name)
            if isinstance(own, Histogram):
                own.add(more)
            elif isinstance(own, dict):
                for key, amount in more.items():
                    own[key] += amount
        self.rows += other.rows
        self.last_request = max(self.last_request, other.last_request)


@dataclass
class Figures:
    versions: defaultdict[Version, VersionFigures] = field(
        default_factory=lambda: defaultdict(VersionFigures)
    )
    counters: Counter[str] = field(default_factory=Counter)
    gauges: Counter[str] = field(default_factory=Counter)


def added(parts: Iterable[Figures]) -> Figures:
    total = Figures()
    for part in parts:
        for version, figures in part.versions.items():
            total.versions[version].add(figures)
        total.counters.update(part.counters)
        total.gauges.update(part.gauges)
    return total
