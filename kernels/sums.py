"""Summing one axis of a tensor in a graph."""

import numpy as np
from onnx import numpy_helper

from tensorserve.kernels.arrays import FLOAT64, DType, Shape
from tensorserve.kernels.runtime import Graph, Value

LONG_SUM = 2**16
"""With more terms than this, a running float32 sum can drift by over one part in 10,000."""
_BLOCKS = np.arange(2048, 16, -1)
"""Lengths for the parts of a long sum. Nearly always one divides it, and saves padding it."""
_FEW_ONES = 4096


def ones(graph: Graph, shape: Shape, dtype: DType) -> Value:
    if np.prod(shape) <= _FEW_ONES:
        return graph.constant(np.ones(shape), dtype)
    # Plans are cached, and must not hold a tensor as large as an input.
    one = numpy_helper.from_array(np.ones(1, dtype))
    return graph.op("ConstantOfShape", graph.constant(shape), value=one)


def sum_middle(
    graph: Graph, x: Value, outer: int, length: int, inner: int, dtype: DType
) -> tuple[Value, Shape]:
    """View `x` as (outer, length, inner) and give the sums over `length`, with their shape.

    A product with ones is exact for integers, which ReduceSum saturates, and mostly faster.
    """
    if inner > 1:
        matrices = graph.reshape(x, outer, length, inner)
        return graph.op("MatMul", ones(graph, (1, length), dtype), matrices), (outer, 1, inner)
    rows = graph.reshape(x, outer, length)
    if dtype.kind == "f" and length > 4 * _BLOCKS[0]:
        return _sum_in_blocks(graph, rows, outer, length, dtype), (outer, 1)
    if dtype == FLOAT64 and outer > 1:
        return graph.op("ReduceSum", rows, graph.constant([1])), (outer, 1)
    return graph.op("MatMul", rows, ones(graph, (length, 1), dtype)), (outer, 1)


def _sum_in_blocks(graph: Graph, rows: Value, outer: int, length: int, dtype: DType) -> Value:
    """Short sums, and then their sum in float64, so that nothing drifts."""
    block = int(_BLOCKS[np.argmin(-length % _BLOCKS)])
    if spare := -length % block:
        rows = graph.op("Pad", rows, graph.constant([0, 0, 0, spare]))
    blocks = (length + spare) // block
    sums, _ = sum_middle(graph, rows, outer * blocks, block, 1, dtype)
    wide = graph.reshape(graph.cast(sums, dtype, FLOAT64), outer, blocks)
    return graph.cast(graph.op("ReduceSum", wide, graph.constant([1])), FLOAT64, dtype)
