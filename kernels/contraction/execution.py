"""Running one step of a contraction, in tiles."""

import math
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from tensorserve.kernels.arrays import FLOAT64, Array, DType, Shape, contiguous
from tensorserve.kernels.contraction.layout import Factor, among, without
from tensorserve.kernels.contraction.plan import Step
from tensorserve.kernels.runtime import Graph, Program, Runtime
from tensorserve.kernels.runtime.workers import (
    TILE_BYTES,
    Tile,
    is_short,
    is_worth_threads,
    split,
    tile_count,
)

_TILE_NANOSECONDS = 50e6
"""A cancelled step stops after the tiles in progress."""
_REUSE = 192
"""How often a tile should use each element of an operand that all tiles have to read."""


class Types(NamedTuple):
    left: DType
    right: DType
    compute: DType
    result: DType


@cache
def _program(kind: str, transposed: tuple[bool, bool], types: Types) -> Program:
    graph = Graph()
    left, right = (graph.cast(graph.input(dtype), dtype, types.compute) for dtype in types[:2])
    if kind == "matmul" and any(transposed):
        flags = {"transA": int(transposed[0]), "transB": int(transposed[1])}
        value = graph.op("FusedMatMul", left, right, **flags)
    else:
        value = graph.op("MatMul" if kind == "matmul" else "Mul", left, right)
    if kind == "mul_sum_wide":
        terms = graph.op("Flatten", graph.cast(value, types.compute, FLOAT64), axis=-1)
        total = graph.op("ReduceSum", terms, graph.constant([1]))
        return graph.finish(graph.cast(total, FLOAT64, types.result))
    if kind in ("mul_sum_first", "mul_sum_last"):
        ones = graph.input(types.compute)
        if kind == "mul_sum_first":
            value = graph.op("MatMul", ones, graph.op("Flatten", value, axis=1))
        else:
            value = graph.op("MatMul", graph.op("Flatten", value, axis=-1), ones)
    return graph.finish(graph.cast(value, types.compute, types.result))


class _Piece(NamedTuple):
    sources: tuple[Tile, ...]
    shapes: tuple[Shape, ...]
    """Of the two factors, as the program takes them."""
    target: Tile
    product_shape: Shape
    inner: int


