"""Whether to cut a job into tiles, and where."""

import itertools
import math
from enum import Enum, auto
from typing import NamedTuple

from tensorserve.kernels.arrays import Shape
from tensorserve.kernels.runtime import costs

Tile = tuple[slice, ...]


class Run(Enum):
    WHOLE = auto()
    """One run, on the calling thread."""
    THREADED = auto()
    """One run, which ONNX Runtime shares among its threads."""
    TILED = auto()
    """Many runs, which our workers share."""


class Effort(NamedTuple):
    """What a job takes as one run, in nanoseconds of one core."""

    shared: float
    """The part that ONNX Runtime's threads would divide among them."""
    serial: float = 0
    fits: bool = True
    """False where the job must be cut, as when its temporaries would outgrow the cache."""


def choose_run(effort: Effort, threads: int, tiled_nanoseconds: float | None = None) -> Run:
    """The way in which a job ends soonest on the CPU.

    ONNX Runtime's threads wake faster than ours, but take only the shared part. Unless their time
    is given, the tiles are taken to share all of the work evenly.
    """
    shared, serial, fits = effort
    whole = shared / min(threads, costs.SHORT_JOB_THREADS) + serial
    tiled = (tiled_nanoseconds or (shared + serial) / threads) + costs.PARALLEL_NANOSECONDS
    if fits and whole <= tiled and whole < costs.LONGEST_WHOLE_RUN * costs.PARALLEL_NANOSECONDS:
        return whole_run(shared, threads)
    return Run.TILED


def whole_run(shared_nanoseconds: float, threads: int) -> Run:
    """For a job that is not to be cut."""
    waking = costs.THREADED_RUN_SHARE * costs.PARALLEL_NANOSECONDS
    return Run.THREADED if threads > 1 and shared_nanoseconds > waking else Run.WHOLE


def tile_count(nanoseconds: float, streamed_bytes: float, threads: int) -> int:
    """Enough tiles to stay in cache and to keep busy the threads that the work can pay for."""
    useful = max(1, min(threads, int(nanoseconds / costs.PARALLEL_NANOSECONDS)))
    return useful * max(1, round(streamed_bytes / costs.TILE_BYTES / useful))


def even_slices(length: int, count: int) -> list[slice]:
    count = max(1, min(count, length))
    return [slice(length * i // count, length * (i + 1) // count) for i in range(count)]


def split(shape: Shape, count: int) -> list[Tile]:
    """Cut an array's leading axes into about `count` contiguous tiles of nearly equal size."""
    if count <= 1 or not shape:
        return [()]
    length, rest = shape[0], shape[1:]
    if not rest or (length >= count and -length % count <= length * costs.UNEVEN_SHARE):
        return [(part,) for part in even_slices(length, count)]
    if length >= max(count, costs.SHORT_AXIS):
        return [(part,) for part in even_slices(length, length)]
    # A short axis cannot be shared evenly, so each of its entries is cut further.
    each = (
        count // math.gcd(length, count) if count < costs.SHORT_AXIS else math.ceil(count / length)
    )
    parts = itertools.product(even_slices(length, length), split(rest, each))
    return [(part, *tile) for part, tile in parts]
