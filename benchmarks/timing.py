"""Timing and reporting that all benchmarks share."""

import json
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import tensorserve

WORKLOADS = Path(__file__).parent / "workloads"
RESULTS = Path(__file__).parent / "results.md"
PAUSE_SECONDS = 0.12
"""Each library's threads spin for a while after a call, and would slow down the next library."""


def workloads(name: str) -> list[dict]:
    return [json.loads(line) for line in (WORKLOADS / f"{name}.jsonl").read_text().splitlines()]


def start_runtime() -> None:
    """A process's first call also starts ONNX Runtime, which is no cost of its shape."""
    tensorserve.einsum("i,i", [1], [1])


def once(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def median_seconds(call: Callable[[], object], budget: float = 0.12) -> float:
    times = [once(call)]
    while sum(times) < budget and len(times) < 300:
        times.append(once(call))
    return statistics.median(times)


def race(calls: Mapping[str, Callable[[], object]], rounds: int = 5) -> dict[str, float]:
    """Each call's best median, over rounds in which all take turns."""
    best: dict[str, float] = {}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(PAUSE_SECONDS)
            best[name] = min(best.get(name, float("inf")), median_seconds(call))
    return best


def figure(value: object) -> str:
    if value is None:
        return "none"
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return str(value)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(figure, line))} |\n" for line in lines)


def publish(section: str, report: str) -> None:
    """Print a report, and make it that section of the results."""
    print(text := f"## {section}\n\n{report}", flush=True)
    head, *parts = re.split(r"\n(?=## )", RESULTS.read_text())
    sections = {part.split()[1]: part for part in parts} | {section: text}
    RESULTS.write_text("\n".join([head, *(sections[name] for name in sorted(sections))]))
