"""Threads for work that is too long for the event loop."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, cast

from tensorserve.kernels.cancellation import Cancellation, current_cancellation
from tensorserve.kernels.inference_mode import inference_mode
from tensorserve.scheduling.admission import Ticket

T = TypeVar("T")

SHORT_WORK = 1e9
"""About a hundredth of a second."""
LONG_WORK = 1e10
"""Jobs below, between and above these have separate lanes, so none waits for a far longer one."""


def run_as_request(function: Callable[[], T], cancellation: Cancellation) -> T:
    token = current_cancellation.set(cancellation)
    try:
        with inference_mode():
            return function()
    finally:
        current_cancellation.reset(token)


class Lane:
    def __init__(self, name: str, threads: int) -> None:
        self.pool = ThreadPoolExecutor(threads, f"tensorserve-{name}")

    async def run(self, function: Callable[[], T], ticket: Ticket) -> T:
        queued = time.perf_counter()

        def work() -> T:
            ticket.queue_seconds += time.perf_counter() - queued
            return run_as_request(function, ticket.cancellation)

        submitted = self.pool.submit(work)
        future = asyncio.wrap_future(submitted)
        await ticket.wait_for(cast("asyncio.Future[object]", future), submitted.cancel)
        return future.result()
