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
    copying_nanoseconds,
    label_parts,
    spill_nanoseconds,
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
        choice = step.choice
        broadcasts = not choice.arrangement.is_matmul and ONES not in step.operands
        shared += choice.arithmetic_nanoseconds * (tuning.SHARED_BROADCAST if broadcasts else 1)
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
            packed(values.pop(slot).transpose(axes)).reshape(shape)
            for slot, axes, shape in self._inputs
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

    def __init__(self, cut: Cut, context: Context) -> None:
        sizes, slot, result = context.sizes, cut.step.slot, cut.step.result
        parts = {c: label_parts(sizes[c], count, c not in result) for c, count in cut.parts.items()}
        self._slot, self._shape, self._cut_labels = slot, sizes.shape(result), "".join(parts)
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
        operands = [self._stage(values.pop(port.slot), port) for port in self._inputs]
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

    def _stage(self, operand: Array, port: Port) -> Array:
        """A strided operand that several pieces read is copied once for all of them."""
        view = packed(operand) if without(self._cut_labels, port.stored) else operand
        return view.transpose(_axes(port.stored, port.staged))


Stage = JoinedSteps | TiledStep


def _cut(step: PairStep, temporary: int, context: Context) -> Cut | None:
    """None where the step ends sooner whole."""
    shared, threads = _shared_nanoseconds([step], context), context.target.threads
    spill = tuning.WHOLE_SPILL_SHARE * spill_nanoseconds(temporary)
    copying = copying_nanoseconds(step.choice, context.compute)
    effort = Effort(shared, step.choice.nanoseconds - shared + spill + copying)
    if choose_run(effort, threads) is not Run.TILED:
        return None
    search = CutSearch(step, context)
    cut = search.best(uncut := search.estimate({}))
    # The pieces may copy and pack again what the whole would do once.
    run = choose_run(effort._replace(fits=uncut.excess <= 1), threads, cut.nanoseconds)
    return cut if cut.parts and run is Run.TILED else None


def schedule(
    steps: Sequence[PairStep], temporaries: Sequence[int], context: Context
) -> list[Stage]:
    """`temporaries` are the bytes that each step would make and discard whole."""
    if not context.target.tiled:
        return [JoinedSteps(steps, context)]
    stages: list[Stage] = []
    joined: list[PairStep] = []

    def close() -> None:
        if joined:
            check_cancelled()
            stages.append(JoinedSteps(joined, context))
            joined.clear()

    for step, temporary in zip(steps, temporaries, strict=True):
        if cut := _cut(step, temporary, context):
            close()
            stages.append(TiledStep(cut, context))
            continue
        copied = {
            step.operands[factor.operand] for factor, move in step.choice.loads if move.copies
        }
        if len(joined) == tuning.JOINED_STEPS or any(each.slot in copied for each in joined):
            close()
        joined.append(step)
    close()
    return stages
