"""Memory that work finds it needs only while it runs."""

from collections.abc import Callable
from contextvars import ContextVar

current_budget: ContextVar[Callable[[int], object] | None] = ContextVar("budget", default=None)


def claim_memory(total_bytes: int) -> None:
    """Tell the server, if there is one, how much the work is about to hold in all.

    This raises where the server cannot spare what is beyond the job's planned cost.
    """
    if claim := current_budget.get():
        claim(total_bytes)
