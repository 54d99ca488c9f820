"""One pool of compute threads for all sessions."""

import itertools
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from contextvars import Context, copy_context
from queue import SimpleQueue
from typing import TypeAlias, TypeVar

from tensorserve.kernels.arrays import Shape
from tensorserve.kernels.cancellation import current_cancellation

T = TypeVar("T")
Tile = tuple[slice, ...]

TILE_BYTES = 1024 * 1024
"""Small enough to stay in cache, large enough for the Python between tiles not to count."""
PARALLEL_NANOSECONDS = 130_000
"""What it costs to hand tiles to a sleeping thread and to collect them."""
PIECE_NANOSECONDS = 70_000
"""The Python around one tile's run, during which other threads may have to wait for the GIL."""
SHORT_JOB_THREADS = 4


_Request: TypeAlias = "tuple[threading.Lock, Context, Callable[[], None]]"


def _help(requests: "SimpleQueue[_Request | None]") -> None:
    while request := requests.get():
        claim, context, work = request
        if claim.acquire(blocking=False):
            context.run(work)
            claim.release()
        # An idle thread must not keep the last call's tensors alive.
        del request, context, work


def _dismiss(requests: "SimpleQueue[_Request | None]", helpers: int) -> None:
    for _ in range(helpers):
        requests.put(None)


class Workers:
    """Bare locks and a queue hand work over in half the time that an executor's futures take."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._requests: SimpleQueue[_Request | None] = SimpleQueue()
        # The calling thread works too.
        for _ in range(threads - 1):
            threading.Thread(
                target=_help, args=[self._requests], name="tensorserve-compute", daemon=True
            ).start()
        weakref.finalize(self, _dismiss, self._requests, threads - 1)

    def for_each(self, function: Callable[[T], object], items: Sequence[T]) -> None:
        """Call `function` on every item, until one fails.

        Items start in order and none is skipped, so one may wait for the result of an earlier one.
        """
        cancellation = current_cancellation.get()
        positions = itertools.count()
        failures: list[BaseException] = []

        def drain() -> None:
            try:
                while not failures and (position := next(positions)) < len(items):
                    function(items[position])
                    cancellation.check()
            except BaseException as failure:
                failures.append(failure)

        claims = [threading.Lock() for _ in range(min(self.threads, len(items)) - 1)]
        for claim in claims:
            self._requests.put((claim, copy_context(), drain))
        drain()
        # This waits for a helper that has begun, and keeps one that is still queued from starting.
        for claim in claims:
            claim.acquire()
        try:
            if failures:
                raise failures[0]
        finally:
            # A request that is still queued holds `drain`, and through it the call's tensors.
            failures.clear()
            function = id


def tile_count(nanoseconds: float, streamed_bytes: float, threads: int) -> int:
    """Enough tiles to stay in cache and to keep busy the threads that the work can pay for."""
    useful = max(1, min(threads, int(nanoseconds / PARALLEL_NANOSECONDS)))
    return useful * max(1, round(streamed_bytes / TILE_BYTES / useful))


def is_short(shared: float, serial: float, threads: int, tiled: float | None = None) -> bool:
    """Whether a job ends sooner whole than in tiles. Times are in nanoseconds.

    ONNX Runtime's threads wake faster than ours, but take only the `shared` part. Unless
    their time is given, the tiles are taken to share all of the work evenly.
    """
    whole = shared / min(threads, SHORT_JOB_THREADS) + serial
    tiled = tiled or (shared + serial) / threads
    return whole <= tiled + PARALLEL_NANOSECONDS and whole < 30 * PARALLEL_NANOSECONDS


def is_worth_threads(nanoseconds: float, threads: int) -> bool:
    return threads > 1 and nanoseconds > PARALLEL_NANOSECONDS / 4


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
