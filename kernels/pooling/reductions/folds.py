"""Reducing axes that one window covers whole."""

from collections.abc import Iterator
from functools import partial, reduce
from typing import NamedTuple

from tensorserve.kernels.arrays import Shape
from tensorserve.kernels.pooling.reductions.lines import COMBINE, MAX_TERMS, Lines
from tensorserve.kernels.runtime import Graph, Value, costs
from tensorserve.kernels.runtime.costs import pooling as tuned
from tensorserve.kernels.sums import sum_middle


class Halves(NamedTuple):
    """Combine the two halves of the axis until one element is left. Such sums do not drift."""

    lines: Lines
    nanoseconds: float
    needs_finite: bool = False

    def emit(self, graph: Graph, x: Value) -> tuple[Value, Shape]:
        outer, _, inner, _, mode = self.lines
        length, combine = self.lines.length, partial(graph.op, COMBINE[mode])
        x, odd_ones = graph.reshape(x, outer, length * inner), []
        while length > 1:
            length, odd = divmod(length, 2)
            half = length * inner
            if odd:
                odd_ones.append(graph.slice(x, 1, 2 * half))
            x = combine(graph.slice(x, 1, 0, half), graph.slice(x, 1, half, 2 * half))
        return reduce(combine, odd_ones, x), (outer, inner)


def halves(lines: Lines) -> Halves:
    length = lines.length
    levels, odd_ones = length.bit_length() - 1, length.bit_count() - 1
    line = 3 * (length - 1) * lines.block_time() + (2 * levels + odd_ones) * tuned.SLICE_LINE
    return Halves(lines, lines.outer * line + (1 + 5 * levels + 3 * odd_ones) * costs.NODE)


class Total(NamedTuple):
    """One operator's sum or extreme."""

    lines: Lines
    nanoseconds: float

    @property
    def needs_finite(self) -> bool:
        return self.lines.mode != "mean"

    def emit(self, graph: Graph, x: Value) -> tuple[Value, Shape]:
        lines = self.lines
        if lines.mode == "mean":
            return sum_middle(graph, x, lines.outer, lines.length, lines.inner, lines.dtype)
        x = graph.reshape(x, *lines.shape(lines.length))
        return graph.op(f"Reduce{COMBINE[lines.mode]}", x, graph.constant([1])), lines.shape(1)


def totals(lines: Lines) -> Iterator[Total]:
    outer, axes, inner, dtype, mode = lines
    if not all(axis.is_whole for axis in axes):
        return
    length = lines.length
    if mode == "mean":
        # With more than one column, this is one of the products.
        if inner == 1 and (length <= MAX_TERMS or len(axes) == 1):
            yield Total(lines, costs.sum_time(outer, length, 1, dtype) + 4 * costs.NODE)
    # ONNX Runtime reduces no unsigned integers but bytes.
    elif dtype.kind != "u" or dtype.itemsize == 1:
        each = tuned.REDUCED_BYTE * dtype.itemsize
        if inner > 1 and (dtype.itemsize == 1 or outer == 1):
            each = tuned.REDUCED_ELEMENT
        line = length * inner * each + tuned.REDUCED_LINE * (length if inner > 1 else 1)
        yield Total(lines, outer * line + 3 * costs.NODE)
