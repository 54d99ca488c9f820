"""Running a pooling: whole or in tiles."""

import math
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from tensorserve.kernels.arrays import Array, Shape
from tensorserve.kernels.operation import WORK_PER_ELEMENT, Cost
from tensorserve.kernels.pooling.lowering import Lowered, lower
from tensorserve.kernels.pooling.pieces import Piece, cut, oversized_piece
from tensorserve.kernels.pooling.reductions.native import MaxPool
from tensorserve.kernels.pooling.strategy import Strategy, cpu_strategy, gpu_strategy
from tensorserve.kernels.pooling.volume import Volume
from tensorserve.kernels.runtime import Runtime, Target, costs
from tensorserve.kernels.runtime.costs import pooling as tuned
from tensorserve.kernels.runtime.tiles import Effort, Run, choose_run, tile_count

_CACHED_ELEMENTS = 2**26
"""The pieces of a larger volume are too many to keep, and cost little beside its pooling."""
_CACHED_CONSTANT_BYTES = 2**20
"""Indices and divisors grow with an axis, and plans must not hold as much as an input."""
_LIVE_COPIES = 4
"""About how many tensors of its input's size a graph holds at once, besides doubled runs."""


def _has_nan(array: Array) -> bool:
    if array.itemsize > 2:
        return math.isnan(array.max())
    # NumPy has no vector loop for float16. A NaN's bits exceed those of its sign's infinity.
    return bool(array.view(np.int16).max() > 0x7C00 or array.view(np.uint16).max() > 0xFC00)


def _spoils_extremes(x: Array, mode: str) -> bool:
    """Whether it holds a NaN, or the infinity that no element beats."""
    if x.itemsize > 2:
        return not math.isfinite(x.min() if mode == "max" else x.max())
    return bool(x.view(np.int16).max() >= 0x7C00 or x.view(np.uint16).max() >= 0xFC00)


def _is_light(volume: Volume) -> bool:
    """Whether its programs may be kept. Only a long axis with uneven windows makes them heavy."""
    return all(
        16 * max(axis.length, axis.windows) <= _CACHED_CONSTANT_BYTES or axis.is_even
        for axis in volume.axes
    )


def _cpu_program(volume: Volume, finite: bool) -> Lowered:
    return lower(volume, cpu_strategy(volume, finite))


_kept_cpu_program = lru_cache(maxsize=128)(_cpu_program)
_kept_cut = lru_cache(maxsize=128)(cut)


def _guarded(volume: Volume, x: Array, quick: Lowered, run: Callable[[Lowered], Array]) -> Array:
    """Pool by the program that is right for finite input, unless this input defeats it."""
    mode = volume.arithmetic.mode
    if not quick.needs_finite:
        return run(quick)
    if mode == "mean":
        if not _has_nan(out := run(quick)):
            return out
    elif not _spoils_extremes(x, mode):
        return run(quick)
    return run((_kept_cpu_program if _is_light(volume) else _cpu_program)(volume, False))


def _effort(volume: Volume, strategy: Strategy) -> tuple[Effort, float]:
    """Of one run on the CPU, and the bytes that it makes and discards."""
    how, inputs, outputs = volume.arithmetic, volume.inputs, volume.outputs
    cast = inputs * (how.given != how.working) + outputs * (how.result != how.working)
    time = strategy.nanoseconds + tuned.CAST_ELEMENT * cast
    has_steps = any(not isinstance(each, MaxPool) for each in strategy.reductions)
    elements = tuned.TEMPORARY_INPUT_SHARE * inputs + tuned.TEMPORARY_OUTPUT_SHARE * outputs
    temporary = elements * (has_steps + bool(cast) + (how.mode == "min")) * how.working.itemsize
    # ONNX Runtime shares work out by planes.
    shared = (tuned.THREADED_SHARE if has_steps else 1) * (volume.planes > 1)
    scanned = how.mode != "mean" and how.given.kind == "f" and strategy.needs_finite
    serial = time * (1 - shared) + scanned * inputs * how.given.itemsize * tuned.SCANNED_BYTE
    fits = temporary <= tuned.RUN_TILES * costs.TILE_BYTES
    return Effort(time * shared, serial, fits), temporary


def _peak_bytes(volume: Volume, elements: int) -> int:
    """The most that a graph holds between its input and output, given its largest tensor."""
    doublings = max([axis.kernel for axis in volume.axes]).bit_length()
    return elements * volume.arithmetic.working.itemsize * (_LIVE_COPIES + doublings)


def _largest(volume: Volume) -> int:
    """The most elements of any tensor in one graph for the whole volume."""
    padded = [max(axis.span, axis.length, axis.windows) for axis in volume.axes]
    return volume.planes * math.prod(padded)


