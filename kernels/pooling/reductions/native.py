"""ONNX Runtime's own AveragePool and MaxPool, which are quick in float32 alone."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensorserve.kernels.arrays import FLOAT32, Shape
from tensorserve.kernels.pooling.geometry import Axis, Sliding, identity
from tensorserve.kernels.pooling.reductions.lines import Lines
from tensorserve.kernels.runtime import Graph, Value, costs
from tensorserve.kernels.runtime.costs import pooling as tuned


def native_axes(axes: Sequence[Axis]) -> list[Sliding]:
    """None of them, unless the operators take them all."""
    taken = [
        axis
        for axis in axes
        if isinstance(axis, Sliding) and axis.before < axis.kernel and axis.after < axis.kernel
    ]
    return taken if len(taken) == len(axes) <= 3 else []


def window_attributes(axes: Sequence[Sliding]) -> dict[str, list[int]]:
    return {
        "kernel_shape": [axis.kernel for axis in axes],
        "strides": [axis.stride for axis in axes],
        "pads": [axis.before for axis in axes] + [max(axis.after, 0) for axis in axes],
    }


def native_time(axes: Sequence[Sliding], outputs: int) -> float:
    width, taps = axes[-1], math.prod([axis.kernel for axis in axes])
    rows, lines = outputs // width.windows, taps / width.kernel
    if all(axis.is_whole and axis.stride == 1 for axis in axes):
        return costs.NODE + rows * (tuned.GLOBAL_WINDOW + tuned.GLOBAL_TAP * taps)
    if (
        width.stride > tuned.VECTOR_MAX_STRIDE
        or width.span >= tuned.VECTOR_MAX_SPAN
        or any(axis.kernel > tuned.VECTOR_MAX_KERNEL for axis in axes)
    ):
        each = tuned.SCALAR_OUTPUT + tuned.SCALAR_TAP * taps + tuned.SCALAR_LINE * lines
        return costs.NODE + outputs * each
    loads, ragged = divmod(width.length, tuned.VECTOR_LANES)
    line = tuned.VECTOR_LINE + tuned.VECTOR_LOAD * loads + tuned.VECTOR_RAGGED_LOAD * ragged
    row = tuned.VECTOR_ROW + lines * line + tuned.VECTOR_TAP * width.kernel * width.length
    row += tuned.VECTOR_OUTPUT * width.windows
    return costs.NODE + rows * row * max(1, min(lines / tuned.CACHED_LINES, tuned.MOST_EVICTION))


class MaxPool(NamedTuple):
    lines: Lines
    axes: list[Sliding]
    nanoseconds: float
    needs_finite: bool = True
    """It drops some NaNs, and gives the lowest finite number for a window of minus infinity."""

    def emit(self, graph: Graph, x: Value) -> tuple[Value, Shape]:
        lines, axes = self.lines, self.axes
        x = graph.reshape(x, 1, lines.outer, *[axis.length for axis in axes])
        if lines.mode == "min":
            x = graph.op("Neg", x)
        x = graph.op("MaxPool", x, **window_attributes(axes))
        if lines.mode == "min":
            x = graph.op("Neg", x)
        return x, (1, lines.outer, *[axis.windows for axis in axes])


def max_pools(lines: Lines) -> Iterator[MaxPool]:
    outer, axes, inner, dtype, mode = lines
    if dtype != FLOAT32:
        return
    if inner > 1:
        axes = (*axes, identity(inner))
    # With one axis, there is only the scalar kernel.
    if taken := native_axes(axes if len(axes) > 1 else (identity(1), *axes)):
        outputs = outer * lines.windows * inner
        negating = 2 * costs.NODE + (outer * lines.length * inner + outputs) * tuned.CAST_ELEMENT
        time = native_time(taken, outputs) + negating * (mode == "min")
        yield MaxPool(lines, taken, time + costs.NODE)
