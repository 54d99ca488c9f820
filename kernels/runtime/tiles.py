"""Whether to cut a job into tiles, and where."""

import itertools
import math

from tensorserve.kernels.arrays import Shape
from tensorserve.kernels.runtime import costs

Tile = tuple[slice, ...]


def tile_count(nanoseconds: float, streamed_bytes: float, threads: int) -> int:
    """Enough tiles to stay in cache and to keep busy the threads that the work can pay for."""
    useful = max(1, min(threads, int(nanoseconds / costs.PARALLEL_NANOSECONDS)))
    return useful * max(1, round(streamed_bytes / costs.TILE_BYTES / useful))


def is_short(shared: float, serial: float, threads: int, tiled: float | None = None) -> bool:
    """Whether a job ends sooner whole than in tiles. Times are in nanoseconds.

    ONNX Runtime's threads wake faster than ours, but take only the `shared` part. Unless
    their time is given, the tiles are taken to share all of the work evenly.
    """
    whole = shared / min(threads, costs.SHORT_JOB_THREADS) + serial
    tiled = tiled or (shared + serial) / threads
    return whole <= tiled + costs.PARALLEL_NANOSECONDS and whole < 30 * costs.PARALLEL_NANOSECONDS


def is_worth_threads(nanoseconds: float, threads: int) -> bool:
    return threads > 1 and nanoseconds > costs.PARALLEL_NANOSECONDS / 4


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
