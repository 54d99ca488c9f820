"""Running a contraction's steps: short ones together in one graph, and long ones in tiles."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tensorserve.kernels.arrays import Array, DType, contiguous
from tensorserve.kernels.contraction.labels import Sizes, without
from tensorserve.kernels.contraction.lowering import Lowered, Port, lower
from tensorserve.kernels.contraction.number_types import narrow
from tensorserve.kernels.contraction.plan import Step
from tensorserve.kernels.contraction.tiling import Tiler, Tiling, spill_nanoseconds, temporary_bytes
from tensorserve.kernels.runtime import Graph, Runtime
from tensorserve.kernels.runtime.tiles import (
    Tile,
    even_slices,
    is_short,
    is_worth_threads,
    split,
    tile_count,
)
from tensorserve.kernels.sums import ones

_THREADED_SWAP_NANOSECONDS = 650
"""A session with threads wakes them for every matrix that it transposes."""
_SHARED_SIDE = 32
"""ONNX Runtime divides a lone product along one side of its result, never along the sum."""

Values = dict[int, Array]
"""The tensors still to be used, by slot, each with one axis for each label of its term."""


def _axes(source: str, target: str) -> tuple[int, ...]:
    return tuple(map(source.index, target))


def _threads_share(steps: Sequence[Step], sizes: Sizes, compute: DType) -> float:
    """The nanoseconds that ONNX Runtime's own threads would divide among them."""
    shared = 0.0
    for step in steps:
        layout, moves, arithmetic, _ = step.choice
        if not layout.is_matmul:
            # Its threads take only some broadcasts.
            shared += 0.6 * arithmetic
        elif max(sizes.shape(layout.product[-2:])) >= _SHARED_SIDE or layout.product[:-2]:
            shared += arithmetic
        for move in moves:
            if move.swap and compute.itemsize <= 4:
                waking = 2 * sizes[move.swap[0]] * _THREADED_SWAP_NANOSECONDS
                shared += 0.2 * sizes[move.staged] - waking
    return max(shared, 0.0)


class JoinedSteps:
    def __init__(self, lowered: Lowered, sizes: Sizes, threaded: bool) -> None:
        self._program, self._threaded = lowered.program, threaded
        self._inputs = [
            (slot, _axes(stored, staged), shape) for slot, stored, staged, shape in lowered.inputs
        ]
        self._outputs = [
            (slot, sizes.shape(staged), _axes(staged, stored) if staged != stored else None)
            for slot, stored, staged, _ in lowered.outputs
        ]

    def run(self, runtime: Runtime, values: Values) -> None:
        inputs = [
            values.pop(slot).transpose(axes).reshape(shape) for slot, axes, shape in self._inputs
        ]
        products = runtime.run(self._program, *inputs, threaded=self._threaded)
        for product, (slot, shape, axes) in zip(products, self._outputs, strict=True):
            staged = product.reshape(shape)
            values[slot] = contiguous(staged.transpose(axes)) if axes else staged


class _Piece(NamedTuple):
    lowered: Lowered
    sources: list[Tile]
    target: Tile


