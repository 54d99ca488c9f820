"""The path that every inference takes, whichever interface it came by."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

from starlette.types import Receive

from tensorserve.codecs.json_document import parse_object
from tensorserve.errors import DeadlineError, DisconnectedError
from tensorserve.http.body import check_json_size, inflate, receive_body
from tensorserve.http.exchange import Exchange, Reply
from tensorserve.kernels.arrays import Array
from tensorserve.kernels.errors import InvalidValueError, LimitError
from tensorserve.kernels.operation import BRIEF_WORK, Job, Operation, Results, Stream
from tensorserve.kernels.runtime import get_runtime
from tensorserve.models.audio import pcm16, wav_header
from tensorserve.models.repository.served import ServedModel
from tensorserve.scheduling.lanes import LONG_WORK, SHORT_WORK, Lane, run_as_request

T = TypeVar("T")

IN_PLACE_BYTES = 2**22
"""The largest binary body, read without a copy, that the event loop checks and plans itself."""
_JSON_MEMORY_FACTOR = 8
"""The parser's tape and the arrays read from it, for each byte of JSON."""
_WORK_PER_JSON_BYTE = 1000
_WORK_PER_BINARY_BYTE = 10


class Decoded(NamedTuple):
    operation: Operation[Any]
    tensors: dict[str, Array]
    parameters: dict[str, Any]


def _with_seed(reply: Reply, job: Job) -> Reply:
    if "seed" in job.scalars:
        reply.headers["tensorserve-seed"] = job.scalars["seed"]
    return reply


