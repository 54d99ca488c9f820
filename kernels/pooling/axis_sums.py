"""Ways to sum the windows of one axis of a tensor viewed as (outer, length, inner).

Each gives its estimated time, or infinity where it does not apply.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensorserve.kernels import costs
from tensorserve.kernels.arrays import DType
from tensorserve.kernels.pooling.geometry import Axis
from tensorserve.kernels.runtime import Graph, Value

_MAX_BAND_ELEMENTS = 2**16


class Lines(NamedTuple):
    outer: int
    axis: Axis
    inner: int
    dtype: DType


class Summed(NamedTuple):
    value: Value
    probe: Value | None = None
    """A few values that are all finite only if `value` can be trusted."""


class AxisSum(NamedTuple):
    nanoseconds: Callable[[Lines], float]
    emit: Callable[[Graph, Value, Lines], Summed]


def _doublings(axis: Axis) -> tuple[float, int]:
    """The passes over each line, and how often to double the summed run, that cost least."""
    options = []
    for levels in range(axis.kernel.bit_length()):
        terms = (axis.kernel >> levels) + (axis.kernel % 2**levels).bit_count()
        options.append((3 * levels * axis.span + (2 * terms - 1) * axis.windows, levels))
    return min(options)


def _shifts_time(lines: Lines) -> float:
    outer, axis, inner, dtype = lines
    moved, levels = _doublings(axis)
    nodes = 3 * levels + 2 * (axis.kernel >> levels) + 2
    strided = axis.kernel * axis.windows * (axis.stride > 1) * (0.6 if inner == 1 else 8 / inner)
    passes = (moved + axis.span) * costs.pass_time(dtype) + strided
    return outer * (inner * passes + nodes * 4) + nodes * costs.NODE


def _shifts(graph: Graph, x: Value, lines: Lines) -> Summed:
    """Add shifted slices. Nothing outside a window touches its sum, so this is the plain form."""
    outer, axis, inner, _ = lines
    x = graph.reshape(x, outer, axis.length, *[inner] * (inner > 1))
    if axis.before > 0 or axis.after > 0:
        widths = graph.constant([axis.before, max(axis.after, 0)])
        x = graph.op("Pad", x, widths, Value(""), graph.constant([1]))
    # runs[j][i] is the sum of 2**j elements from i on.
    runs = [x]
    for level in range(_doublings(axis)[1]):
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
    return Summed(total)


def _product_time(groups: int, length: int, windows: int, lines: Lines) -> float:
    if lines.inner == 1:
        return costs.matmul_time(1, groups, length, windows, lines.dtype)
    return costs.matmul_time(groups, windows, length, lines.inner, lines.dtype)


def _product(graph: Graph, x: Value, weights: np.ndarray, lines: Lines) -> Value:
    """Multiply (windows, length) weights into every run of `length` elements on the axis."""
    if lines.inner == 1:
        rows = graph.reshape(x, -1, weights.shape[1])
        return graph.op("MatMul", rows, graph.constant(weights.T, lines.dtype))
    matrices = graph.reshape(x, -1, weights.shape[1], lines.inner)
    return graph.op("MatMul", graph.constant(weights, lines.dtype), matrices)


def _blocks_time(lines: Lines) -> float:
    outer, axis, inner, dtype = lines
    if axis.before or axis.after > 0 or axis.span != axis.windows * axis.kernel:
        return math.inf
    crop = outer * (axis.span * inner * costs.pass_time(dtype) + 8) if axis.after else 0
    return crop + _product_time(outer * axis.windows, axis.kernel, 1, lines) + 2 * costs.NODE


def _blocks(graph: Graph, x: Value, lines: Lines) -> Summed:
    """Windows that lie end to end are the rows of a matrix, which a vector of ones sums."""
    outer, axis, inner, _ = lines
    if axis.after:
        x = graph.slice(graph.reshape(x, outer, -1), 1, 0, axis.span * inner)
    return Summed(_product(graph, x, np.ones((1, axis.kernel)), lines))


def _band_time(lines: Lines) -> float:
    outer, axis, _, _ = lines
    if axis.windows * axis.length > _MAX_BAND_ELEMENTS:
        return math.inf
    return _product_time(outer, axis.length, axis.windows, lines) + 8 * outer + 5 * costs.NODE


def _band(graph: Graph, x: Value, lines: Lines) -> Summed:
    """Multiply by a matrix with ones where a window holds an element.

    Zero times NaN or infinity is NaN, so one such input spoils its whole line. The first output
    of each line is therefore enough to detect it.
    """
    offsets = np.arange(lines.axis.length) - lines.axis.starts()[:, None]
    summed = _product(graph, x, (offsets >= 0) & (offsets < lines.axis.kernel), lines)
    return Summed(summed, graph.op("Gather", summed, graph.constant(0), axis=1))


SHIFTS = AxisSum(_shifts_time, _shifts)
BLOCKS = AxisSum(_blocks_time, _blocks)
BAND = AxisSum(_band_time, _band)
