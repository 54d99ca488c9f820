"""One accepted request's place, and the means to stop whatever it is waiting for."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from tensorserve.errors import DisconnectedError
from tensorserve.kernels.cancellation import Cancellation
from tensorserve.kernels.errors import TensorserveError

T = TypeVar("T")


class Ticket:
    reserved_bytes = device_bytes = 0
    is_long = False
    queued_at = 0.0
    """Since when it waits for a model, which may take any time; 0 while it does not."""
    lags_since = math.inf
    """From when the transfer in progress counts as too slow."""
    more_patience = 0.0
    """Seconds for which it may be so, beyond the transfer timeout."""
    stop_reason: TensorserveError | None = None
    _interrupt: Callable[[], object] | None = None

    def __init__(self, model: str) -> None:
        self.model = model
        self.cancellation = Cancellation()

    def stop(self, reason: TensorserveError) -> None:
        self.stop_reason = self.stop_reason or reason
        self.cancellation.cancel()
        interrupt, self._interrupt, self.lags_since = self._interrupt, None, math.inf
        if interrupt:
            interrupt()

    def begin_transfer(self, lags_since: float) -> "asyncio.Task[Any]":
        """From here on, stopping the ticket cancels the current task."""
        task = asyncio.current_task()
        assert task
        self.lags_since, self._interrupt = lags_since, task.cancel
        return task

    async def transfer(self, step: Awaitable[T], lags_since: float) -> T:
        """Await a read from or a write to the client."""
        task = self.begin_transfer(lags_since)
        try:
            return await step
        except asyncio.CancelledError:
            if self._interrupt or not self.stop_reason or task.uncancel():
                raise
            raise self.stop_reason from None
        finally:
            self.lags_since, self._interrupt = math.inf, None

    async def wait_for(self, work: "asyncio.Future[T]", drop: Callable[[], object]) -> T:
        """Wait until work has ended. If the ticket is stopped, `drop` takes it out of its queue.

        Work that is already running is still waited for, since it holds its memory until it ends.
        """
        self._interrupt = drop
        if self.stop_reason:
            drop()
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError:
            self.stop(DisconnectedError("the client left"))
            await asyncio.gather(work, return_exceptions=True)
            raise
        finally:
            self._interrupt = None
        if (work.cancelled() or work.exception()) and self.stop_reason:
            raise self.stop_reason
        return work.result()
