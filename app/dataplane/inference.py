"""The path that every inference takes: read, plan, run where its work belongs, and write."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Self, TypeVar

from tensorserve.dataplane.codec import Call, Codec, InProcess, Reply
from tensorserve.dataplane.lanes import LONG_WORK, SHORT_WORK, run_as_request
from tensorserve.dataplane.mailbox import Mailbox
from tensorserve.dataplane.ticket import Ticket
from tensorserve.dataplane.visit import Visit
from tensorserve.errors import BusyError
from tensorserve.kernels.budget import current_budget
from tensorserve.kernels.errors import DeviceMemoryError, LimitError, ModelFaultError
from tensorserve.kernels.operation import (
    BRIEF_WORK,
    CallModel,
    Finished,
    Job,
    Listener,
    ModelCall,
    Results,
)

T = TypeVar("T")

_DEEPEST_PIPELINE = 16
_STILL_SHORT = SHORT_WORK - 1

_Stages = Iterator[float]
"""Does its work in stages, and yields the length of each, in operations, before it begins."""


def _leave_to_cancellation() -> None:
    """A model that schedules its own work sees the ticket's cancellation at its next step."""


def _size(tensors: Results) -> int:
    return sum([array.nbytes for array in tensors.values()])


class Inference(Visit):
    _job: Job | None = None
    _reply: Any = None
    _rows = 1
    _priority = 0
    _ran_in_queue = False
    _depth = 0

    def _record(self, error: BaseException | None, seconds: float) -> None:
        if error:
            super()._record(error, seconds)
        elif self._job:
            figures = self._plane.figures_of(self.model)
            figures.count_success(seconds, self.timing, self._rows)
            if not self._ran_in_queue:
                figures.count_run(self._rows, self.timing.compute)
        # An idle connection remembers its last request, and must not keep its tensors.
        self._job = self._reply = None

    async def answer(self, codec: Codec[Reply]) -> Reply:
        try:
            await self._carry_out(self._stages(codec))
            job = self._job
            assert job
            if job.stream and job.enqueue:
                return codec.write_stream(job, None, self._heard_pieces(job.enqueue))
            if job.stream:
                stream = job.stream()
                pieces = self._pieces(stream.pieces, stream.length)
                return codec.write_stream(job, stream.length, pieces)
            if job.cost.guessed:
                await self._carry_out(self._writing(codec, await self._run_by_model(job)))
        except DeviceMemoryError:
            if len(self._plane.admission.tickets) > 1:
                raise BusyError("the device's memory is in use; try again") from None
            raise
        self._plane.admission.vacate(self.ticket)
        reply: Reply = self._reply
        return reply

    async def compute(self, work: float, function: Callable[[], T]) -> T:
        """Run something that is no job, such as an explanation, where its length belongs."""
        self._check_work(work)
        return function() if work < BRIEF_WORK else await self._run_in_lane(work, function)

    def _stages(self, codec: Codec[Any]) -> _Stages:
        # Reading is bounded by the limits on sizes, and must not wait behind long jobs.
        yield min(codec.reading_work, _STILL_SHORT)
        start = time.monotonic()
        call = codec.read()
        self._accept(call)
        self.timing.reading = time.monotonic() - start
        yield call.operation.planning_work(call.tensors)
        self._job = job = call.operation.plan(call.tensors, call.parameters, self._plane.runtime)
        cost = job.cost
        if cost.device_bytes:
            budget = self._plane.admission.device_memory
            self.ticket.device_bytes = budget.take(0, cost.device_bytes)
        if cost.guessed:
            # A shared run works on a copy of its requests' tensors.
            self.reserve(_size(call.tensors) if job.batchable else 0)
            return
        self._check_work(cost.work)
        self._claim(cost.result_bytes + cost.scratch_bytes)
        if job.stream:
            return
        yield cost.work + codec.expect(cost.result_bytes)
        self._write(codec, self._timed_run(job.run))

    def _accept(self, call: Call) -> None:
        if call.timeout:
            self.shorten_deadline(call.timeout)
        self._priority, limit = call.priority, self.settings.max_rank
        for name, array in call.tensors.items():
            if array.ndim > limit:
                raise LimitError(f"the rank of {name[:80]}", array.ndim, "max_rank", limit)
            if array.ndim and self.model and self.model.max_batch_size:
                self._rows = len(array)

    def _check_work(self, work: float) -> None:
        if work > (limit := self.settings.max_work):
            raise LimitError("the estimated work in operations", work, "max_work", limit)

    def _timed_run(self, function: Callable[[], T]) -> T:
        if self._remaining() < 0:
            raise self._deadline_error()
        start = time.monotonic()
        try:
            return function()
        finally:
            self.timing.compute += time.monotonic() - start

    def _writing(self, codec: Codec[Any], results: Results) -> _Stages:
        """For results that showed their size only by being made."""
        size, limit = _size(results), self.settings.max_result_bytes
        if size > limit:
            raise LimitError("the result's size in bytes", size, "max_result_bytes", limit)
        self._claim(size)
        yield min(codec.expect(size), _STILL_SHORT)
        self._write(codec, results)

    def _write(self, codec: Codec[Any], results: Results) -> None:
        assert self._job
        start = time.monotonic()
        self._reply = codec.write(self._job, results)
        self.timing.writing = time.monotonic() - start

    async def _carry_out(self, stages: _Stages) -> None:
        """A thread carries on for as long as the stages are short enough for it."""

        def advance(affordable: float) -> float | None:
            for work in stages:
                if work >= affordable:
                    return work
            return None

        work = run_as_request(partial(advance, BRIEF_WORK), self.ticket.cancellation, self._claim)
        while work is not None:
            affordable = SHORT_WORK if work < SHORT_WORK else LONG_WORK
            work = await self._run_in_lane(work, partial(advance, affordable))

    def _mark_long(self) -> None:
        self._plane.admission.mark_long(self.ticket)

    async def _run_in_lane(self, work: float, function: Callable[[], T]) -> T:
        if work >= LONG_WORK:
            self._mark_long()
        queued = time.monotonic()

        def run() -> T:
            self.timing.queue += time.monotonic() - queued
            return run_as_request(function, self.ticket.cancellation, self._claim)

        with self._watched():
            return await self._plane.lanes.run(work, run, self.ticket)

    async def _run_by_model(self, job: Job) -> Results:
        """For work of unknown length, which waits only behind its own model's."""
        if job.compose:
            return await self._composed(job, job.compose)
        if job.enqueue:
            with self._enqueued(job.enqueue) as mailbox:
                return await self.ticket.wait_for(mailbox.outcome, _leave_to_cancellation)
        assert self.model
        queue, self._ran_in_queue = self._plane.queue_of(self.model), True
        with self._watched():
            run = await queue.run(job, self.ticket, self._rows, self._priority, self._claim)
        self.timing.queue += run.queue_seconds
        self.timing.compute += run.compute_seconds
        return run.results

    async def _composed(
        self, job: Job, compose: Callable[[CallModel], Awaitable[Finished]]
    ) -> Results:
        async def call(step: ModelCall) -> Finished:
            with _Step(self, step.model) as inference:
                model = await inference.find_model(step.model, step.version)
                operation = model.operation(step.task)
                own = Call(operation, step.tensors, step.parameters, priority=self._priority)
                return await inference.answer(InProcess(own))

        async def run() -> Finished:
            current_budget.set(self._claim)
            return await compose(call)

        start = self.ticket.queued_at = time.monotonic()
        steps = asyncio.create_task(run())
        with self._watched():
            results, scalars = await self.ticket.wait_for(steps, steps.cancel)
        self.ticket.queued_at, self.timing.compute = 0, time.monotonic() - start
        self._job = job._replace(scalars=scalars)
        return results

    @contextmanager
    def _enqueued(self, enqueue: Callable[[Listener], None]) -> Iterator[Mailbox]:
        mailbox, ticket = Mailbox(), self.ticket
        start = ticket.queued_at = time.monotonic()
        run_as_request(partial(enqueue, mailbox), ticket.cancellation, self._claim)
        with self._watched():
            yield mailbox
        ticket.queued_at = 0
        self.timing.compute += time.monotonic() - start

    async def _heard_pieces(self, enqueue: Callable[[Listener], None]) -> AsyncGenerator[Results]:
        """The deadline is for all of them, since each may be as small as one token."""
        with self._enqueued(enqueue) as mailbox:
            while (
                piece := await self.ticket.wait_for(mailbox.next(), _leave_to_cancellation)
            ) is not None:
                self.ticket.queued_at = 0
                yield piece

    async def _pieces(self, pieces: Iterator[Results], left: int | None) -> AsyncGenerator[Results]:
        """Each piece queues anew, so that streams take turns with other long work."""
        make = partial(self._timed_run, partial(next, pieces, None))
        while left != 0 and (piece := await self._run_in_lane(LONG_WORK, make)) is not None:
            left = left and left - len(next(iter(piece.values())))
            yield piece
            self._clock_start = time.monotonic()


class _Step(Inference):
    """A pipeline's call to a model. It waits for no place, so pipelines cannot block each other.

    The place and the deadline are its pipeline's, which stops it by cancelling its task.
    """

    def __init__(self, pipeline: Inference, model_name: str) -> None:
        super().__init__(pipeline._plane, pipeline.request_id, model_name)
        self._pipeline, self._depth = pipeline, pipeline._depth + 1
        self._clock_start, self._timeout = pipeline._clock_start, pipeline._timeout

    def __enter__(self) -> Self:
        if self._depth > _DEEPEST_PIPELINE:
            raise ModelFaultError(f"pipelines call each other over {_DEEPEST_PIPELINE} deep")
        self.ticket = Ticket(self._model_name)
        return self

    def _record(self, error: BaseException | None, seconds: float) -> None:
        self._pipeline.timing.steps += ((self._model_name, seconds),)
        super()._record(error, seconds)

    def _mark_long(self) -> None:
        self._pipeline._mark_long()

    def _watched(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()
