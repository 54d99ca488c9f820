"""From a strategy to the graph that pools by it."""

import math
from typing import NamedTuple

import numpy as np

from tensorserve.kernels.arrays import Array, Shape
from tensorserve.kernels.pooling.geometry import Sliding
from tensorserve.kernels.pooling.reductions import Reduction
from tensorserve.kernels.pooling.reductions.native import native_axes, window_attributes
from tensorserve.kernels.pooling.reductions.products import Product
from tensorserve.kernels.pooling.strategy import Strategy
from tensorserve.kernels.pooling.volume import Volume
from tensorserve.kernels.runtime import Graph, Program, Value
from tensorserve.kernels.runtime.costs import pooling as tuned


class Lowered(NamedTuple):
    program: Program
    input_shape: Shape
    output_shape: Shape
    """Reshaping is free for the caller, while a graph would copy its output to do it."""
    needs_finite: bool


class _Divisor(NamedTuple):
    """What the sums have to be divided by."""

    uniform: float
    varying: dict[int, Array]
    """By axis, a further factor for each window."""


class _AveragePool(NamedTuple):
    """What ONNX Runtime's own operator takes after the reductions. It may be no axes."""

    axes: list[Sliding]
    counts_pads: bool
    """It counts either all of the overhang or none of it."""

    @property
    def input_shape(self) -> Shape:
        return 1, -1, *[axis.length for axis in self.axes]

    def emit(self, graph: Graph, x: Value, volume: Volume) -> tuple[Value, Shape]:
        windows, sizes, rank = window_attributes(self.axes), volume.output_shape, len(self.axes)
        x = graph.op("AveragePool", x, **windows, count_include_pad=int(self.counts_pads))
        return x, (1, math.prod(sizes[:-rank]), *sizes[-rank:])


def _average_pool(volume: Volume, rank: int) -> _AveragePool:
    axes = native_axes(volume.axes[-rank:]) if rank else []
    return _AveragePool(axes, any(a.counted_start < 0 or a.counted_stop > a.length for a in axes))


def lower(volume: Volume, strategy: Strategy) -> Lowered:
    graph, how, native = Graph(), volume.arithmetic, _average_pool(volume, strategy.averaged_axes)
    x = graph.cast(graph.input(how.given), how.working)
    x, shape, divisor = _reduce(graph, x, strategy.reductions, _divisor(volume, native))
    input_shape: Shape = (-1,)
    if native.axes and strategy.reductions:
        x, shape = native.emit(graph, graph.reshape(x, *native.input_shape), volume)
    elif native.axes:
        (x, shape), input_shape = native.emit(graph, x, volume), native.input_shape
    if divisor.varying or shape is None:
        x, shape = graph.reshape(x, *volume.output_shape), volume.output_shape
    if divisor.varying or divisor.uniform != 1:
        x = graph.op("Div", x, _divisor_value(graph, volume, divisor))
    needs_finite = how.given.kind == "f" and strategy.needs_finite
    return Lowered(graph.finish(graph.cast(x, how.result)), input_shape, shape, needs_finite)


def _reduce(
    graph: Graph, x: Value, reductions: tuple[Reduction, ...], divisor: _Divisor
) -> tuple[Value, Shape | None, _Divisor]:
    """Also gives the result's shape, if there is any reduction, and what is left to divide by."""
    if not reductions:
        return x, None, divisor
    *earlier, last = reductions
    for each in earlier:
        x, _ = each.emit(graph, x)
    # Multiplying by a power of two's reciprocal gives the bits that dividing by it does.
    if isinstance(last, Product) and math.frexp(divisor.uniform)[0] == 0.5:
        return *last.emit(graph, x, 1 / divisor.uniform), _Divisor(1, divisor.varying)
    return *last.emit(graph, x), divisor


def _divisor(volume: Volume, native: _AveragePool) -> _Divisor:
    how = volume.arithmetic
    if how.mode != "mean" or how.divisor:
        return _Divisor(float(how.divisor or 1), {})
    summed = len(volume.axes) - len(native.axes)
    factors: list[Array | float] = [axis.divisors() for axis in volume.axes[:summed]]
    if native.counts_pads:
        factors += [axis.divisors() / axis.kernel for axis in native.axes]
    uniform = math.prod([each for each in factors if not isinstance(each, np.ndarray)])
    varying = {index: each for index, each in enumerate(factors) if isinstance(each, np.ndarray)}
    return _Divisor(float(uniform), varying)


def _divisor_value(graph: Graph, volume: Volume, divisor: _Divisor) -> Value:
    (uniform, varying), dtype = divisor, volume.arithmetic.working
    product = None
    for index, each in varying.items():
        trailing = [axis.windows for axis in volume.axes[index + 1 :]]
        factors = each.reshape(-1, *[1] * len(trailing)) * uniform
        if math.prod(trailing) < tuned.SHORT_BLOCK:
            factors = factors * np.ones(trailing)
        factor = graph.constant(factors, dtype)
        product, uniform = graph.op("Mul", product, factor) if product else factor, 1
    return product or graph.constant(uniform, dtype)
