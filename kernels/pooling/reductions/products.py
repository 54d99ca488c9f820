"""Summing by a product with a matrix that has ones where a window holds an element."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorserve.kernels.arrays import Array, Shape
from tensorserve.kernels.pooling.geometry import Adaptive, Axis
from tensorserve.kernels.pooling.reductions.lines import MAX_TERMS, Lines
from tensorserve.kernels.runtime import Graph, Value, costs
from tensorserve.kernels.runtime.costs import pooling as tuned


class Product(NamedTuple):
    lines: Lines
    lead: Axis
    """The part of the first axis that one matrix covers; the rest of that axis repeats it."""
    nanoseconds: float

    @property
    def needs_finite(self) -> bool:
        """A NaN or infinity times the matrix's zeros is NaN."""
        return not all(axis.is_whole for axis in (self.lead, *self.lines.axes[1:]))

    def emit(self, graph: Graph, x: Value, scale: float = 1) -> tuple[Value, Shape]:
        """The sums times `scale`, and their shape."""
        outer, (first, *others), inner, dtype, _ = self.lines
        weights = _membership(self.lead) * dtype.type(scale)
        for axis in others:
            both = weights[:, None, :, None] * _membership(axis)[:, None, :]
            weights = both.reshape(len(weights) * axis.windows, -1)
        windows, length = weights.shape
        repeats = first.windows // self.lead.windows
        if repeats * self.lead.length < first.length:
            x = graph.slice(graph.reshape(x, outer, -1), 1, 0, repeats * length * inner)
        count = outer * repeats
        if inner == 1:
            factors = graph.reshape(x, count, length), graph.constant(weights.T, dtype)
            return graph.op("MatMul", *factors), (count, windows)
        factors = graph.constant(weights, dtype), graph.reshape(x, count, length, inner)
        return graph.op("MatMul", *factors), (count, windows, inner)


def _membership(axis: Axis) -> Array:
    starts, stops = axis.bounds()
    places = np.arange(axis.length)
    return np.asarray((places >= starts[:, None]) & (places < stops[:, None]))


def _leads(axis: Axis, joint: bool) -> Iterator[Axis]:
    """Windows that do not overlap repeat, so a few of them make the matrix for all."""
    yield axis
    if isinstance(axis, Adaptive):
        if not axis.phase and axis.windows % axis.denominator == 0:
            yield axis._replace(length=axis.numerator, windows=axis.denominator)
    elif length := axis.blocked_length:
        for count in tuned.WINDOWS_PER_JOINT_MATRIX if joint else tuned.WINDOWS_PER_MATRIX:
            if axis.windows % count == 0 and (part := length // axis.windows * count) < axis.length:
                yield axis._replace(length=part, windows=count)


def products(lines: Lines) -> Iterator[Product]:
    outer, (first, *others), inner, dtype, _ = lines
    taps, length, windows = first.kernel, 1, 1
    for axis in others:
        taps, length, windows = taps * axis.kernel, length * axis.length, windows * axis.windows
    if taps > MAX_TERMS:
        return
    for lead in _leads(first, joint=bool(others)):
        terms, sums = lead.length * length, lead.windows * windows
        if terms * sums > tuned.MAX_WEIGHTS:
            continue
        repeats = first.windows // lead.windows
        count = outer * repeats
        shape = (1, count, terms, sums) if inner == 1 else (count, sums, terms, inner)
        time = costs.matmul_time(*shape, dtype) + 2 * costs.NODE
        if repeats * lead.length < first.length:
            copied = repeats * terms * inner * costs.pass_time(dtype) * tuned.NEAR_PASS
            time += outer * (copied + tuned.SLICE_LINE) + 4 * costs.NODE
        yield Product(lines, lead, time)
