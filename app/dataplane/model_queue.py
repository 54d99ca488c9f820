"""One model's queue and threads, for work whose length is not known beforehand.

Nothing else runs on those threads, so a slow model holds up only itself. Requests that meet in the
queue share a run where their job allows it.
"""

import asyncio
import bisect
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tritonclient.grpc.model_config_pb2 import ModelConfig, ModelQueuePolicy

from tensorserve.dataplane.lanes import run_as_request
from tensorserve.dataplane.ticket import Ticket
from tensorserve.errors import BusyError, DeadlineError
from tensorserve.kernels.cancellation import Cancellation
from tensorserve.kernels.errors import CancelledError
from tensorserve.kernels.operation import Batchable, Job, Results

_POSITIONS_PER_RUN = 6
"""A run of a transformer costs about as much as this many more positions in one."""

Report = Callable[[int, float], object]
"""Told the rows and the seconds of each run."""


class Run(NamedTuple):
    results: Results
    queue_seconds: float
    compute_seconds: float


@dataclass(eq=False)
class _Member:
    job: Job
    rows: int
    ticket: Ticket
    claim: Callable[[int], object] | None
    priority: int
    result: "asyncio.Future[Run]"
    arrived: float
    overdue: bool = False
    batch: "tuple[list[_Member], Cancellation] | None" = None

    def turn(self) -> tuple[bool, int, float]:
        return self.overdue, self.priority, self.arrived


