"""Brings what a model's own thread has to say about one request to the event loop."""

import asyncio
from collections import deque
from contextlib import suppress

from tensorserve.kernels.operation import Results


class Mailbox:
    """A `Listener`."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._pieces: deque[Results] = deque()
        self._reader: asyncio.Future[Results | None] | None = None
        self.outcome: asyncio.Future[Results] = self._loop.create_future()

    def piece(self, results: Results) -> None:
        self._post(results, False)

    def done(self, outcome: Results | Exception) -> None:
        self._post(outcome, True)

    def next(self) -> "asyncio.Future[Results | None]":
        """None after the last piece."""
        self._reader = reader = self._loop.create_future()
        self._deliver()
        return reader

    def _post(self, content: Results | Exception, is_last: bool) -> None:
        # The loop may have closed while the model was finishing a step.
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._take, content, is_last)

    def _take(self, content: Results | Exception, is_last: bool) -> None:
        if self.outcome.done():
            return
        if isinstance(content, Exception):
            self.outcome.set_exception(content)
            # A stream whose client has gone never asks, and that is no cause for a warning.
            self.outcome.exception()
        elif is_last:
            self.outcome.set_result(content)
        else:
            self._pieces.append(content)
        self._deliver()

    def _deliver(self) -> None:
        if not (reader := self._reader) or reader.done():
            return
        if self._pieces:
            reader.set_result(self._pieces.popleft())
        elif self.outcome.done():
            failure = self.outcome.exception()
            reader.set_exception(failure) if failure else reader.set_result(None)
