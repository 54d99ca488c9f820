"""One worker's state: its models, its queues, and where it is in its life."""

import asyncio
import logging
import time

from tensorserve.codecs.json_document import release_parser
from tensorserve.errors import BusyError
from tensorserve.kernels.runtime import get_runtime
from tensorserve.metrics import Metrics
from tensorserve.models.repository.catalog import BUILT_IN, Repository
from tensorserve.models.repository.served import ServedModel
from tensorserve.scheduling.admission import Admission
from tensorserve.scheduling.batching import Batcher
from tensorserve.scheduling.lanes import LONG_WORK, SHORT_WORK, Lane
from tensorserve.settings import Settings

logger = logging.getLogger("tensorserve")

_SAMPLE_SECONDS = 1
_DRAIN_POLL_SECONDS = 0.02
_TRIM_BYTES = 64 * 2**20


class Service:
    def __init__(self, settings: Settings, replicated: bool) -> None:
        self.replicated = replicated
        """Whether other processes answer at the same address."""
        self.settings = settings
        self.repository = Repository(settings.model_repository)
        self.admission = Admission(settings)
        self.metrics = Metrics()
        self.short_lane = Lane("short", max(2, settings.threads))
        self.medium_lane = Lane("medium", max(2, settings.threads // 2))
        self.long_lane = Lane("long", max(2, settings.threads // 4))
        self.batcher = Batcher(self.lane_for)
        self.loaded = asyncio.Event()
        self.draining = False
        self._large_job_ended = False

    @property
    def ready(self) -> bool:
        return self.loaded.is_set() and not self.draining and self.repository.healthy

    def lane_for(self, work: float) -> Lane:
        if work < SHORT_WORK:
            return self.short_lane
        return self.medium_lane if work < LONG_WORK else self.long_lane

    async def model(self, name: str, version: str | None = None) -> ServedModel:
        """A request that arrives during the start waits for the models to load."""
        if name not in BUILT_IN:
            await self.loaded.wait()
        return self.repository.get(name, version)

    def note_memory_used(self, size: int) -> None:
        self._large_job_ended |= size > _TRIM_BYTES

    def sample_metrics(self) -> None:
        self.metrics.sample(len(self.admission.tickets), self.admission.reserved_bytes)

    async def load(self) -> None:
        await asyncio.to_thread(self.repository.load_all)
        self.loaded.set()
        logger.info("Ready" if self.ready else "Not ready: a model failed to load")

    async def keep_house(self) -> None:
        while True:
            self.admission.interrupt_slow_transfers()
            self.sample_metrics()
            release_parser()
            if self._large_job_ended:
                self._large_job_ended = False
                await asyncio.to_thread(get_runtime().trim)
            await asyncio.sleep(_SAMPLE_SECONDS)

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
