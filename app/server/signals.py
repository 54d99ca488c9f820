"""Signals, as events on the loop."""

import asyncio
import logging
import multiprocessing
import os
import signal
from collections.abc import Awaitable, Callable

logger = logging.getLogger("tensorserve")


def stop_event(interruptible: bool = True) -> asyncio.Event:
    """Set by SIGTERM, and if `interruptible` by SIGINT, a second of which ends the process."""
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()

    def on_signal(number: int, frame: object) -> None:
        if number == signal.SIGINT and stopping.is_set():
            for child in multiprocessing.active_children():
                child.kill()
            os._exit(128 + number)
        if not loop.is_closed():
            loop.call_soon_threadsafe(stopping.set)

    signal.signal(signal.SIGTERM, on_signal)
    if interruptible:
        signal.signal(signal.SIGINT, on_signal)
    return stopping


async def reload_on_hangup(reload: Callable[[], Awaitable[None]]) -> None:
    """Signals that come during a reload cause one more."""
    hung_up = asyncio.Event()
    if hasattr(signal, "SIGHUP"):
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hung_up.set)
    while await hung_up.wait():
        hung_up.clear()
        try:
            await reload()
        except OSError as error:
            logger.error("Cannot reload the repository: %s", error)
