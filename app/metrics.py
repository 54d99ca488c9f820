"""Prometheus metrics. Labels come from loaded models and fixed lists, never from a request."""

import os
import time
from collections import Counter as Tally
from collections import defaultdict
from functools import cache
from pathlib import Path

import psutil
from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
    multiprocess,
)

from tensorserve.kernels.runtime import get_runtime

SHARED_FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
_SECONDS = (0.0005, 0.002, 0.01, 0.05, 0.25, 1, 5, 25, 125)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(name, text, labels, "tensorserve", registry=registry)

        def histogram(name: str, text: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(
                name, text, ["model"], "tensorserve", registry=registry, buckets=buckets
            )

        def gauge(name: str, text: str) -> Gauge:
            return Gauge(
                name, text, (), "tensorserve", registry=registry, multiprocess_mode="livesum"
            )

        # Looking labels up is most of a metric's cost.
        self._requests = cache(counter("requests", "Requests answered.", "model", "status").labels)
        self._failures = cache(
            counter("failures", "Requests that failed.", "model", "reason").labels
        )
        self._queue = cache(histogram("queue_seconds", "Time waiting to run.", _SECONDS).labels)
        self._compute = cache(histogram("compute_seconds", "Time running.", _SECONDS).labels)
        self._batch_size = cache(
            histogram("batch_size", "Rows in a batch.", (1, 2, 4, 8, 16, 32, 64, 128)).labels
        )
        self._in_flight = gauge("requests_in_flight", "Requests accepted and not yet answered.")
        self._bytes = gauge("bytes_in_flight", "Memory reserved for those requests.")
        self._cache_sizes = {
            "sessions": gauge("session_cache_sessions", "Cached sessions."),
            "bytes": gauge("session_cache_bytes", "Estimated memory of cached sessions."),
        }
        self._cache_counts = {
            "hits": counter("session_cache_hits", "Runs that found their session."),
            "misses": counter("session_cache_misses", "Sessions built."),
        }
        self._cache_reported: Tally[str] = Tally()
        self.totals: dict[tuple[str, str], Tally[str]] = defaultdict(Tally)
        """This worker's figures for each model and version, for Triton's statistics routes."""

    def count_request(self, model: str, status: int, reason: str | None) -> None:
        self._requests(model, status).inc()
        if reason:
            self._failures(model, reason).inc()

    def count_inference(
        self,
        model: str,
        version: str,
        failed: bool,
        seconds: float,
        queue: float,
        compute: float,
        rows: int,
    ) -> None:
        totals = self.totals[model, version]
        outcome = "fail" if failed else "success"
        totals[outcome] += 1
        totals[f"{outcome}_ns"] += int(seconds * 1e9)
        totals["last_inference"] = time.time_ns() // 10**6
        if not failed:
            totals["rows"] += rows
            totals["queue_ns"] += int(queue * 1e9)
            totals["compute_infer_ns"] += int(compute * 1e9)
            self._queue(model).observe(queue)
            self._compute(model).observe(compute)

    def count_batch(self, model: str, version: str, rows: int, requests: int) -> None:
        self._batch_size(model).observe(rows)
        self.totals[model, version]["shared_runs"] += requests - 1

    def sample(self, requests: int, reserved_bytes: int) -> None:
        """Record the figures that are read from time to time instead of on every request."""
        self._in_flight.set(requests)
        self._bytes.set(reserved_bytes)
        statistics = get_runtime().cache_statistics()
        for name, gauge in self._cache_sizes.items():
            gauge.set(statistics[name])
        for name, counter in self._cache_counts.items():
            counter.inc(max(0, statistics[name] - self._cache_reported[name]))
            self._cache_reported[name] = statistics[name]

    def render(self) -> bytes:
        folder = os.environ.get(SHARED_FOLDER_VARIABLE)
        if not folder:
            return generate_latest(self._registry)
        for file in Path(folder).glob("gauge_live*.db"):
            if not psutil.pid_exists(int(file.stem.rpartition("_")[2])):
                file.unlink(missing_ok=True)
        combined = CollectorRegistry()
        multiprocess.MultiProcessCollector(combined)  # type: ignore[no-untyped-call]
        return generate_latest(combined)
