"""Threads for work of a known length that is too long for the event loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tensorserve.dataplane.ticket import Ticket
from tensorserve.kernels.budget import current_budget
from tensorserve.kernels.cancellation import Cancellation, current_cancellation
from tensorserve.kernels.inference_mode import inference_mode

T = TypeVar("T")

SHORT_WORK = 1e9
"""About a hundredth of a second."""
LONG_WORK = 1e10
"""Jobs below, between and above these have separate lanes, so none waits for a far longer one."""
_INFERENCE_MODE = inference_mode()


def run_as_request(
    function: Callable[[], T],
    cancellation: Cancellation,
    claim: Callable[[int], object] | None = None,
) -> T:
    """`claim` hears of memory that the work turns out to need."""
    cancelling, claiming = current_cancellation.set(cancellation), current_budget.set(claim)
    try:
        with _INFERENCE_MODE:
            return function()
    finally:
        current_cancellation.reset(cancelling)
        current_budget.reset(claiming)


class Lanes:
    def __init__(self, threads: int) -> None:
        self._short, self._medium, self._long = (
            ThreadPoolExecutor(max(2, threads // share), f"tensorserve-{name}")
            for name, share in (("short", 1), ("medium", 2), ("long", 4))
        )

    async def run(self, work: float, function: Callable[[], T], ticket: Ticket) -> T:
        lane = (
            self._short if work < SHORT_WORK else self._medium if work < LONG_WORK else self._long
        )
        submitted = lane.submit(function)
        return await ticket.wait_for(asyncio.wrap_future(submitted), submitted.cancel)
