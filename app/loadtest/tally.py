"""What became of a load test's requests."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

RIGHT, WRONG, UNANSWERED, BUSY = "right", "wrong", "unanswered", "503"
"""Any other outcome is an HTTP status too."""


@dataclass
class Summary:
    requests: int
    right_per_second: float
    p50_ms: float | None
    p99_ms: float | None
    """Both of the right answers, since a refusal is quick and would flatter them."""
    errors: dict[str, int]


@dataclass
class _Operation:
    outcomes: Counter[str] = field(default_factory=Counter)
    # Locust's own statistics round to whole milliseconds, which is more than a small request takes.
    seconds: "array[float]" = field(default_factory=lambda: array("f"))


class Tally:
    def __init__(self) -> None:
        self._operations: defaultdict[str, _Operation] = defaultdict(_Operation)
        self.outcomes: Counter[str] = Counter()
        self.first_errors: dict[str, str] = {}
        """By outcome."""

    def count_right(self, operation: str, seconds: float) -> None:
        self._count(operation, RIGHT)
        self._operations[operation].seconds.append(seconds)

    def count_error(self, operation: str, outcome: str, why: str) -> None:
        self._count(operation, outcome)
        self.first_errors.setdefault(outcome, f"{operation}: {why}")

    def _count(self, operation: str, outcome: str) -> None:
        self._operations[operation].outcomes[outcome] += 1
        self.outcomes[outcome] += 1

    @property
    def passed(self) -> bool:
        """A full server is meant to refuse some requests."""
        return self.outcomes.keys() - {BUSY} == {RIGHT}

    def total(self, seconds: float) -> Summary:
        return _summary(self._operations.values(), seconds)

    def by_operation(self, seconds: float) -> dict[str, Summary]:
        return {name: _summary([each], seconds) for name, each in sorted(self._operations.items())}


def _summary(operations: Iterable[_Operation], seconds: float) -> Summary:
    outcomes: Counter[str] = Counter()
    latencies = array("f")
    for each in operations:
        outcomes += each.outcomes
        latencies += each.seconds
    p50, p99 = (
        round(float(np.percentile(latencies, rank)) * 1e3, 3) if latencies else None
        for rank in (50, 99)
    )
    errors = {outcome: count for outcome, count in sorted(outcomes.items()) if outcome != RIGHT}
    return Summary(outcomes.total(), round(outcomes[RIGHT] / seconds, 1), p50, p99, errors)
