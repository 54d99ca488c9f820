"""Dynamic batching: what arrives while a model is busy shares its next run."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from tensorserve.kernels.cancellation import Cancellation
from tensorserve.kernels.errors import CancelledError
from tensorserve.kernels.operation import Batchable, Job, Results
from tensorserve.scheduling.admission import Ticket
from tensorserve.scheduling.lanes import Lane, run_as_request

Report = Callable[[int, int], object]
"""Told the rows and the requests in each batch."""


@dataclass(eq=False)
class _Member:
    job: Job
    share: Batchable
    ticket: Ticket
    result: "asyncio.Future[Any]"
    queued: float
    batch: "tuple[list[_Member], Cancellation] | None" = None


class Batcher:
    """There is no timer, so a request that finds its model idle runs at once."""

    def __init__(self, lane_for: Callable[[float], Lane]) -> None:
        self._lane_for = lane_for
        self._waiting: dict[object, list[_Member]] = {}
        """By model, for as long as it has a batch running."""
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self, model: object, job: Job, ticket: Ticket, report: Report) -> Results:
        assert job.batchable
        future = asyncio.get_running_loop().create_future()
        member = _Member(job, job.batchable, ticket, future, time.perf_counter())
        if model not in self._waiting:
            self._waiting[model] = []
            self._tasks.add(task := asyncio.create_task(self._drain(model, report)))
            task.add_done_callback(self._tasks.discard)
        self._waiting[model].append(member)
        await ticket.wait_for(future, partial(_drop, member))
        results: Results = future.result()
        return results

    async def _drain(self, model: object, report: Report) -> None:
        waiting = self._waiting[model]
        while batch := _take_batch(waiting):
            cancellation = Cancellation()
            for member in batch:
                member.batch = batch, cancellation
            report(sum(member.share.rows for member in batch), len(batch))
            pool = self._lane_for(max(member.job.cost.work for member in batch)).pool
            running = pool.submit(run_as_request, partial(_run_batch, batch), cancellation)
            for member, outcome in zip(batch, await asyncio.wrap_future(running), strict=True):
                member.batch = None
                if member.result.done():
                    continue
                if isinstance(outcome, Exception):
                    member.result.set_exception(outcome)
                else:
                    member.result.set_result(outcome)
        del self._waiting[model]


def _drop(member: _Member) -> None:
    """A running batch is stopped only when none of its members wants it any more."""
    member.result.cancel()
    if member.batch and all(other.result.done() for other in member.batch[0]):
        member.batch[1].cancel()


def _take_batch(waiting: list[_Member]) -> list[_Member]:
    """The oldest request, and the later ones that fit with it."""
    batch: list[_Member] = []
    rest, rows = [], 0
    for member in waiting:
        share = member.share
        if member.result.done():
            continue
        if not batch or (share.key == batch[0].share.key and rows + share.rows <= share.max_rows):
            batch.append(member)
            rows += share.rows
        else:
            rest.append(member)
    waiting[:] = rest
    return batch


def _run_batch(batch: list[_Member]) -> list[Results | Exception]:
    start = time.perf_counter()
    outcomes = _outcomes(batch)
    for member in batch:
        member.ticket.queue_seconds += start - member.queued
        member.ticket.compute_seconds += time.perf_counter() - start
    return outcomes


def _outcomes(batch: list[_Member]) -> list[Results | Exception]:
    """After a failure each request runs alone, so that only the faulty one fails."""
    try:
        if len(batch) == 1:
            return [batch[0].job.run()]
        return list(batch[0].share.run_together([member.share.tensors for member in batch]))
    except Exception as error:
        if len(batch) == 1 or isinstance(error, CancelledError):
            return [error] * len(batch)
    return [outcome for member in batch for outcome in _outcomes([member])]