class TiledStep:
    """A step cut into pieces that each transpose, multiply and store their part while in cache."""

    def __init__(
        self, whole: Step, tiling: Tiling, sizes: Sizes, compute: DType, dtypes: Mapping[int, DType]
    ) -> None:
        step, self._tiled = tiling.step, "".join(tiling.parts)
        self._slot, self._shape = step.slot, sizes.shape(step.result)
        self._given = dict(zip(whole.operands, whole.terms, strict=True))
        parts_of_each = [even_slices(sizes[label], count) for label, count in tiling.parts.items()]
        cuts = [
            dict(zip(self._tiled, parts, strict=True))
            for parts in itertools.product(*parts_of_each)
        ]
        summed = without(self._tiled, step.result)
        starts = [tuple([parts[label].start for label in summed]) for parts in cuts]
        partial_sums = {start: index for index, start in enumerate(dict.fromkeys(starts))}
        self._partial_sums, self._dtype = len(partial_sums), dtypes[step.slot]
        self._total = None
        if self._partial_sums > 1:
            graph = Graph()
            weights = ones(graph, (1, self._partial_sums), compute)
            total = graph.op("MatMul", weights, graph.input(compute))
            self._total = graph.finish(narrow(graph, total, compute, self._dtype))
            self._dtype, dtypes = compute, {**dtypes, step.slot: compute}

        by_extents: dict[tuple[int, ...], Lowered] = {}
        self.pieces = []
        for parts, start in zip(cuts, starts, strict=True):
            extents = {label: part.stop - part.start for label, part in parts.items()}
            if (key := tuple(extents.values())) not in by_extents:
                by_extents[key] = lower([step], sizes.replace(extents), compute, dtypes)
            lowered = by_extents[key]
            *sources, target = (
                tuple([parts.get(label, slice(None)) for label in port.staged])
                for port in (*lowered.inputs, *lowered.outputs)
            )
            partial_sum = slice(partial_sums[start], partial_sums[start] + 1)
            self.pieces.append(_Piece(lowered, sources, (partial_sum, *target)))
        self._inputs, [output] = self.pieces[0].lowered[1:]
        self._staged_axes = _axes("?" + output.stored, "?" + output.staged)

    def run(self, runtime: Runtime, values: Values) -> None:
        operands = [self._stage(runtime, values.pop(port.slot), port) for port in self._inputs]
        out = np.empty((self._partial_sums, *self._shape), self._dtype)
        products = out.transpose(self._staged_axes)

        def run_piece(piece: _Piece) -> None:
            program, ports, [output] = piece.lowered
            inputs = [
                operand[source].reshape(port.shape)
                for operand, source, port in zip(operands, piece.sources, ports, strict=True)
            ]
            runtime.run_into(program, inputs, products[piece.target], output.shape)

        runtime.workers.for_each(run_piece, self.pieces)
        if self._total:
            [out] = runtime.run(self._total, out.reshape(self._partial_sums, -1))
        values[self._slot] = out.reshape(self._shape)

    def _stage(self, runtime: Runtime, operand: Array, port: Port) -> Array:
        """Copy once what several pieces read; each piece copies what is its alone."""
        view = operand.transpose(_axes(self._given[port.slot], port.stored))
        if without(self._tiled, port.stored) and not view.flags.c_contiguous:
            source, view = view, np.empty(view.shape, view.dtype)
            count = tile_count(0.4 * view.size, view.nbytes / 8, runtime.workers.threads)
            runtime.workers.for_each(
                lambda tile: np.copyto(view[tile], source[tile]), split(view.shape, count)
            )
        return view.transpose(_axes(port.stored, port.staged))


Stage = JoinedSteps | TiledStep


def _tiling(tiler: Tiler) -> Tiling | None:
    """None where the step ends sooner whole."""
    step, threads = tiler.step, tiler.threads
    shared = _threads_share([step], tiler.sizes, tiler.compute)
    spill = spill_nanoseconds(temporary_bytes(*tiler[:4]))
    whole = shared, step.choice.nanoseconds - shared + spill / 2
    if is_short(*whole, threads):
        return None
    tiling = tiler.best()
    # The pieces may copy and pack again what the whole would do once.
    fits = tiler.estimate({}).excess <= 1
    if not tiling.parts or (fits and is_short(*whole, threads, tiling.nanoseconds)):
        return None
    return tiling


def schedule(
    steps: Sequence[Step],
    sizes: Sizes,
    compute: DType,
    dtypes: Mapping[int, DType],
    threads: int | None,
) -> list[Stage]:
    """With `threads` of None every step stays whole."""
    stages: list[Stage] = []
    joined: list[Step] = []

    def close() -> None:
        if joined:
            threaded = is_worth_threads(_threads_share(joined, sizes, compute), threads or 1)
            stages.append(JoinedSteps(lower(joined, sizes, compute, dtypes), sizes, threaded))
            joined.clear()

    for step in steps:
        if threads and (tiling := _tiling(Tiler(step, sizes, compute, dtypes, threads))):
            close()
            stages.append(TiledStep(step, tiling, sizes, compute, dtypes))
            continue
        copied = {
            step.operands[factor.operand] for factor, move in step.choice.loads if move.copies
        }
        if any(earlier.slot in copied for earlier in joined):
            close()
        joined.append(step)
    close()
    return stages
