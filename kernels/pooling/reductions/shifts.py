"""Combining shifted slices of one axis."""

from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from tensorserve.kernels.arrays import Shape
from tensorserve.kernels.pooling.geometry import Sliding
from tensorserve.kernels.pooling.reductions.lines import COMBINE, Lines
from tensorserve.kernels.runtime import ABSENT, Graph, Value, costs
from tensorserve.kernels.runtime.costs import pooling as tuned


class Shifts(NamedTuple):
    lines: Lines
    axis: Sliding
    doublings: int
    """How often to double the combined run first."""
    nanoseconds: float
    needs_finite: bool = False

    def emit(self, graph: Graph, x: Value) -> tuple[Value, Shape]:
        lines, axis = self.lines, self.axis
        combine = partial(graph.op, COMBINE[lines.mode])
        x = graph.reshape(x, *lines.shape(axis.length))
        if axis.before > 0 or axis.after > 0:
            widths = graph.constant([axis.before, max(axis.after, 0)])
            x = graph.op("Pad", x, widths, _neutral(graph, lines), graph.constant([1]))
        # runs[j][i] combines 2**j elements from i on.
        runs = [x]
        for level in range(self.doublings):
            width = 2**level
            runs.append(
                combine(graph.slice(runs[-1], 1, 0, -width), graph.slice(runs[-1], 1, width))
            )
        terms, offset = [], 0
        while offset < axis.kernel:
            if lines.mode == "mean":
                level = min(len(runs), (axis.kernel - offset).bit_length()) - 1
            else:
                # An extreme may see an element twice, so the last run steps back to fit.
                level, offset = self.doublings, min(offset, axis.kernel - 2**self.doublings)
            stop = offset + axis.span - axis.kernel + 1
            terms.append(graph.slice(runs[level], 1, offset, stop, axis.stride))
            offset += 2**level
        return reduce(combine, terms), lines.shape(axis.windows)


def _neutral(graph: Graph, lines: Lines) -> Value:
    dtype, largest = lines.dtype, lines.mode == "min"
    if lines.mode == "mean":
        return ABSENT
    if dtype.kind == "f":
        return graph.constant(np.inf if largest else -np.inf, dtype)
    return graph.constant(np.iinfo(dtype).max if largest else np.iinfo(dtype).min, dtype)


def shifts(lines: Lines, axis: Sliding) -> Shifts:
    move, sums = lines.block_time(), lines.mode == "mean"
    strided = move
    if axis.stride > 1:
        strided += tuned.STRIDED_ELEMENT if lines.inner == 1 else tuned.STRIDED_BLOCK
    padded = axis.before > 0 or axis.after > 0
    whole_pass = axis.span * move + tuned.SLICE_LINE
    options = []
    for levels in range(axis.kernel.bit_length()):
        terms, rest = divmod(axis.kernel, 2**levels)
        terms += rest.bit_count() if sums else rest > 0
        line = (3 * levels + padded) * whole_pass + tuned.PAD_LINE * padded
        line += axis.windows * (terms * strided + (terms - 1) * move) + tuned.SLICE_LINE * terms
        # A slice counts double, for the four constants that it is fed.
        nodes = 5 * levels + 3 * terms + padded
        options.append((lines.outer * line + nodes * costs.NODE, levels))
    nanoseconds, levels = min(options)
    return Shifts(lines, axis, levels, nanoseconds)
