"""Running a model's requests a step at a time, in batches that they join and leave."""

import threading
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from tensorserve.kernels.runtime.forks import restart_in_child
from tensorserve.models.generation.cache import Cache, Rows
from tensorserve.models.generation.network import Network
from tensorserve.models.generation.sequence import Sequence

_MOST_ROWS = 64
"""More would make each step longer, and hardly any cheaper for a row."""
_ROUNDS_BETWEEN_STARTS = 16
"""For an encoder-decoder that is busy. Only requests that start together can share its steps."""


class Policy(NamedTuple):
    shares_steps: bool
    most_padding: int
    """Tokens that a row may be padded by. Beyond them, a step of its own is cheaper."""
    tokens_at_once: int | None
    """Of a prompt, which bounds how long the others wait and the memory for its attention."""


class Scheduler:
    """Has a thread only while it has requests."""

    def __init__(self, network: Network, policy: Policy) -> None:
        self._network, self._policy = network, policy
        self.restart()
        restart_in_child(self)

    def restart(self) -> None:
        self._lock = threading.Lock()
        self._arrivals: list[Sequence] = []
        self._running = False

    def enqueue(self, sequence: Sequence) -> None:
        with self._lock:
            if not self._running:
                # Not a daemon: the interpreter must not end in the middle of a run.
                threading.Thread(
                    target=self._work, name="tensorserve-generate", daemon=False
                ).start()
                self._running = True
            self._arrivals.append(sequence)

    def _work(self) -> None:
        sequences: list[Sequence] = []
        batch_count = rounds = 0
        while True:
            with self._lock:
                sequences += self._arrivals
                self._arrivals.clear()
                if not sequences:
                    self._running = False
                    return
            gathers = self._network.has_encoder and self._policy.shares_steps and batch_count > 1
            batch_count = self._round(sequences, not (gathers and rounds % _ROUNDS_BETWEEN_STARTS))
            rounds += 1

    def _round(self, sequences: list[Sequence], may_start: bool) -> int:
        """Every request takes one step. Those that have ended are taken out of the list."""
        for each in sequences:
            _attempt(each, each.check_wanted)
            if each.is_reading and may_start:
                _attempt(each, partial(each.read, self._network, self._policy.tokens_at_once))
        ended = [each for each in sequences if each.outcome is not None]
        for each in ended:
            sequences.remove(each)
            each.rows = None
        batches = list(self._batches([each for each in sequences if not each.is_reading]))
        # Leaving and joining are one copy, after which nothing holds the rows that have ended.
        for batch in batches:
            self._together_or_alone(self._gather, batch)
        for each in ended:
            each.report()
        for batch in batches:
            self._together_or_alone(self._step, batch)
        return len(batches)

    def _batches(self, sequences: list[Sequence]) -> Iterator[list[Sequence]]:
        """Of like lengths. While nobody joins or leaves, they stay as they are."""

        def measure(each: Sequence) -> tuple[int, int]:
            """What must be equal in a batch, and what can be padded."""
            paired = self._network.has_encoder
            return (each.length, each.source_length) if paired else (0, each.length)

        batch: list[Sequence] = []
        rows = 0
        for each in sorted(sequences, key=measure, reverse=True):
            rows += len(each.feed.tokens)
            (start, width), (own_start, length) = measure((batch or [each])[0]), measure(each)
            fits = start == own_start and width - length <= self._policy.most_padding
            if batch and not (fits and rows <= _MOST_ROWS and self._policy.shares_steps):
                yield batch
                batch, rows = [], len(each.feed.tokens)
            batch.append(each)
        if batch:
            yield batch

    def _together_or_alone(
        self, work: Callable[[list[Sequence]], object], batch: list[Sequence]
    ) -> None:
        """No request fails for what another has brought."""
        batch = [each for each in batch if each.outcome is None]
        if len(batch) > 1:
            try:
                work(batch)
                return
            except Exception:
                pass
        for each in batch:
            _attempt(each, partial(work, [each]))

    def _gather(self, batch: list[Sequence]) -> Cache:
        cache = self._network.gather([each.rows for each in batch if each.rows])
        row = 0
        for each in batch:
            each.rows = Rows(cache, list(range(row, row := row + len(each.feed.tokens))))
        return cache

    def _step(self, batch: list[Sequence]) -> None:
        tokens = np.array([token for each in batch for token in each.feed.tokens])
        logits, cache = self._network.advance(self._gather(batch), tokens[:, None])
        for each in batch:
            assert each.rows
            _attempt(each, partial(each.choose, logits, cache, each.rows.indices[0]))


def _attempt(sequence: Sequence, work: Callable[[], object]) -> None:
    if sequence.outcome is None:
        try:
            work()
        except Exception as error:  # Its listener is told, and decides whose fault it is.
            # The frames of a traceback would keep the batch's cache alive.
            traceback.clear_frames(error.__traceback__)
            sequence.outcome = error
