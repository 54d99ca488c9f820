"""Generating for a caller who has a thread to wait in."""

from collections.abc import Callable, Generator
from queue import SimpleQueue

from tensorserve.kernels.operation import Listener, Results
from tensorserve.models.generation.sequence import Sequence


class Waiter:
    """A `Listener`. An interrupted wait, or a closed stream, ends the work at its next step."""

    def __init__(self, enqueue: Callable[[Listener], Sequence]) -> None:
        self._enqueue = enqueue
        self._heard: SimpleQueue[Results | None] = SimpleQueue()
        self._outcome: Results | Exception = {}

    def piece(self, results: Results) -> None:
        self._heard.put(results)

    def done(self, outcome: Results | Exception) -> None:
        self._outcome = outcome
        self._heard.put(None)

    def pieces(self) -> Generator[Results, None, None]:
        sequence = self._enqueue(self)
        try:
            while (piece := self._heard.get()) is not None:
                yield piece
        finally:
            sequence.abandoned = True
        if isinstance(self._outcome, Exception):
            raise self._outcome

    def outcome(self) -> Results:
        for _ in self.pieces():
            pass
        assert not isinstance(self._outcome, Exception)
        return self._outcome