class TiledStep:
    """A step cut into pieces that each transpose, multiply and store their part while in cache."""

    def __init__(
        self, step: Step, sizes: Mapping[str, int], compute: DType, threads: int | None
    ) -> None:
        """With `threads` of None the step stays whole."""
        self.step, self.sizes, self.compute = step, sizes, compute
        self.factors: tuple[Factor, Factor] = step.layout.left, step.layout.right
        self.terms = [step.terms[factor.operand] for factor in self.factors]
        self.arranged = [
            among("".join(factor.groups), term)
            for factor, term in zip(self.factors, self.terms, strict=True)
        ]
        self.axes = [
            tuple(map(term.index, order))
            for term, order in zip(self.terms, self.arranged, strict=True)
        ]
        self.natural = "".join(step.layout.product)
        self.summed = without(self.terms[0], step.result)
        self.shape = tuple(sizes[label] for label in step.result)
        self.result_axes = (0, *(1 + step.result.index(label) for label in self.natural))

        self._back_to_stored = tuple(map(self.natural.index, step.result))
        self._natural_shape = tuple(sizes[label] for label in self.natural)

        times = step.arithmetic_nanoseconds, step.moving_nanoseconds
        whole = not threads or is_short(*times, threads)
        self._threaded = whole and is_worth_threads(times[0], threads or 1)
        order, tiles = ("", [()]) if whole else self._cut(threads or 1, sum(times))
        self.tiled = order[: len(tiles[0])]
        partial_sums: dict[tuple[int, ...], int] = {}
        self.pieces = []
        for tile in tiles:
            parts = dict(zip(order, tile, strict=False))
            key = tuple(part.start for label, part in parts.items() if label in self.summed)
            self.pieces.append(self._piece(parts, partial_sums.setdefault(key, len(partial_sums))))
        self.partial_sums = len(partial_sums)

    def _size(self, labels: str) -> int:
        return math.prod([self.sizes[label] for label in labels])

    def _cut(self, threads: int, nanoseconds: float) -> tuple[str, list[Tile]]:
        """Cut the result, or the large operand where that is what takes the time to read."""
        large = max(self.terms, key=self._size)
        outputs, moved = self._size(self.natural), self._size(large)
        order = large if outputs * 8 <= moved else self.step.result
        if self.natural != self.step.result and len(order) > 2 and order[0] == large[-1]:
            # Cutting the large operand's innermost axis would have every tile read all of it.
            order = order[1:] + order[0]
        everything = outputs * self._size(self.summed)
        if self.step.layout.kind == "matmul":
            pairs = zip(
                [*self.terms, self.step.result], [*self.arranged, self.natural], strict=True
            )
            copied = sum(self._size(stored) for stored, used in pairs if stored != used)
            streamed = max(copied, (moved + outputs) / 8)
            shared = max(
                (self._size(term) for term in self.terms if order[:1] not in term), default=0
            )
            if shared > 2**14:
                streamed = min(streamed, everything / (shared * _REUSE) * TILE_BYTES / 4)
        else:
            streamed = everything if self.summed else everything / 4
        count = tile_count(nanoseconds, streamed * self.compute.itemsize, threads)
        count = max(count, threads * int(nanoseconds / _TILE_NANOSECONDS / threads))
        if order[:1] in self.summed or (
            self._size(order[:1]) < count and order[1:2] in self.summed
        ):
            # Every cut through a summed label adds a whole partial result.
            count = min(count, max(threads, moved // (4 * outputs)))
        return order, split(tuple(self.sizes[label] for label in order), count)

    def _piece(self, parts: dict[str, slice], partial_sum: int) -> _Piece:
        extents = {**self.sizes, **{label: cut.stop - cut.start for label, cut in parts.items()}}

        def extent(labels: str) -> int:
            return math.prod([extents[label] for label in labels])

        def index(labels: str) -> Tile:
            return tuple([parts.get(label, slice(None)) for label in labels])

        shapes = tuple(
            tuple([extent(group) if group[:1] in term else 1 for group in factor.groups])
            for factor, term in zip(self.factors, self.terms, strict=True)
        )
        product_shape = {
            "mul_sum_first": (1, extent(self.natural)),
            "mul_sum_last": (extent(self.natural), 1),
            "mul_sum_wide": (extent(self.natural), 1),
        }.get(self.step.layout.kind) or tuple(map(extent, self.step.layout.product))
        target = (slice(partial_sum, partial_sum + 1), *index(self.natural))
        sources = tuple(map(index, self.arranged))
        return _Piece(sources, shapes, target, product_shape, extent(self.summed))

    def run(self, runtime: Runtime, operands: tuple[Array, Array], result: DType) -> Array:
        (left, right), (left_axes, right_axes) = self.factors, self.axes
        views = (
            operands[left.operand].transpose(left_axes),
            operands[right.operand].transpose(right_axes),
        )
        stored = result if self.partial_sums == 1 else self.compute
        types = Types(views[0].dtype, views[1].dtype, self.compute, stored)
        program = _program(self.step.layout.kind, (left.transposed, right.transposed), types)
        if len(self.pieces) == 1:
            inputs = self._inputs(*views, self.pieces[0])
            [product] = runtime.run(program, *inputs, threaded=self._threaded)
            return contiguous(product.reshape(self._natural_shape).transpose(self._back_to_stored))

        first, second = map(self._prepare, (runtime, runtime), views, self.arranged)
        out = np.empty((self.partial_sums, *self.shape), stored)
        products = out.transpose(self.result_axes)

        def run_piece(piece: _Piece) -> None:
            inputs = self._inputs(first[piece.sources[0]], second[piece.sources[1]], piece)
            runtime.run_into(program, inputs, products[piece.target], piece.product_shape)

        runtime.workers.for_each(run_piece, self.pieces)
        if self.partial_sums > 1:
            total = _program("matmul", (False, False), Types(stored, stored, stored, result))
            ones = np.ones((1, self.partial_sums), stored)
            [out] = runtime.run(total, ones, out.reshape(self.partial_sums, -1))
        return out.reshape(self.shape)

    def _inputs(self, left: Array, right: Array, piece: _Piece) -> list[Array]:
        inputs = [left.reshape(piece.shapes[0]), right.reshape(piece.shapes[1])]
        if self.step.layout.kind == "mul_sum_first":
            inputs.append(np.ones((1, piece.inner), self.compute))
        elif self.step.layout.kind == "mul_sum_last":
            inputs.append(np.ones((piece.inner, 1), self.compute))
        return inputs

    def _prepare(self, runtime: Runtime, view: Array, labels: str) -> Array:
        """Transpose once what several pieces read; each piece transposes what is its alone."""
        if view.flags.c_contiguous or not without(self.tiled, labels):
            return view
        copy = np.empty(view.shape, view.dtype)
        count = tile_count(0.7 * view.size, view.nbytes / 8, runtime.workers.threads)
        runtime.workers.for_each(
            lambda tile: np.copyto(copy[tile], view[tile]), split(view.shape, count)
        )
        return copy
