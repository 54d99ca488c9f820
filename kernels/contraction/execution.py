"""Running a contraction's steps: short ones together in one graph, and long ones in tiles."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorserve.kernels.arrays import Array, DType
from tensorserve.kernels.cancellation import check_cancelled
from tensorserve.kernels.contraction.cuts import (
    Cut,
    CutSearch,
    label_parts,
    spill_nanoseconds,
    temporary_bytes,
)
from tensorserve.kernels.contraction.labels import without
from tensorserve.kernels.contraction.lowering import Lowered, Port, lower
from tensorserve.kernels.contraction.moves import copy_into, packed
from tensorserve.kernels.contraction.number_types import narrow
from tensorserve.kernels.contraction.plan import ONES, Context, PairStep
from tensorserve.kernels.runtime import Graph, Program, Runtime
from tensorserve.kernels.runtime.costs import contraction as tuning
from tensorserve.kernels.runtime.tiles import (
    Effort,
    Run,
    Tile,
    choose_run,
    split,
    tile_count,
    whole_run,
)
from tensorserve.kernels.sums import sum_middle

Values = dict[int, Array]
"""The tensors still to be used, by slot, each with one axis for each label of its term."""


def _axes(source: str, target: str) -> tuple[int, ...]:
    return tuple(map(source.index, target))


def _shared_nanoseconds(steps: Sequence[PairStep], context: Context) -> float:
    """What ONNX Runtime's own threads would divide among them."""
    shared, sizes = 0.0, context.sizes
    for step in steps:
        choice, product = step.choice, step.choice.arrangement.product
        if not choice.arrangement.is_matmul:
            share = 1 if ONES in step.operands else tuning.SHARED_BROADCAST
            shared += share * choice.arithmetic_nanoseconds
        elif product[:-2] or max(sizes.shape(product)) >= tuning.SHARED_SIDE:
            shared += choice.arithmetic_nanoseconds
        for move in choice.moves:
            if move.matrices and context.compute.itemsize <= 4:
                waking = 2 * move.matrices * tuning.THREADED_SWAP_MATRIX
                shared += tuning.SHARED_SWAP * sizes[move.staged] - waking
    return max(shared, 0.0)


class JoinedSteps:
    """Steps that run as one graph."""

    def __init__(self, steps: Sequence[PairStep], context: Context) -> None:
        lowered = lower(steps, context)
        run = whole_run(_shared_nanoseconds(steps, context), context.target.threads)
        self._program, self._threaded = lowered.program, run is Run.THREADED
        self._inputs = [
            (port.slot, _axes(port.stored, port.staged), port.shape) for port in lowered.inputs
        ]
        self._outputs = [
            (
                port.slot,
                context.sizes.shape(port.staged),
                _axes(port.staged, port.stored) if port.staged != port.stored else None,
            )
            for port in lowered.outputs
        ]

    def run(self, runtime: Runtime, values: Values) -> None:
        inputs = [
            packed(values.pop(slot).transpose(axes)).reshape(shape) for slot, axes, shape in self._inputs
        ]
        products = runtime.run(self._program, *inputs, threaded=self._threaded)
        for product, (slot, shape, axes) in zip(products, self._outputs, strict=True):
            staged = product.reshape(shape)
            values[slot] = packed(staged.transpose(axes)) if axes else staged


class _Piece(NamedTuple):
    lowered: Lowered
    sources: list[Tile]
    target: Tile
    """In the partial sums, which are stacked."""


def _pieces(step: PairStep, parts: dict[str, list[slice]], context: Context) -> list[_Piece]:
    summed = without("".join(parts), step.result)
    by_lengths: dict[tuple[int, ...], Lowered] = {}
    by_starts: dict[tuple[int, ...], int] = {}
    pieces = []
    for combination in itertools.product(*parts.values()):
        own = dict(zip(parts, combination, strict=True))
        lengths = tuple([part.stop - part.start for part in combination])
        if lengths not in by_lengths:
            smaller = context.with_lengths(dict(zip(parts, lengths, strict=True)))
            by_lengths[lengths] = lower([step], smaller)
        lowered = by_lengths[lengths]
        *sources, target = (
            tuple([own.get(label, slice(None)) for label in port.staged])
            for port in (*lowered.inputs, *lowered.outputs)
        )
        at = by_starts.setdefault(tuple([own[label].start for label in summed]), len(by_starts))
        pieces.append(_Piece(lowered, sources, (slice(at, at + 1), *target)))
    return pieces


