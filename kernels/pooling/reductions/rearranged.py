"""Moving elements first, so that a simpler reduction applies or runs in longer loops."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorserve.kernels.arrays import Shape
from tensorserve.kernels.pooling.geometry import Adaptive, Sliding, whole
from tensorserve.kernels.pooling.reductions.lines import Lines, Reduction, Ways
from tensorserve.kernels.runtime import ABSENT, Graph, Value, costs
from tensorserve.kernels.runtime.costs import pooling as tuned


class Blocked(NamedTuple):
    """View windows that lie end to end as so many whole axes."""

    lines: Lines
    kept: int
    """Of the axis. The rest is in no window."""
    then: Reduction
    nanoseconds: float
    needs_finite: bool

    def emit(self, graph: Graph, x: Value) -> tuple[Value, Shape]:
        lines = self.lines
        if self.kept < lines.length:
            x = graph.slice(graph.reshape(x, lines.outer, -1), 1, 0, self.kept * lines.inner)
        return self.then.emit(graph, x)


def blocked(lines: Lines, folds: Ways) -> Iterator[Blocked]:
    [axis] = lines.axes
    kept = axis.windows * axis.kernel
    if not isinstance(axis, Sliding) or axis.blocked_length != kept:
        return
    time = 0.0
    if kept < axis.length:
        time = lines.outer * (kept * lines.block_time() + tuned.SLICE_LINE) + 3 * costs.NODE
    blocks = lines._replace(outer=lines.outer * axis.windows, axes=(whole(axis.kernel),))
    for fold in folds(blocks):
        yield Blocked(lines, kept, fold, time + fold.nanoseconds, fold.needs_finite)


class Gathered(NamedTuple):
    """Copy out every window, filled up to the same count of taps."""

    lines: Lines
    taps: int
    by_tap: bool
    """Whether the first element of every window comes first, then the second, and so on."""
    then: Reduction
    nanoseconds: float
    needs_finite: bool

    def emit(self, graph: Graph, x: Value) -> tuple[Value, Shape]:
        lines, [axis] = self.lines, self.lines.axes
        starts, stops = axis.bounds()
        stops = np.minimum(stops, axis.length)
        indices = np.maximum(starts, 0) + np.arange(self.taps)[:, None]
        x = graph.reshape(x, *lines.shape(axis.length))
        # A short window makes up its count with a zero, or by repeating its last element.
        if lines.mode == "mean":
            x = graph.op("Pad", x, graph.constant([0, 1]), ABSENT, graph.constant([1]))
            indices = np.where(indices < stops, indices, axis.length)
        else:
            indices = np.minimum(indices, stops - 1)
        taken = graph.constant(indices if self.by_tap else indices.T)
        return self.then.emit(graph, graph.op("Gather", x, taken, axis=1))


def gathered(lines: Lines, folds: Ways) -> Iterator[Gathered]:
    outer, [axis], inner, _, mode = lines
    taps, move = min(axis.kernel, axis.length), lines.block_time()
    if not isinstance(axis, Adaptive) and taps * axis.windows > tuned.MAX_INDICES:
        return
    line, nodes = taps * axis.windows * (move + tuned.GATHER_BLOCK), 3
    if mode == "mean":
        line, nodes = line + axis.length * move + tuned.PAD_LINE, 5
    time = outer * line + nodes * costs.NODE
    # Folds like long rows, but are slow on a lone matrix.
    by_tap = outer > 1 or inner < tuned.SHORT_BLOCK
    windows = lines._replace(axes=(whole(taps),))
    if by_tap:
        windows = windows._replace(inner=axis.windows * inner)
    else:
        windows = windows._replace(outer=axis.windows)
    for fold in folds(windows):
        yield Gathered(lines, taps, by_tap, fold, time + fold.nanoseconds, fold.needs_finite)


class Picked(NamedTuple):
    """As `Gathered`, for a few long lines of single elements, such as a recording's channels.

    Gather takes ten times as long over each, and the indices are too many to keep.
    """

    lines: Lines
    then: Reduction
    nanoseconds: float
    needs_finite: bool

    def emit(self, graph: Graph, x: Value) -> tuple[Value, Shape]:
        lines, [axis] = self.lines, self.lines.axes
        starts, stops = (edges[:, None] for edges in axis.bounds())
        taps = graph.op("Range", *map(graph.constant, (0, axis.kernel, 1)))
        indices = graph.op("Add", graph.constant(starts), taps)
        x = graph.reshape(x, lines.outer, axis.length)
        if lines.mode == "mean":
            x = graph.op("Pad", x, graph.constant([0, 0, 0, 1]))
            held = graph.op("Less", indices, graph.constant(stops))
            indices = graph.op("Where", held, indices, graph.constant(axis.length))
        else:
            indices = graph.op("Min", indices, graph.constant(stops - 1))
        indices = graph.op("Expand", graph.reshape(indices, -1), graph.constant([lines.outer, 1]))
        return self.then.emit(graph, graph.op("GatherElements", x, indices, axis=1))


def picked(lines: Lines, folds: Ways) -> Iterator[Picked]:
    outer, [axis], inner, _, _ = lines
    if not isinstance(axis, Adaptive) or inner > 1:
        return
    each = tuned.PICKED_INDEX + outer * tuned.PICKED_ELEMENT
    time = axis.windows * (axis.kernel * each + 3 * costs.INNER_LOOP) + 12 * costs.NODE
    for fold in folds(lines._replace(outer=outer * axis.windows, axes=(whole(axis.kernel),))):
        yield Picked(lines, fold, time + fold.nanoseconds, fold.needs_finite)


class Transposed(NamedTuple):
    """Make the outer axis the innermost, and put it back afterwards."""

    lines: Lines
    matrices: int
    """Into how many parts the outer axis is divided first."""
    then: Reduction
    nanoseconds: float
    needs_finite: bool

    def emit(self, graph: Graph, x: Value) -> tuple[Value, Shape]:
        count, rows = self.matrices, self.lines.outer // self.matrices
        x = graph.op("Transpose", graph.reshape(x, count, rows, -1), perm=[0, 2, 1])
        x, shape = self.then.emit(graph, x)
        if (columns := self.lines.windows * self.lines.inner) == 1:
            return x, shape
        x = graph.op("Transpose", graph.reshape(x, count, columns, rows), perm=[0, 2, 1])
        return x, (count, rows, columns)


def transposed(lines: Lines, ways: Ways, matrices: int = 1) -> Iterator[Transposed]:
    outer, _, inner, dtype, _ = lines
    if inner >= tuned.SHORT_BLOCK or (rows := outer // matrices) == 1:
        return
    time = costs.transpose_time(matrices, rows, lines.length * inner, dtype)
    if (columns := lines.windows * inner) > 1:
        time += costs.transpose_time(matrices, columns, rows, dtype)
    for way in ways(lines._replace(outer=matrices, inner=inner * rows)):
        yield Transposed(lines, matrices, way, time + way.nanoseconds, way.needs_finite)
