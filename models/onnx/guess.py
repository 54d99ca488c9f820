"""Guessing what a run will cost from the runs before it."""

from statistics import median_low

from tensorserve.kernels.operation import BRIEF_WORK, Cost

_WORK_PER_SECOND = 1e11
_LEAST_WORK = 2 * BRIEF_WORK
"""Too much for the event loop, which no guess may hold up."""
_MOST_RESULT_BYTES = 2**26
"""More would hold other requests back for memory that may never be needed."""
_RUNS_KEPT = 5


class CostGuess:
    """Goes by the median of the last runs on inputs of a like size, so an odd one is outvoted."""

    def __init__(self) -> None:
        self._runs: dict[int, list[tuple[float, float]]] = {}
        """Seconds and result bytes for each input byte, by the inputs' power of two."""
        self._typical: dict[int, tuple[float, float]] = {}

    def record(self, input_bytes: int, seconds: float, result_bytes: int) -> None:
        size = max(1, input_bytes)
        scale = size.bit_length()
        runs = [*self._runs.get(scale, ()), (seconds / size, result_bytes / size)][-_RUNS_KEPT:]
        self._runs[scale] = runs
        times, results = zip(*runs, strict=True)
        # Replaced whole, since other threads read it.
        self._typical = self._typical | {scale: (median_low(times), median_low(results))}

    def cost(self, input_bytes: int) -> Cost:
        size, typical = max(1, input_bytes), self._typical
        scale = size.bit_length()
        if scale not in typical:
            scale = min(typical, key=lambda known: abs(known - scale), default=scale)
        seconds, result_bytes = typical.get(scale, (0.0, 1.0))
        return Cost(
            max(_LEAST_WORK, seconds * size * _WORK_PER_SECOND),
            min(_MOST_RESULT_BYTES, round(result_bytes * size)),
            guessed=True,
        )