def _cost(volume: Volume, shape: Shape, target: Target) -> Cost:
    how, inputs, outputs = volume.arithmetic, volume.inputs, volume.outputs
    work, result_bytes = WORK_PER_ELEMENT * (inputs + outputs), outputs * how.result.itemsize
    if not inputs:
        # An empty result's other axes still have to fit NumPy's index type.
        extent = math.prod(filter(None, shape)) * how.result.itemsize
        return Cost(work, extent if extent >= 2**63 else result_bytes)
    if not target.tiled:
        held = inputs * how.given.itemsize + _peak_bytes(volume, _largest(volume)) + result_bytes
        return Cost(work, result_bytes, device_bytes=held)
    if piece := oversized_piece(volume):
        return Cost(work, result_bytes, min(target.threads, outputs) * _peak_bytes(volume, piece))
    return Cost(work, result_bytes)


class _Route(NamedTuple):
    whole: Lowered | None
    """None where tiles are faster."""
    threaded: bool = False
    tiles: int = 1


class Pooling:
    """Everything about a pooling that does not depend on the input's values."""

    def __init__(self, volume: Volume, shape: Shape, target: Target) -> None:
        """`shape` is the result's."""
        self._volume, self._shape, self._target = volume, shape, target
        self.cost = _cost(volume, shape, target)
        self.outgrows_device = not target.tiled and _largest(volume) > target.max_elements

    def _choose_route(self) -> _Route:
        volume, threads = self._volume, self._target.threads
        if not self._target.tiled:
            return _Route(lower(volume, gpu_strategy(volume)))
        strategy = cpu_strategy(volume, finite=True)
        effort, temporary = _effort(volume, strategy)
        if (run := choose_run(effort, threads)) is not Run.TILED:
            return _Route(lower(volume, strategy), run is Run.THREADED)
        time = effort.shared + effort.serial
        room = max(1, min(tuned.RUN_TILES, tuned.ALL_RUNS_TILES / threads))
        # Large tiles spend less in Python, but a short stretch of a long axis may have a faster
        # lowering. For that reason slow work is cut too.
        few, many = (tile_count(time, max(temporary / n, time), threads) for n in (room, 1))
        if few == many or self._time_in_tiles(few) * tuned.SPILLING < self._time_in_tiles(many):
            return _Route(None, tiles=few)
        return _Route(None, tiles=many)

    def _time_in_tiles(self, count: int) -> float:
        pieces = cut(self._volume, count, self._target.threads)
        typical = pieces[len(pieces) // 2].volume
        each = cpu_strategy(typical, finite=True).nanoseconds if typical.inputs else 0
        return each * self._volume.outputs / typical.outputs + len(pieces) * costs.PIECE_NANOSECONDS

    @cached_property
    def _kept_route(self) -> _Route | None:
        # Not made before a run, since a volume that is over a limit may have endless windows.
        return self._choose_route() if _is_light(self._volume) else None

    def run(self, x: Array, runtime: Runtime) -> Array:
        if not x.size:
            return np.zeros(self._shape, self._volume.arithmetic.result)
        whole, threaded, tiles = self._kept_route or self._choose_route()
        if whole is None:
            return self._run_in_tiles(x, runtime, tiles).reshape(self._shape)

        def run(lowered: Lowered) -> Array:
            given = x.reshape(lowered.input_shape)
            return runtime.run(lowered.program, given, threaded=threaded)[0]

        out = _guarded(self._volume, x, whole, run) if whole.needs_finite else run(whole)
        return out.reshape(self._shape)

    def _run_in_tiles(self, x: Array, runtime: Runtime, count: int) -> Array:
        volume = self._volume
        source = x.reshape(volume.input_shape)
        out = np.empty(volume.output_shape, volume.arithmetic.result)
        kept = _is_light(volume)

        def pool_piece(piece: Piece) -> None:
            tile, into = source[piece.source].reshape(-1), out[piece.target]
            if not tile.size:
                into[...] = 0
                return

            def run(lowered: Lowered) -> Array:
                given = [tile.reshape(lowered.input_shape)]
                runtime.run_into(lowered.program, given, into, lowered.output_shape)
                return into

            program = _kept_cpu_program if kept or _is_light(piece.volume) else _cpu_program
            _guarded(piece.volume, tile, program(piece.volume, True), run)

        cutter = _kept_cut if x.size + out.size < _CACHED_ELEMENTS else cut
        runtime.workers.for_each(pool_piece, cutter(volume, count, self._target.threads))
        return out
