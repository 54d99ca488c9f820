"""From a strategy to the graph that pools by it."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tensorserve.kernels.arrays import Array, Shape
from tensorserve.kernels.pooling.axis_sums import Product
from tensorserve.kernels.pooling.strategy import Strategy, Volume, fastest_strategy
from tensorserve.kernels.runtime import Graph, Program, Value

Divisors = list[Array | float]
"""For each axis, one number or one for each window."""


class Lowered(NamedTuple):
    program: Program
    input_shape: Shape
    output_shape: Shape
    """Reshaping is free for the caller, while a graph would copy its output to do it."""
    spreads: bool
    """If so, a result with a NaN in it may be wrong, and any other is right."""


def lower(volume: Volume, strategy: Strategy) -> Lowered:
    graph = Graph()
    x = graph.cast(graph.input(volume.dtype), volume.dtype, volume.sum_dtype)
    sums, rank = strategy.sums, strategy.native_axes
    divisors: Divisors = [1 if volume.divisor else axis.divisors() for axis in volume.axes]
    pooling = _native_attributes(volume, rank, divisors) if rank else {}
    uniform = math.prod([each for each in divisors if not isinstance(each, np.ndarray)])
    uniform *= volume.divisor or 1
    # Multiplying by a power of two's reciprocal gives the bits that dividing by it does.
    exact_reciprocal = math.frexp(uniform)[0] == 0.5

    shape = None
    for each in sums:
        if isinstance(each, Product):
            scale = 1 / uniform if exact_reciprocal and each is sums[-1] else 1
            x, shape = each.emit(graph, x, scale)
            uniform *= scale
        else:
            x, shape = each.emit(graph, x)
    full_shape = (volume.planes, *[axis.windows for axis in volume.axes])
    input_shape: Shape = (-1,)
    if rank:
        input_shape = (1, -1, *[axis.length for axis in volume.axes[-rank:]])
        x = graph.op("AveragePool", graph.reshape(x, *input_shape) if sums else x, **pooling)
        shape = (1, math.prod(full_shape[:-rank]), *full_shape[-rank:])
    varying = any(isinstance(each, np.ndarray) for each in divisors)
    if varying or shape is None:
        x, shape = graph.reshape(x, *full_shape), full_shape
    if varying or uniform != 1:
        x = graph.op("Div", x, _divisor(graph, volume, divisors, float(uniform)))
    program = graph.finish(graph.cast(x, volume.sum_dtype, volume.dtype))
    return Lowered(program, (-1,) if sums else input_shape, shape, strategy.spreads)


def _native_attributes(volume: Volume, rank: int, divisors: Divisors) -> dict[str, list[int] | int]:
    """Of AveragePool on the trailing axes. Leaves in `divisors` what is still to be divided by."""
    axes = volume.axes[-rank:]
    include_pad = any(axis.counted_start < 0 or axis.counted_stop > axis.length for axis in axes)
    for index, axis in enumerate(axes, 3 - rank):
        # AveragePool counts either all of the overhang or none of it.
        divisors[index] = divisors[index] / axis.kernel if include_pad else 1
    return {
        "kernel_shape": [axis.kernel for axis in axes],
        "strides": [axis.stride for axis in axes],
        "pads": [axis.before for axis in axes] + [max(axis.after, 0) for axis in axes],
        "count_include_pad": int(include_pad),
    }


def _divisor(graph: Graph, volume: Volume, divisors: Divisors, uniform: float) -> Value:
    product = None
    for index, each in enumerate(divisors):
        if isinstance(each, np.ndarray):
            factor = graph.constant(
                each.reshape(-1, *[1] * (2 - index)) * uniform, volume.sum_dtype
            )
            product, uniform = graph.op("Mul", product, factor) if product else factor, 1
    return product or graph.constant(uniform, volume.sum_dtype)


@lru_cache(maxsize=128)
def fastest_program(volume: Volume, contained: bool) -> Lowered:
    return lower(volume, fastest_strategy(volume, contained))