class ModelQueue:
    def __init__(self, config: ModelConfig, threads: int, report: Report) -> None:
        self._policy, self._report = config.dynamic_batching, report
        self._instances = sum(group.count for group in config.instance_group)
        self._default_instances = max(2, threads // 2)
        self._threads = ThreadPoolExecutor(
            self._instances or self._default_instances, "tensorserve-model"
        )
        self._waiting: list[_Member] = []
        self._running = 0
        self._alarm: asyncio.TimerHandle | None = None

    async def run(
        self,
        job: Job,
        ticket: Ticket,
        rows: int = 1,
        priority: int = 0,
        claim: Callable[[int], object] | None = None,
    ) -> Run:
        """1 is the highest `priority`. 0, or one that the model lacks, is its default."""
        if not 0 < priority <= self._policy.priority_levels:
            priority = self._policy.default_priority_level
        rules = self._rules(priority)
        size = rules.max_queue_size
        if size and sum(each.priority == priority for each in self._waiting) >= size:
            raise BusyError(f"the model's queue is at its max_queue_size of {size}; try again")

        loop = asyncio.get_running_loop()
        member = _Member(job, rows, ticket, claim, priority, loop.create_future(), time.monotonic())
        bisect.insort(self._waiting, member, key=_Member.turn)
        ticket.queued_at = member.arrived
        patience = rules.default_timeout_microseconds / 1e6
        timer = patience and loop.call_later(patience, self._time_out, member, rules)
        self._dispatch()
        try:
            return await ticket.wait_for(member.result, partial(self._drop, member))
        finally:
            if timer:
                timer.cancel()

    def _rules(self, priority: int) -> ModelQueuePolicy:
        by_priority = self._policy.priority_queue_policy
        return by_priority.get(priority, self._policy.default_queue_policy)

    def _time_out(self, member: _Member, rules: ModelQueuePolicy) -> None:
        if member.batch or member.result.done():
            return
        if rules.timeout_action == ModelQueuePolicy.DELAY:
            member.overdue = True
            self._waiting.sort(key=_Member.turn)
            return
        waited = f"default_timeout_microseconds of {rules.default_timeout_microseconds}"
        member.ticket.stop(DeadlineError(f"the request waited for the model's {waited}"))

    def _drop(self, member: _Member) -> None:
        """A run is stopped only when none of its members wants it any more."""
        if member.batch:
            members, cancellation = member.batch
            if all(each.ticket.stop_reason for each in members):
                cancellation.cancel()
        elif member.result.cancel():
            self._waiting.remove(member)

    def _dispatch(self) -> None:
        while self._waiting:
            # Unless told otherwise, one full batch at a time makes the best use of the cores.
            usual = 1 if self._waiting[0].job.batchable else self._default_instances
            if self._running >= (self._instances or usual) or not (batch := self._next_batch()):
                return
            cancellation = Cancellation()
            for member in batch:
                member.batch, member.ticket.queued_at = (batch, cancellation), 0
            self._waiting = [each for each in self._waiting if not each.batch]
            self._running += 1
            running = self._threads.submit(_run_batch, batch, cancellation)
            asyncio.wrap_future(running).add_done_callback(partial(self._finish, batch))

    def _next_batch(self) -> list[_Member]:
        """The first request and the later ones that fit with it, or none while more may come."""
        first, *others = self._waiting
        if not (share := first.job.batchable):
            return [first]
        batch, is_full = _fitting(first, share, others)
        due = min(each.arrived for each in batch) + self._policy.max_queue_delay_microseconds / 1e6
        if is_full or (delay := due - time.monotonic()) <= 0:
            return batch
        for count in range(len(batch), 0, -1):
            if sum(each.rows for each in batch[:count]) in self._policy.preferred_batch_size:
                return batch[:count]
        if self._alarm:
            self._alarm.cancel()
        self._alarm = asyncio.get_running_loop().call_later(delay, self._dispatch)
        return []

    def _finish(self, batch: list[_Member], ended: "asyncio.Future[list[Run | Exception]]") -> None:
        self._running -= 1
        outcomes = ended.result()
        self._dispatch()
        for member, outcome in zip(batch, outcomes, strict=True):
            member.batch = None
            if member.result.done():
                continue
            if failure := member.ticket.stop_reason:
                member.result.set_exception(failure)
            elif isinstance(outcome, Exception):
                member.result.set_exception(outcome)
            else:
                member.result.set_result(outcome)
        if runs := [each for each in outcomes if isinstance(each, Run)]:
            self._report(sum(member.rows for member in batch), runs[0].compute_seconds)


def _fitting(first: _Member, share: Batchable, others: list[_Member]) -> tuple[list[_Member], bool]:
    """A batch, with the nearest in length first, and whether it is full."""
    alike = [
        (own.length, each)
        for each in others
        if (own := each.job.batchable) and own.key == share.key
    ]
    batch, rows, longest, is_full = [first], first.rows, share.length, False
    for length, member in sorted(alike, key=lambda pair: abs(pair[0] - share.length)):
        padding = (
            rows * (length - longest) if length > longest else member.rows * (longest - length)
        )
        if rows + member.rows > share.max_rows:
            is_full = True
        elif padding <= _POSITIONS_PER_RUN:
            batch.append(member)
            rows, longest = rows + member.rows, max(longest, length)
    return batch, is_full or rows == share.max_rows


def _run_batch(batch: list[_Member], cancellation: Cancellation) -> list[Run | Exception]:
    start = time.monotonic()
    outcomes = _outcomes(batch, cancellation)
    seconds = time.monotonic() - start
    return [
        each if isinstance(each, Exception) else Run(each, start - member.arrived, seconds)
        for member, each in zip(batch, outcomes, strict=True)
    ]


def _outcomes(batch: list[_Member], cancellation: Cancellation) -> list[Results | Exception]:
    """After a failure each request runs alone, so that only the faulty one fails."""
    try:
        if len(batch) == 1:
            return [run_as_request(batch[0].job.run, cancellation, batch[0].claim)]
        shares = [member.job.batchable for member in batch if member.job.batchable]
        together = partial(shares[0].run_together, [share.tensors for share in shares])
        return list(run_as_request(together, cancellation))
    except Exception as error:
        if len(batch) == 1 or isinstance(error, CancelledError):
            return [error] * len(batch)
    return [outcome for member in batch for outcome in _outcomes([member], cancellation)]
