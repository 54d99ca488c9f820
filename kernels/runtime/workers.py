"""One pool of compute threads for all sessions."""

import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextvars import copy_context
from typing import TypeVar

from tensorserve.kernels.arrays import Shape
from tensorserve.kernels.cancellation import current_cancellation

T = TypeVar("T")
Tile = tuple[slice, ...]

TILE_BYTES = 1024 * 1024
"""Small enough to stay in cache, large enough for the Python between tiles not to count."""
PARALLEL_NANOSECONDS = 200_000
"""What it costs to hand tiles to a sleeping thread and to collect them."""
SHORT_JOB_THREADS = 4


class Workers:
    def __init__(self, threads: int) -> None:
        self.threads = threads
        # The calling thread works too.
        self._pool = ThreadPoolExecutor(max(threads - 1, 1), "tensorserve-compute")

    def for_each(self, function: Callable[[T], object], items: Sequence[T]) -> None:
        """Call `function` on every item, until one fails.

        Items start in order and none is skipped, so one may wait for the result of an earlier one.
        """
        cancellation = current_cancellation.get()
        positions = itertools.count()
        failed = False

        def drain() -> None:
            nonlocal failed
            try:
                while not failed and (position := next(positions)) < len(items):
                    function(items[position])
                    cancellation.check()
            except BaseException:
                failed = True
                raise

        if len(items) < 2 or self.threads == 1:
            drain()
            return
        helpers = [
            self._pool.submit(copy_context().run, drain)
            for _ in range(min(self.threads, len(items)) - 1)
        ]
        try:
            drain()
        except BaseException:
            wait([helper for helper in helpers if not helper.cancel()])
            raise
        # A helper still queued behind another call's work is no longer needed.
        for helper in helpers:
            if not helper.cancel():
                helper.result()


def tile_count(nanoseconds: float, streamed_bytes: float, threads: int) -> int:
    """Enough tiles to stay in cache and to keep busy the threads that the work can pay for."""
    useful = max(1, min(threads, int(nanoseconds / PARALLEL_NANOSECONDS)))
    return useful * max(1, round(streamed_bytes / TILE_BYTES / useful))


def is_short(shared: float, serial: float, threads: int) -> bool:
    """Whether a job ends sooner whole than in tiles. Both times are in nanoseconds.

    ONNX Runtime's threads wake faster than ours, but take only the `shared` part.
    """
    whole = shared / min(threads, SHORT_JOB_THREADS) + serial
    tiled = (shared + serial) / threads + PARALLEL_NANOSECONDS
    return whole <= tiled and whole < 20 * PARALLEL_NANOSECONDS


def is_worth_threads(nanoseconds: float, threads: int) -> bool:
    return threads > 1 and nanoseconds > PARALLEL_NANOSECONDS / 5


def even_slices(length: int, count: int) -> list[slice]:
    count = max(1, min(count, length))
    return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]


def split(shape: Shape, count: int) -> list[Tile]:
    """Cut an array's leading axes into about `count` contiguous tiles of nearly equal size."""
    if count <= 1 or not shape:
        return [()]
    length, rest = shape[0], shape[1:]
    if not rest or (length >= count and -length % count <= length // 4):
        return [(part,) for part in even_slices(length, count)]
    if length >= max(count, 4):
        return [(part,) for part in even_slices(length, length)]
    # A short axis cannot be shared evenly, so each of its entries is cut further.
    each = count // math.gcd(length, count) if count < 4 else math.ceil(count / length)
    parts = itertools.product(even_slices(length, length), split(rest, each))
    return [(part, *tile) for part, tile in parts]
