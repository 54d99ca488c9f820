"""From a tile's geometry to the graph that pools it."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tensorserve.kernels import costs
from tensorserve.kernels.arrays import FLOAT32, FLOAT64, Array, DType, Shape
from tensorserve.kernels.pooling.axis_sums import BAND, BLOCKS, SHIFTS, AxisSum, Lines
from tensorserve.kernels.pooling.geometry import Axis
from tensorserve.kernels.runtime import Graph, Program, Value

_MAX_TERMS = 1024
"""In one running sum. Longer ones drift, so larger windows are summed an axis at a time."""


class Volume(NamedTuple):
    """A stack of volumes to pool in one run."""

    planes: int
    axes: tuple[Axis, ...]
    dtype: DType
    divisor: int | None

    @property
    def sum_dtype(self) -> DType:
        return FLOAT64 if self.dtype == FLOAT64 else FLOAT32


class Strategy(NamedTuple):
    sums: tuple[tuple[Lines, AxisSum], ...]
    native_axes: int = 0
    """How many trailing axes ONNX Runtime's AveragePool takes after the sums."""
    nanoseconds: float = 0


class Lowered(NamedTuple):
    program: Program
    """Its first output is the result. Any others are probes: see `Summed`."""
    shape: Shape
    """Of the first output. Reshaping a graph's output would copy it."""
    nanoseconds: float


def lines_to_sum(volume: Volume, leading: int = 3) -> list[Lines]:
    """The first `leading` axes in the order of summing, with whole neighbours merged into one."""
    sizes = [axis.length for axis in volume.axes]
    pending = dict(enumerate(volume.axes[:leading]))
    for index in range(leading - 1):
        size = sizes[index] * sizes[index + 1]
        if pending[index].is_whole and pending[index + 1].is_whole and size <= _MAX_TERMS:
            del pending[index]
            pending[index + 1] = Axis(size, size, 1, 0, 1, 0, size)
            sizes[index], sizes[index + 1] = 1, size
    found = []
    # Axes that padding makes longer go last, so nothing outgrows both input and output.
    for index, axis in sorted(pending.items(), key=lambda item: item[1].windows > item[1].length):
        if not axis.is_identity:
            outer, inner = volume.planes * math.prod(sizes[:index]), math.prod(sizes[index + 1 :])
            found.append(Lines(outer, axis, inner, volume.sum_dtype))
            sizes[index] = axis.windows
    return found


def native_time(volume: Volume, rank: int) -> float:
    axes = volume.axes[-rank:]
    if volume.sum_dtype != FLOAT32 or volume.divisor is not None:
        return math.inf
    if any(max(axis.before, axis.after) >= axis.kernel for axis in axes):
        return math.inf
    if math.prod(axis.kernel for axis in axes) > _MAX_TERMS:
        return math.inf
    width = axes[-1]
    rows = volume.planes * math.prod(axis.windows for axis in volume.axes[:-1])
    taps = math.prod(axis.kernel for axis in axes)
    # The bounds within which ONNX Runtime uses its vector kernel.
    if width.stride <= 2 and width.span < 2000 and all(axis.kernel <= 32 for axis in axes):
        return rows * (12 + 0.1 * width.span * (taps / width.kernel + width.kernel))
    return rows * width.windows * (5 + taps + 2 * taps / width.kernel)


def fastest_strategy(volume: Volume, methods: tuple[AxisSum, ...]) -> Strategy:
    options = []
    outputs = volume.planes * math.prod(axis.windows for axis in volume.axes)
    for rank in (0, 2, 3):
        time = native_time(volume, rank) if rank else 0.0
        if time == math.inf:
            continue
        sums = []
        for lines in lines_to_sum(volume, 3 - rank):
            times = [method.nanoseconds(lines) for method in methods]
            time += min(times)
            sums.append((lines, methods[times.index(min(times))]))
        division = outputs * costs.pass_time(volume.sum_dtype) + 2 * costs.NODE if sums else 0
        options.append(Strategy(tuple(sums), rank, time + division))
    return min(options, key=lambda option: option.nanoseconds)


def emit(volume: Volume, strategy: Strategy) -> Lowered:
    graph = Graph()
    x = graph.cast(graph.input(volume.dtype), volume.dtype, volume.sum_dtype)
    probes = []
    for lines, method in strategy.sums:
        x, probe = method.emit(graph, x, lines)
        probes += [probe] if probe else []
    divisors: list[Array | float] = [] if volume.divisor else [a.divisors() for a in volume.axes]
    if strategy.native_axes:
        x = _average_natively(graph, x, volume, strategy.native_axes, divisors)
    shape = (volume.planes, *(axis.windows for axis in volume.axes))
    if divisor := _divisor(graph, volume, divisors):
        x = graph.op("Div", graph.reshape(x, *shape), divisor)
    elif rank := strategy.native_axes:
        shape = (1, math.prod(shape[:-rank]), *shape[-rank:])
    else:
        x = graph.reshape(x, *shape)
    program = graph.finish(graph.cast(x, volume.sum_dtype, volume.dtype), *probes)
    return Lowered(program, shape, strategy.nanoseconds)


def _average_natively(
    graph: Graph, x: Value, volume: Volume, rank: int, divisors: list[Array | float]
) -> Value:
    """Pool the trailing axes, leaving in `divisors` only what is still to be divided by."""
    axes = volume.axes[-rank:]
    include_pad = any(axis.counted_start < 0 or axis.counted_stop > axis.length for axis in axes)
    for index, axis in enumerate(axes, 3 - rank):
        # AveragePool counts either all of the overhang or none of it.
        divisors[index] = divisors[index] / axis.kernel if include_pad else 1
    return graph.op(
        "AveragePool",
        graph.reshape(x, 1, -1, *(axis.length for axis in axes)),
        kernel_shape=[axis.kernel for axis in axes],
        strides=[axis.stride for axis in axes],
        pads=[axis.before for axis in axes] + [max(axis.after, 0) for axis in axes],
        count_include_pad=int(include_pad),
    )


def _divisor(graph: Graph, volume: Volume, divisors: list[Array | float]) -> Value | None:
    dtype = volume.sum_dtype
    uniform = math.prod(each for each in divisors if not isinstance(each, np.ndarray))
    uniform *= volume.divisor or 1
    product = None
    for index, each in enumerate(divisors):
        if isinstance(each, np.ndarray):
            factor = graph.constant(each.reshape(-1, *[1] * (2 - index)) * uniform, dtype)
            product, uniform = graph.op("Mul", product, factor) if product else factor, 1
    if product is None and uniform == 1:
        return None
    return product or graph.constant(float(uniform), dtype)


def _cached(methods: tuple[AxisSum, ...]) -> Callable[[Volume], Lowered]:
    return lru_cache(maxsize=128)(lambda volume: emit(volume, fastest_strategy(volume, methods)))


fastest_program = _cached((SHIFTS, BLOCKS, BAND))
contained_program = _cached((SHIFTS, BLOCKS))
"""The fastest program in which NaN and infinity stay in their windows without a probe."""


@lru_cache(maxsize=128)
def plain_program(volume: Volume) -> Lowered:
    return emit(volume, Strategy(tuple((lines, SHIFTS) for lines in lines_to_sum(volume))))
