"""One worker's data plane: its runtime, models, limits and figures, and where it is in its life."""

import asyncio
import gc
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from tensorserve.dataplane import metrics
from tensorserve.dataplane.admission import Admission
from tensorserve.dataplane.figures import Figures, VersionFigures, added
from tensorserve.dataplane.lanes import Lanes
from tensorserve.dataplane.model_queue import ModelQueue
from tensorserve.dataplane.rollouts import Rollouts
from tensorserve.dataplane.store import ModelStore
from tensorserve.dataplane.ticket import Ticket
from tensorserve.errors import BusyError, Failure, SwitchedOffError
from tensorserve.kernels.runtime import Runtime
from tensorserve.models.repository.served import ServedModel
from tensorserve.settings import Settings

logger = logging.getLogger("tensorserve")

_HOUSEKEEPING_SECONDS = 1
_DRAIN_POLL_SECONDS = 0.02
_TRIM_BYTES = 64 * 2**20
_TRIM_SECONDS = 10
"""Under steady load, which would at once take the memory again."""


class Control(Protocol):
    """Whoever loads and unloads for all the server's workers."""

    async def load(self, name: str) -> None: ...
    async def unload(self, name: str) -> None: ...


class Supervisor(Control, Protocol):
    async def figures(self) -> Figures: ...


class DataPlane:
    def __init__(
        self,
        settings: Settings,
        runtime: Runtime,
        supervisor: Supervisor | None = None,
        replicated: bool = False,
    ) -> None:
        """`replicated` says that servers which we cannot reach answer at the same address."""
        self.settings, self.runtime = settings, runtime
        self._supervisor, self._replicated = supervisor, replicated
        self.store = ModelStore(runtime, settings.model_load_timeout)
        self.rollouts = Rollouts(settings)
        """In charge unless there is a supervisor."""
        self.rollouts.workers.append(self.store)
        self.admission = Admission(settings, runtime.device.memory_bytes)
        self.lanes = Lanes(settings.threads)
        self.draining = False
        self._queues: WeakKeyDictionary[ServedModel, ModelQueue] = WeakKeyDictionary()
        self._figures = Figures()
        self._large_job_ended = False
        self._last_release = 0.0

    @property
    def why_unready(self) -> str | None:
        if self.draining:
            return "draining"
        if not self.store.started.is_set():
            return "loading"
        return "a model failed to load" if self.store.broken else None

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        chores = [self._keep_house(), *([] if self._supervisor else [self.rollouts.start()])]
        tasks = list(map(asyncio.create_task, chores))
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()

    async def drain(self) -> None:
        """Turn unready, then refuse new work, and finish what was accepted."""
        self.draining = True
        await asyncio.sleep(self.settings.drain_delay)
        self.admission.closed = True
        tickets, deadline = self.admission.tickets, time.monotonic() + self.settings.drain_timeout
        logger.info("Draining %d requests", len(tickets))
        while tickets and time.monotonic() < deadline:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        if tickets:
            logger.error("The drain timeout passed; cutting off %d requests", len(tickets))
        for ticket in list(tickets):
            ticket.stop(BusyError("the server shut down before this request finished; try again"))

    def control(self) -> Control:
        if self._replicated:
            raise SwitchedOffError(
                "with several replicas, a load or unload would reach only one; "
                "change the repository and restart the servers in turn"
            )
        if not self.settings.model_control:
            raise SwitchedOffError(
                "loading and unloading are off; set TENSORSERVE_MODEL_CONTROL=true"
            )
        return self._supervisor or self.rollouts

    def queue_of(self, model: ServedModel) -> ModelQueue:
        if (queue := self._queues.get(model)) is None:
            report = self.figures_of(model).count_batch
            queue = self._queues[model] = ModelQueue(model.config, self.settings.threads, report)
        return queue

    def release(self, ticket: Ticket) -> None:
        self.admission.release(ticket)
        self._last_release = time.monotonic()
        if ticket.reserved_bytes + ticket.device_bytes > _TRIM_BYTES:
            self._large_job_ended = True

    def figures_of(self, model: ServedModel | None) -> VersionFigures:
        return self._figures.versions[(model.name, model.version) if model else ("", "")]

    def record_failure(
        self,
        failure: Failure,
        error: BaseException,
        request_id: str,
        model: ServedModel | None = None,
        seconds: float = 0,
    ) -> None:
        self.figures_of(model).count_failure(seconds, failure)
        if failure.status == 500:
            fields = {"request_id": request_id, **_outcome_fields(model, failure)}
            logger.error(
                "Request failed: %s", _shown(fields), exc_info=error, extra={"fields": fields}
            )

    def log_access(
        self,
        fields: dict[str, Any],
        start: float,
        model: ServedModel | None,
        failure: Failure | None,
    ) -> None:
        fields["milliseconds"] = round((time.monotonic() - start) * 1e3, 2)
        fields |= _outcome_fields(model, failure)
        logger.info("%s", _shown(fields), extra={"fields": fields})

    async def own_figures(self) -> Figures:
        cache, admission = self.runtime.cache_statistics(), self.admission
        self._figures.counters = Counter(
            session_cache_hits=cache["hits"], session_cache_misses=cache["misses"]
        )
        self._figures.gauges = Counter(
            requests_in_flight=len(admission.tickets),
            bytes_in_flight=admission.memory.used,
            device_bytes_in_flight=admission.device_memory.used,
            session_cache_sessions=cache["sessions"],
            session_cache_bytes=cache["bytes"],
        )
        return added([self._figures])

    async def figures(self) -> Figures:
        """Of all workers."""
        return await (self._supervisor.figures() if self._supervisor else self.own_figures())

    async def metrics(self) -> bytes:
        return await asyncio.to_thread(metrics.render, await self.figures(), not self._supervisor)

    async def _keep_house(self) -> None:
        """What a user's model took is unknown, so memory is also given back after any work."""
        trimmed = time.monotonic()
        while True:
            await asyncio.sleep(_HOUSEKEEPING_SECONDS)
            self.admission.interrupt_slow_transfers()
            now, large = time.monotonic(), self._large_job_ended or self.store.memory_was_freed
            lull = now - self._last_release > _HOUSEKEEPING_SECONDS
            if large:
                self._large_job_ended = self.store.memory_was_freed = False
                # A model, and a failed request's tensors, are parts of reference cycles.
                gc.collect()
            if large or (self._last_release > trimmed and (lull or now - trimmed > _TRIM_SECONDS)):
                trimmed = now
                await asyncio.to_thread(self.runtime.trim)


def _outcome_fields(model: ServedModel | None, failure: Failure | None) -> dict[str, str]:
    about = {"model": model.name, "version": model.version} if model else {}
    return about | ({"reason": failure.reason, "error": failure.message[:300]} if failure else {})


def _shown(fields: dict[str, Any]) -> str:
    """With callers' text quoted, so that it cannot pass for a line of its own."""
    return " ".join(f"{name}={value!r}" for name, value in fields.items())
