"""Ways to sum the windows of neighbouring axes, in a tensor viewed as (outer, *axes, inner)."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorserve.kernels.arrays import Array, DType, Shape
from tensorserve.kernels.pooling.geometry import Axis
from tensorserve.kernels.runtime import Graph, Value, costs
from tensorserve.kernels.sums import sum_middle

MAX_TERMS = 1024
"""In one running sum. Longer ones drift, so larger windows are summed an axis at a time."""
_MAX_WEIGHTS = 2**16
_WINDOWS_PER_MATRIX = (1, 2, 3, 4, 6, 7, 8, 16)


class Lines(NamedTuple):
    outer: int
    axes: tuple[Axis, ...]
    inner: int
    dtype: DType


class Shifts(NamedTuple):
    """Add shifted slices of one axis. Nothing outside a window touches its sum."""

    lines: Lines
    doublings: int
    """How often to double the summed run first."""
    nanoseconds: float

    @property
    def spreads(self) -> bool:
        return False

    def emit(self, graph: Graph, x: Value) -> tuple[Value, Shape]:
        outer, [axis], inner, _ = self.lines
        x = graph.reshape(x, outer, axis.length, *[inner] * (inner > 1))
        if axis.before > 0 or axis.after > 0:
            widths = graph.constant([axis.before, max(axis.after, 0)])
            x = graph.op("Pad", x, widths, Value(""), graph.constant([1]))
        # runs[j][i] is the sum of 2**j elements from i on.
        runs = [x]
        for level in range(self.doublings):
            width = 2**level
            pair = graph.slice(runs[-1], 1, 0, -width), graph.slice(runs[-1], 1, width)
            runs.append(graph.op("Add", *pair))
        terms, offset = [], 0
        while offset < axis.kernel:
            level = min(len(runs), (axis.kernel - offset).bit_length()) - 1
            stop = offset + axis.span - axis.kernel + 1
            terms.append(graph.slice(runs[level], 1, offset, stop, axis.stride))
            offset += 2**level
        total = terms[0]
        for term in terms[1:]:
            total = graph.op("Add", total, term)
        return total, (outer, axis.windows, *[inner] * (inner > 1))


def shifts(lines: Lines) -> Shifts:
    outer, [axis], inner, dtype = lines
    # Its many passes suffer most from a tensor that is not in the nearest caches.
    far = outer * axis.length * inner * dtype.itemsize > 2**19
    move = inner * costs.pass_time(dtype) * (0.8 if far else 0.5)
    strided = move + (axis.stride > 1) * (1 if inner == 1 else 4.5)
    padded = axis.before > 0 or axis.after > 0
    options = []
    for levels in range(axis.kernel.bit_length()):
        terms = (axis.kernel >> levels) + (axis.kernel % 2**levels).bit_count()
        line = (3 * levels + padded) * (axis.span * move + 4) + 9 * padded
        line += axis.windows * (terms * strided + (terms - 1) * move) + 4 * terms
        nodes = 5 * levels + 3 * terms + padded
        options.append((outer * line + nodes * costs.NODE, levels))
    nanoseconds, levels = min(options)
    return Shifts(lines, levels, nanoseconds)


class Product(NamedTuple):
    """Multiply by a matrix with ones where a window holds an element."""

    lines: Lines
    lead: Axis
    """The part of the first axis that one matrix covers; the rest of that axis repeats it."""
    crop: int | None
    """The length to cut the first axis to, so that it does."""
    nanoseconds: float

    @property
    def spreads(self) -> bool:
        """Whether a NaN or infinity meets zeros, which turns other windows into NaN."""
        return not all(axis.is_whole for axis in (self.lead, *self.lines.axes[1:]))

    def emit(self, graph: Graph, x: Value, scale: float = 1) -> tuple[Value, Shape]:
        """The sums times `scale`, and their shape."""
        outer, (first, *others), inner, dtype = self.lines
        weights = _membership(self.lead) * dtype.type(scale)
        for axis in others:
            both = weights[:, None, :, None] * _membership(axis)[:, None, :]
            weights = both.reshape(len(weights) * axis.windows, -1)
        windows, length = weights.shape
        if self.crop:
            kept = self.crop * length // self.lead.length * inner
            x = graph.slice(graph.reshape(x, outer, -1), 1, 0, kept)
        count = outer * first.windows // self.lead.windows
        if inner == 1:
            factors = graph.reshape(x, count, length), graph.constant(weights.T, dtype)
            return graph.op("MatMul", *factors), (count, windows)
        factors = graph.constant(weights, dtype), graph.reshape(x, count, length, inner)
        return graph.op("MatMul", *factors), (count, windows, inner)


def _membership(axis: Axis) -> Array:
    offsets = np.arange(axis.length) - axis.starts()[:, None]
    return (offsets >= 0) & (offsets < axis.kernel)


def _products(lines: Lines) -> Iterator[Product]:
    outer, (first, *others), inner, dtype = lines
    length = math.prod([axis.length for axis in others])
    windows = math.prod([axis.windows for axis in others])
    leads: list[tuple[Axis, int | None]] = [(first, None)]
    period = first.windows * first.stride if first.windows > 1 else first.kernel
    if not first.before and first.span <= period <= first.length:
        # Windows that do not overlap repeat, so a few of them make the matrix for all.
        crop = period if period < first.length else None
        leads += [
            (first._replace(length=period // first.windows * count, windows=count), crop)
            for count in _WINDOWS_PER_MATRIX[: 2 if others else None]
            if first.windows % count == 0 and (crop or count < first.windows)
        ]
    for lead, crop in leads:
        terms, sums = lead.length * length, lead.windows * windows
        if terms * sums > _MAX_WEIGHTS:
            continue
        count = outer * first.windows // lead.windows
        shape = (1, count, terms, sums) if inner == 1 else (count, sums, terms, inner)
        time = costs.matmul_time(*shape, dtype) + 2 * costs.NODE
        if crop:
            copied = crop * length * inner * costs.pass_time(dtype) / 2
            time += outer * (copied + 4) + 4 * costs.NODE
        yield Product(lines, lead, crop, time)


class Total(NamedTuple):
    """Sum trailing axes that one window covers whole."""

    lines: Lines
    nanoseconds: float

    @property
    def spreads(self) -> bool:
        return False

    def emit(self, graph: Graph, x: Value) -> tuple[Value, Shape]:
        outer, axes, inner, dtype = self.lines
        return sum_middle(graph, x, outer, math.prod([axis.length for axis in axes]), inner, dtype)


AxisSum = Shifts | Product | Total


def axis_sums(lines: Lines) -> list[AxisSum]:
    """Every way that applies."""
    outer, axes, inner, dtype = lines
    ways: list[AxisSum] = [shifts(lines)] if len(axes) == 1 else []
    terms = math.prod([axis.kernel for axis in axes])
    if terms <= MAX_TERMS:
        ways += _products(lines)
        if inner == 1 and all(axis.is_whole for axis in axes):
            ways.append(Total(lines, costs.sum_time(outer, terms, 1, dtype) + 4 * costs.NODE))
    return ways
