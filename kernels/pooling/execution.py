"""Running a pooling, whole or in tiles."""

import itertools
import math
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from tensorserve.kernels.arrays import Array, Shape
from tensorserve.kernels.pooling.geometry import Axis
from tensorserve.kernels.pooling.lowering import Lowered, fastest_program, lower
from tensorserve.kernels.pooling.strategy import Volume, fastest_strategy, plain_strategy
from tensorserve.kernels.runtime import costs, get_runtime
from tensorserve.kernels.runtime.tiles import (
    Tile,
    even_slices,
    is_short,
    is_worth_threads,
    tile_count,
)

_CACHED_ELEMENTS = 2**26
"""The pieces of a larger volume are too many to keep, and cost little beside its pooling."""


class _Piece(NamedTuple):
    source: Tile
    target: Tile
    volume: Volume


def _cut(volume: Volume, threads: int, nanoseconds: float, temporary: float) -> list[_Piece]:
    """Cut across planes, then depth, then height, as far as needed to stay in cache."""
    # A short stretch of a long axis has faster lowerings than the whole, so slow work is cut too.
    wanted = tile_count(nanoseconds, max(temporary, volume.inputs / 4, nanoseconds), threads)
    if volume.planes >= wanted and (volume.planes % wanted == 0 or volume.planes >= 3 * threads):
        stacks, wanted = even_slices(volume.planes, wanted), 1
    else:
        stacks = even_slices(volume.planes, volume.planes)
        wanted = -(-wanted // volume.planes)
        wanted += -wanted % (threads // math.gcd(threads, volume.planes))

    parts: list[list[tuple[slice, slice, Axis]]] = []
    for axis in volume.axes:
        # Neighbouring tiles both read the overlap of their windows, so keep it a small share.
        most = max(1, axis.windows * axis.stride // max(axis.stride, axis.kernel - axis.stride))
        runs = even_slices(axis.windows, min(wanted, most))
        # Dropping an uncut axis's unused end would take a copy of the tile.
        whole = [(runs[0], slice(None), axis)]
        parts.append([(run, *axis.part(run)) for run in runs] if len(runs) > 1 else whole)
        wanted = wanted // len(runs) if wanted >= 4 * len(runs) or len(runs) == 1 else 1
    return [
        _Piece(
            (stack, *(source for _, source, _ in part)),
            (stack, *(target for target, _, _ in part)),
            Volume(stack.stop - stack.start, tuple(axis for _, _, axis in part), *volume[2:]),
        )
        for stack in stacks
        for part in itertools.product(*parts)
    ]


_cut_small = lru_cache(maxsize=128)(_cut)


def _has_nan(array: Array) -> bool:
    if array.itemsize > 2:
        return math.isnan(array.max())
    # NumPy has no vector loop for float16. A NaN's bits exceed those of its sign's infinity.
    return bool(array.view(np.int16).max() > 0x7C00 or array.view(np.uint16).max() > 0xFC00)


class _Route(NamedTuple):
    whole: Lowered | None
    """None where tiles are faster."""
    threaded: bool = False
    nanoseconds: float = 0
    temporary_bytes: float = 0


class Pooling:
    """Everything about a pooling that does not depend on the input's values."""

    def __init__(self, volume: Volume, shape: Shape, threads: int | None) -> None:
        """`shape` is the result's. With `threads` of None the volume stays whole."""
        self._volume, self._shape, self._threads = volume, shape, threads

    @cached_property
    def _route(self) -> _Route:
        # Not made before a run, since a volume that is over a limit may have endless windows.
        volume, threads = self._volume, self._threads
        if threads is None:
            return _Route(lower(volume, plain_strategy(volume)))
        strategy = fastest_strategy(volume, contained=False)
        casts = volume.dtype != volume.sum_dtype
        time = strategy.nanoseconds + 0.15 * (volume.inputs + volume.outputs) * casts
        elements = (0.4 * volume.inputs + 0.7 * volume.outputs) * (bool(strategy.sums) + casts)
        temporary = elements * volume.sum_dtype.itemsize
        # ONNX Runtime shares out its pooling by planes, and leaves slices to one thread.
        shared = (0.75 if strategy.sums else 1) if volume.planes > 1 else 0.5 * bool(strategy.sums)
        in_cache = temporary <= 4 * costs.TILE_BYTES
        if in_cache and is_short(time * shared, time * (1 - shared), threads):
            return _Route(lower(volume, strategy), is_worth_threads(time * shared, threads))
        return _Route(None, False, time, temporary)

    def run(self, x: Array) -> Array:
        if not x.size:
            return np.zeros(self._shape, x.dtype)
        lowered, threaded, _, _ = self._route
        if lowered is None:
            return self._run_in_tiles(x).reshape(self._shape)
        runtime = get_runtime()
        [out] = runtime.run(lowered.program, x.reshape(lowered.input_shape), threaded=threaded)
        if lowered.spreads and _has_nan(out):
            lowered = fastest_program(self._volume, True)
            [out] = runtime.run(lowered.program, x.reshape(lowered.input_shape), threaded=threaded)
        return out.reshape(self._shape)

    def _run_in_tiles(self, x: Array) -> Array:
        runtime, volume = get_runtime(), self._volume
        source = x.reshape(volume.planes, *x.shape[-3:])
        out = np.empty((volume.planes, *self._shape[-3:]), x.dtype)

        def pool_piece(piece: _Piece) -> None:
            tile, into = source[piece.source], out[piece.target]
            if not tile.size:
                into[...] = 0
                return
            for contained in (False, True):
                program, given, made, spreads = fastest_program(piece.volume, contained)
                runtime.run_into(program, [tile.reshape(given)], into, made)
                if not (spreads and _has_nan(into)):
                    return

        cut = _cut_small if x.size + out.size < _CACHED_ELEMENTS else _cut
        runtime.workers.for_each(pool_piece, cut(volume, self._threads or 1, *self._route[2:]))
        return out