class Inference(ABC):
    """One request. Subclasses say how its bytes are read and written."""

    all_json = True
    """Whether the whole body is JSON."""
    brief_bytes = 2**15
    """The largest body that can be decoded on the event loop."""
    aligned_at = 0
    json_reply = True

    def __init__(self, exchange: Exchange, model: ServedModel, receive: Receive) -> None:
        self.exchange, self.model, self.receive = exchange, model, receive
        self.service, self.settings = exchange.service, exchange.service.settings
        exchange.model = model
        exchange.ticket = self.ticket = self.service.admission.admit()
        self.timeout = self.settings.request_timeout
        if text := exchange.header(b"tensorserve-timeout"):
            if not text.replace(".", "", 1).isdecimal():
                raise InvalidValueError("Tensorserve-Timeout must be a number of seconds")
            self.timeout = min(self.timeout, float(text))
        self._clock_start = 0.0

    @abstractmethod
    def decode(self, body: memoryview) -> Decoded: ...

    @abstractmethod
    def check(self, job: Job) -> None:
        """Refuse, before it runs, a job whose result could not be written."""

    @abstractmethod
    def encode(self, job: Job, results: Results) -> Reply: ...

    def parse_json(self, content: memoryview) -> dict[str, Any]:
        check_json_size("the request's JSON", len(content), self.settings)
        self.ticket.reserve(len(content) * _JSON_MEMORY_FACTOR)
        return parse_object(content, self.settings.max_nesting)

    async def answer(self) -> Reply:
        body = await receive_body(
            self.exchange, self.ticket, self.receive, self.all_json, self.aligned_at
        )
        self._clock_start = time.monotonic()
        encoding = self.exchange.header(b"content-encoding").lower().removeprefix("identity")
        if len(body) <= self.brief_bytes and not encoding:
            outcome = run_as_request(
                partial(self._begin, body, "", BRIEF_WORK), self.ticket.cancellation
            )
        else:
            outcome = await self._run_in(
                self.service.short_lane, partial(self._begin, body, encoding, SHORT_WORK)
            )
        if isinstance(outcome, Reply):
            return outcome
        job = outcome
        if job.stream:
            self.service.admission.mark_long(self.ticket)
            return await self._stream(job, job.stream())
        if job.batchable:
            return await self._batch(job)
        if self._work(job) >= LONG_WORK:
            self.service.admission.mark_long(self.ticket)
        return await self._run_in(
            self.service.lane_for(self._work(job)), partial(self._finish, job)
        )

    def _begin(self, body: memoryview, encoding: str, affordable: float) -> Job | Reply:
        """Decode and plan, and carry straight on if this thread can afford the work."""
        settings = self.settings
        operation, tensors, parameters = self.decode(
            inflate(body, encoding, settings, self.ticket) if encoding else body
        )
        for name, array in tensors.items():
            if array.ndim > settings.max_rank:
                raise LimitError(
                    f"the rank of {name[:80]}", array.ndim, "max_rank", settings.max_rank
                )
        job = operation.plan(tensors, parameters, get_runtime())
        work, result_bytes, scratch_bytes = job.cost[:3]
        if work > settings.max_work:
            raise LimitError(
                "the estimated work in operations", work, "max_work", settings.max_work
            )
        self.check(job)
        if self.json_reply and not job.stream:
            # Numbers take about as many characters as bytes at the least.
            check_json_size("the result as JSON", result_bytes, settings)
        self.ticket.reserve(result_bytes * (4 if self.json_reply else 1) + scratch_bytes)
        if job.stream or job.batchable or self._work(job) >= affordable:
            return job
        return self._finish(job)

    def _work(self, job: Job) -> float:
        return job.cost.work + self._writing_work(job.cost.result_bytes)

    def _writing_work(self, result_bytes: int) -> int:
        return result_bytes * (_WORK_PER_JSON_BYTE if self.json_reply else _WORK_PER_BINARY_BYTE)

    def _compute(self, function: Callable[[], T]) -> T:
        if time.monotonic() - self._clock_start > self.timeout:
            raise self._deadline_error()
        start = time.perf_counter()
        try:
            return function()
        finally:
            self.ticket.compute_seconds += time.perf_counter() - start

    def _finish(self, job: Job) -> Reply:
        return self._write(job, self._compute(job.run))

    def _write(self, job: Job, results: Results) -> Reply:
        # A user's model shows the size of its result only by running.
        size = sum(array.nbytes for array in results.values())
        if size > max(self.settings.max_result_bytes, job.cost.result_bytes):
            raise LimitError(
                "the result's size in bytes",
                size,
                "max_result_bytes",
                self.settings.max_result_bytes,
            )
        return _with_seed(self.encode(job, results), job)

    def _deadline_error(self) -> DeadlineError:
        return DeadlineError(
            f"the deadline of {self.timeout:g} s passed; ask for less, or raise the request's "
            "timeout or TENSORSERVE_REQUEST_TIMEOUT"
        )

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """Stop the work when the deadline passes or the client leaves."""

        async def watch() -> None:
            if (await self.receive())["type"] == "http.disconnect":
                self.ticket.stop(DisconnectedError("the client left"))

        remaining = self._clock_start + self.timeout - time.monotonic()
        timer = asyncio.get_running_loop().call_later(
            remaining, lambda: self.ticket.stop(self._deadline_error())
        )
        watcher = asyncio.create_task(watch())
        try:
            yield
        finally:
            timer.cancel()
            watcher.cancel()

    async def _run_in(self, lane: Lane, function: Callable[[], T]) -> T:
        with self._watched():
            return await lane.run(function, self.ticket)

    async def _batch(self, job: Job) -> Reply:
        assert job.batchable
        self.exchange.rows = job.batchable.rows
        report = partial(self.service.metrics.count_batch, self.model.name, self.model.version)
        with self._watched():
            results = await self.service.batcher.run(id(self.model), job, self.ticket, report)
        size = sum(array.nbytes for array in results.values())
        if self._writing_work(size) < BRIEF_WORK:
            return self._write(job, results)
        return await self._run_in(self.service.short_lane, partial(self._write, job, results))

    async def _stream(self, job: Job, stream: Stream) -> Reply:
        """Each chunk queues anew, so that streams take turns with other long work."""

        def next_chunk() -> bytes:
            return pcm16(self._compute(lambda: next(stream.pieces)["audio"]))

        async def chunks(sent: int) -> AsyncGenerator[bytes, None]:
            while sent < 2 * (stream.length or 0):
                self._clock_start = time.monotonic()
                chunk = await self._run_in(self.service.long_lane, next_chunk)
                sent += len(chunk)
                yield chunk

        header = wav_header((stream.length or 0), job.scalars["sample_rate"])
        # The first chunk is made before the status is sent, so most failures are proper errors.
        first = await self._run_in(self.service.long_lane, next_chunk)
        return _with_seed(Reply([header, first], "audio/wav", rest=chunks(len(first))), job)
