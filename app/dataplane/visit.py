"""One request's stay in the server: its place, memory, transfers, deadline and record."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Self, TypeVar

from tensorserve.dataplane.figures import Timing
from tensorserve.dataplane.plane import DataPlane
from tensorserve.dataplane.ticket import Ticket
from tensorserve.errors import (
    BusyError,
    DeadlineError,
    DisconnectedError,
    Failure,
    describe_failure,
)
from tensorserve.models.repository.served import ServedModel

T = TypeVar("T")


class Visit:
    """Entering admits the request, and leaving frees its place and records how it ended."""

    model: ServedModel | None = None
    failure: Failure | None = None
    client_left: Callable[[], Awaitable[None]] | None = None
    """Returns when the client has gone, on a transport that does not then cancel the task."""
    ticket: Ticket
    _claimed_bytes = 0
    _ends_later = False

    def __init__(
        self, plane: DataPlane, request_id: str, model_name: str = "", invalid_status: int = 422
    ) -> None:
        self._plane, self.settings = plane, plane.settings
        self.request_id, self._model_name = request_id, model_name
        self._invalid_status = invalid_status
        self._timeout = self.settings.request_timeout
        self.started = self._clock_start = time.monotonic()
        self.timing = Timing()

    def __enter__(self) -> Self:
        try:
            self.ticket = self._plane.admission.admit(self._model_name)
        except BusyError as error:
            self._record(error, time.monotonic() - self.started)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error or not self._ends_later:
            self._end(error)

    def _end(self, error: BaseException | None) -> None:
        self._plane.release(self.ticket)
        if error:
            self.ticket.cancellation.cancel()
        if isinstance(error, asyncio.CancelledError | GeneratorExit):
            # A gRPC client's own deadline reaches us as a cancellation, at about the same time.
            late = self._remaining() < 0.05 * self._timeout
            gone = self._deadline_error() if late else DisconnectedError("the client left")
            error = gone if late else self.ticket.stop_reason or gone
        self._record(error, time.monotonic() - self.started)

    def _record(self, error: BaseException | None, seconds: float) -> None:
        if error:
            self.failure = describe_failure(error, self.request_id, self._invalid_status)
            if not self.model and self.failure.reason != "not_found":
                self.model = self._plane.store.peek(self._model_name)
            self._plane.record_failure(self.failure, error, self.request_id, self.model, seconds)

    def shorten_deadline(self, seconds: float) -> None:
        self._timeout = min(self._timeout, seconds)

    def check_room(self, size: int) -> None:
        """Refuse at once what is announced and would not fit, without holding memory for it."""
        self._plane.admission.memory.check(self.ticket.reserved_bytes, size)

    def reserve(self, size: int) -> None:
        """May be called from any thread."""
        ticket = self.ticket
        ticket.reserved_bytes = self._plane.admission.memory.take(ticket.reserved_bytes, size)

    def _claim(self, total: int) -> None:
        if total > self._claimed_bytes:
            self.reserve(total - self._claimed_bytes)
            self._claimed_bytes = total

    async def receive(self, step: Awaitable[T], received: int) -> T:
        """Await the next part of the request. Its deadline counts from the last."""
        paid_for = self.started + received / self.settings.min_transfer_rate
        part = await self.ticket.transfer(step, min(self._clock_start, paid_for))
        if self.ticket.stop_reason:
            raise self.ticket.stop_reason
        self._clock_start = time.monotonic()
        return part

    async def receive_whole(self, step: Awaitable[T]) -> T:
        """Await a request whose progress cannot be seen. Only a full server is impatient."""
        self.ticket.more_patience = self._timeout
        try:
            return await self.receive(step, 0)
        finally:
            self.ticket.more_patience = 0

    async def send(self, step: Awaitable[None], size: int) -> None:
        """Await the client's taking a part of the reply."""
        await self.ticket.transfer(step, self._sent_by(size))

    def end_with_task(self, size: int) -> None:
        """For a transport that sends the reply after its handler has returned, in the same task."""
        self._ends_later = True
        task = self.ticket.begin_transfer(self._sent_by(size))
        task.add_done_callback(lambda _: self._end(self.ticket.stop_reason))

    def _sent_by(self, size: int) -> float:
        return time.monotonic() + size / self.settings.min_transfer_rate

    async def find_model(self, name: str, version: str | None = None) -> ServedModel:
        """A request for a model that is being loaded or swapped waits for it."""
        store, ticket = self._plane.store, self.ticket
        ticket.model = name
        while not store.is_settled(name):
            change, ticket.queued_at = store.next_change(), time.monotonic()
            with self._watched():
                await ticket.wait_for(change, change.cancel)
            self.timing.queue += time.monotonic() - ticket.queued_at
            ticket.queued_at = 0
        self.model = store.catalog.get(name, version)
        return self.model

    def _remaining(self) -> float:
        return self._clock_start + self._timeout - time.monotonic()

    def _deadline_error(self) -> DeadlineError:
        return DeadlineError(
            f"the deadline of {self._timeout:g} s passed; ask for less, or raise the request's "
            "timeout or TENSORSERVE_REQUEST_TIMEOUT"
        )

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """Stop the work when the deadline passes or the client leaves."""

        async def watch(client_left: Callable[[], Awaitable[None]]) -> None:
            await client_left()
            self.ticket.stop(DisconnectedError("the client left"))

        timer = asyncio.get_running_loop().call_later(
            self._remaining(), lambda: self.ticket.stop(self._deadline_error())
        )
        watcher = asyncio.create_task(watch(self.client_left)) if self.client_left else None
        try:
            yield
        finally:
            timer.cancel()
            if watcher:
                watcher.cancel()
