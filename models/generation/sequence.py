"""One request, from its prompt to its last piece."""

from contextvars import copy_context

import numpy as np

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.cancellation import current_cancellation
from tensorserve.kernels.errors import CancelledError
from tensorserve.kernels.operation import Listener, Results
from tensorserve.models.generation.cache import Cache, Rows
from tensorserve.models.generation.network import Network
from tensorserve.models.generation.search import Search
from tensorserve.models.generation.text import Transcript


def _results(text: str, ids: list[int], finish_reason: str) -> Results:
    return {
        "text": np.array([text], object),
        "ids": np.array(ids, np.int64),
        "finish_reason": np.array([finish_reason], object),
    }


class Sequence:
    """Only the scheduler's thread works on it. It is stopped by the cancellation of its maker."""

    rows: Rows | None = None
    """Its beams, in the cache of the last run that it took part in."""
    outcome: Results | Exception | None = None
    abandoned = False
    """May be set from any thread."""

    def __init__(
        self,
        prompt: list[int],
        source: list[int],
        search: Search,
        transcript: Transcript,
        listener: Listener,
        streams: bool,
    ) -> None:
        """The decoder reads `prompt`, and an encoder reads `source`."""
        self._prompt, self._source, self._search = prompt, source, search
        self._transcript, self._listener, self._streams = transcript, listener, streams
        self._context, self._cancellation = copy_context(), current_cancellation.get()
        self.feed, self._state, _ = search.initialize(prompt)
        self.length = 0
        """Of what the decoder has read."""
        self.source_length = len(source)
        self._ids: list[int] = []
        self._texts: list[str] = []

    @property
    def is_reading(self) -> bool:
        return self.length < len(self._prompt)

    def check_wanted(self) -> None:
        self._cancellation.check()
        if self.abandoned:
            raise CancelledError("the work was cancelled")

    def read(self, network: Network, most: int | None) -> None:
        """Read a part of the prompt. This run is its own, so a cancellation interrupts it."""
        part = self._prompt[self.length :][:most]
        if self.rows:
            logits, cache = self._context.run(network.advance, self.rows.cache, np.array([part]))
        else:
            logits, cache = self._context.run(network.begin, part, self._source)
        self.rows = Rows(cache, [0])
        if self.length + len(part) < len(self._prompt):
            self.length += len(part)
        else:
            self.choose(logits, cache, 0)

    def choose(self, logits: Array, cache: Cache, first_row: int) -> None:
        """Take a step of the search, with its own rows of a run's results."""
        self.length = int(cache.lengths[first_row, 0])
        own = logits[first_row : first_row + len(self.feed.tokens)]
        time = np.array([self.length - len(self._prompt)])
        _, self._state, self.feed, [finished] = self._search.step(
            time, self.feed, self._state, cell=lambda feed: own
        )
        self.rows = Rows(cache, [first_row + parent for parent in self.feed.parents])
        if ids := self._search.settled(self._state)[len(self._ids) :].tolist():
            self._write(ids, bool(finished))

    def _write(self, ids: list[int], finished: bool) -> None:
        text = self._transcript.add(ids, finished)
        self._ids += ids
        self._texts.append(text)
        stopped = self._transcript.stopped or self._search.is_end(ids[-1])
        reason = "stop" if stopped else "length" if finished else ""
        if self._streams:
            self._listener.piece(_results(text, ids, reason))
        if reason:
            self.outcome = _results("".join(self._texts), self._ids, reason)

    def report(self) -> None:
        assert self.outcome is not None
        self._listener.done(self.outcome)
