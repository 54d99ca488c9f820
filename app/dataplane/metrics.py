"""The figures in Prometheus's text format."""

import itertools
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from tensorserve.dataplane.figures import Figures, Histogram

_LABELS = ["model", "version"]
_HISTOGRAMS = {
    "request_seconds": "Time from a successful request's arrival to its answer.",
    "queue_seconds": "Time waiting to run.",
    "compute_seconds": "Time running.",
    "batch_size": "Rows in a run of a user's model.",
}
_GAUGES = {
    "requests_in_flight": "Requests accepted and not yet answered.",
    "bytes_in_flight": "Memory reserved for those requests.",
    "device_bytes_in_flight": "A GPU's memory reserved for them.",
    "session_cache_sessions": "Cached sessions.",
    "session_cache_bytes": "Estimated memory of cached sessions.",
}
_COUNTERS = {
    "session_cache_hits": "Runs that found their session.",
    "session_cache_misses": "Sessions built.",
}


def _buckets(histogram: Histogram) -> list[tuple[str, float]]:
    bounds = [floatToGoString(bound) for bound in histogram.bounds]  # type: ignore[no-untyped-call]
    return list(zip([*bounds, "+Inf"], itertools.accumulate(histogram.counts), strict=True))


class _FigureCollector(Collector):
    def __init__(self, figures: Figures) -> None:
        self._figures = figures

    def collect(self) -> Iterator[Metric]:
        figures = self._figures
        requests = CounterMetricFamily(
            "tensorserve_requests", "Requests answered.", labels=[*_LABELS, "status"]
        )
        failures = CounterMetricFamily(
            "tensorserve_failures", "Requests that failed.", labels=[*_LABELS, "reason"]
        )
        for version, each in figures.versions.items():
            for status, count in each.statuses.items():
                requests.add_metric([*version, str(status)], count)
            for reason, count in each.reasons.items():
                failures.add_metric([*version, reason], count)
        yield from (requests, failures)
        for name, text in _HISTOGRAMS.items():
            family = HistogramMetricFamily(f"tensorserve_{name}", text, labels=_LABELS)
            for version, each in figures.versions.items():
                histogram: Histogram = getattr(each, name)
                if any(histogram.counts):
                    family.add_metric(version, _buckets(histogram), histogram.total)
            yield family
        for name, text in _GAUGES.items():
            yield GaugeMetricFamily(f"tensorserve_{name}", text, figures.gauges[name])
        for name, text in _COUNTERS.items():
            yield CounterMetricFamily(f"tensorserve_{name}", text, figures.counters[name])


def render(figures: Figures, with_process: bool) -> bytes:
    """This process's own figures mean nothing where a scrape may reach any of several."""
    registry = CollectorRegistry()
    registry.register(_FigureCollector(figures))
    if with_process:
        ProcessCollector(registry=registry)
    return generate_latest(registry)