def _adding(partial_sums: int, elements: int, compute: DType, result: DType) -> Program:
    graph = Graph()
    total = sum_middle(graph, graph.input(compute), 1, partial_sums, elements, compute)
    return graph.finish(narrow(graph, total.value, result))


class TiledStep:
    """A step cut into pieces that each transpose, multiply and store their part while in cache."""

    def __init__(self, whole: PairStep, cut: Cut, context: Context) -> None:
        sizes, slot, result = context.sizes, whole.slot, whole.result
        parts = {c: label_parts(sizes[c], count, c not in result) for c, count in cut.parts.items()}
        self._slot, self._shape, self._cut_labels = slot, sizes.shape(result), "".join(parts)
        self._given = dict(zip(whole.operands, whole.terms, strict=True))
        self._partial_sums = math.prod([len(parts[c]) for c in without(self._cut_labels, result)])
        self._dtype, self._adding = context.dtypes[slot], None
        if self._partial_sums > 1:
            self._adding = _adding(self._partial_sums, sizes[result], context.compute, self._dtype)
            self._dtype = context.compute
            context = context._replace(dtypes={**context.dtypes, slot: context.compute})
        self.pieces = _pieces(cut.step, parts, context)
        self._inputs = self.pieces[0].lowered.inputs
        self._staged_axes = _axes("?" + result, "?" + cut.step.choice.product_move.staged)

    def run(self, runtime: Runtime, values: Values) -> None:
        operands = [self._stage(runtime, values.pop(port.slot), port) for port in self._inputs]
        out = np.empty((self._partial_sums, *self._shape), self._dtype)
        products = out.transpose(self._staged_axes)

        def run_piece(piece: _Piece) -> None:
            program, ports, [output] = piece.lowered
            inputs = [
                packed(operand[source]).reshape(port.shape)
                for operand, source, port in zip(operands, piece.sources, ports, strict=True)
            ]
            if (part := products[piece.target]).flags.c_contiguous:
                runtime.run_into(program, inputs, part, output.shape)
            else:
                copy_into(part, runtime.run(program, *inputs)[0].reshape(part.shape))

        runtime.workers.for_each(run_piece, self.pieces)
        if self._adding:
            [out] = runtime.run(self._adding, out)
        values[self._slot] = out.reshape(self._shape)

    def _stage(self, runtime: Runtime, operand: Array, port: Port) -> Array:
        """Copy once what several pieces read; each piece copies what is its alone."""
        view = operand.transpose(_axes(self._given[port.slot], port.stored))
        if without(self._cut_labels, port.stored) and not view.flags.c_contiguous:
            source, view = view, np.empty(view.shape, view.dtype)
            time, streamed = tuning.STAGING_COPY * view.size, view.nbytes / tuning.STAGING_TILES
            tiles = split(view.shape, tile_count(time, streamed, runtime.workers.threads))
            runtime.workers.for_each(lambda tile: copy_into(view[tile], source[tile]), tiles)
        return view.transpose(_axes(port.stored, port.staged))


Stage = JoinedSteps | TiledStep


def _cut(step: PairStep, context: Context) -> Cut | None:
    """None where the step ends sooner whole."""
    shared, threads = _shared_nanoseconds([step], context), context.target.threads
    spill = tuning.WHOLE_SPILL_SHARE * spill_nanoseconds(temporary_bytes(step, context))
    effort = Effort(shared, step.choice.nanoseconds - shared + spill)
    if choose_run(effort, threads) is not Run.TILED:
        return None
    search = CutSearch(step, context)
    cut = search.best(uncut := search.estimate({}))
    # The pieces may copy and pack again what the whole would do once.
    run = choose_run(effort._replace(fits=uncut.excess <= 1), threads, cut.nanoseconds)
    return cut if cut.parts and run is Run.TILED else None


def schedule(steps: Sequence[PairStep], context: Context) -> list[Stage]:
    if not context.target.tiled:
        return [JoinedSteps(steps, context)]
    stages: list[Stage] = []
    joined: list[PairStep] = []

    def close() -> None:
        if joined:
            check_cancelled()
            stages.append(JoinedSteps(joined, context))
            joined.clear()

    for step in steps:
        if cut := _cut(step, context):
            close()
            stages.append(TiledStep(step, cut, context))
            continue
        copied = {
            step.operands[factor.operand] for factor, move in step.choice.loads if move.copies
        }
        if len(joined) == tuning.JOINED_STEPS or any(each.slot in copied for each in joined):
            close()
        joined.append(step)
    close()
    return stages
