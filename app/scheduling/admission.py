"""Bounding what is in flight, by count and by memory."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from tensorserve.errors import BusyError, SlowTransferError
from tensorserve.kernels.cancellation import Cancellation
from tensorserve.kernels.errors import LimitError, TensorserveError
from tensorserve.settings import Settings

T = TypeVar("T")


class Admission:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.tickets: set[Ticket] = set()
        self.reserved_bytes = 0
        self.closed = False
        self._lock = threading.Lock()

    def admit(self) -> "Ticket":
        if self.closed:
            raise BusyError("the server is shutting down; try again")
        if len(self.tickets) >= self.settings.max_requests:
            raise _full("requests", "max_requests")
        self.tickets.add(ticket := Ticket(self))
        return ticket

    def reserve(self, ticket: "Ticket", size: int) -> None:
        """May be called from any thread."""
        limit = self.settings.max_bytes_in_flight
        if ticket.reserved_bytes + size > limit:
            needed = ticket.reserved_bytes + size
            raise LimitError("the request's memory in bytes", needed, "max_bytes_in_flight", limit)
        with self._lock:
            if self.reserved_bytes + size > limit:
                raise _full("memory in use", "max_bytes_in_flight")
            self.reserved_bytes += size
            ticket.reserved_bytes += size

    def mark_long(self, ticket: "Ticket") -> None:
        """Long requests get only some of the places, so that short ones always find one."""
        if sum(other.is_long for other in self.tickets) >= self.settings.max_long_requests:
            raise _full("long requests", "max_long_requests")
        ticket.is_long = True

    def interrupt_slow_transfers(self) -> None:
        """One sweep from time to time costs far less than a timer for every read and write."""
        now = time.monotonic()
        for ticket in list(self.tickets):
            if ticket.transferring and ticket.transferring[0] < now:
                ticket.stop(
                    SlowTransferError(
                        "the transfer stalled or was too slow "
                        "(TENSORSERVE_TRANSFER_TIMEOUT, TENSORSERVE_MIN_TRANSFER_RATE)"
                    )
                )

    def release(self, ticket: "Ticket") -> None:
        self.tickets.discard(ticket)
        with self._lock:
            self.reserved_bytes -= ticket.reserved_bytes


def _full(what: str, setting: str) -> BusyError:
    return BusyError(
        f"the server is at its limit of {what} (TENSORSERVE_{setting.upper()}); try again"
    )


class Ticket:
    """One accepted request's place, and the means to stop its work."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self.reserved_bytes = 0
        self.is_long = False
        self.queue_seconds = self.compute_seconds = 0.0
        self.cancellation = Cancellation()
        self.stop_reason: TensorserveError | None = None
        self.transferring: tuple[float, asyncio.Task[object]] | None = None
        self._on_stop: Callable[[], object] | None = None

    def reserve(self, size: int) -> None:
        self._admission.reserve(self, size)

    def stop(self, reason: TensorserveError) -> None:
        self.stop_reason = self.stop_reason or reason
        self.cancellation.cancel()
        if self._on_stop:
            self._on_stop()
        elif self.transferring:
            self.transferring[1].cancel()
            self.transferring = None

    async def transfer(self, step: Awaitable[T], deadline: float) -> T:
        """Await a read from or a write to the client, which stopping the ticket interrupts."""
        task = asyncio.current_task()
        assert task
        self.transferring = deadline, task
        try:
            return await step
        except asyncio.CancelledError:
            if self.transferring or not self.stop_reason or task.uncancel():
                raise
            raise self.stop_reason from None
        finally:
            self.transferring = None

    async def wait_for(self, work: "asyncio.Future[object]", drop: Callable[[], object]) -> None:
        """Wait until work has ended. If the ticket is stopped, `drop` takes it out of its queue.

        Work that is already running is still waited for, since it holds its memory until it ends.
        """
        self._on_stop = drop
        if self.stop_reason:
            drop()
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError:
            self.cancellation.cancel()
            drop()
            raise
        finally:
            self._on_stop = None
        if (work.cancelled() or work.exception()) and self.stop_reason:
            raise self.stop_reason
