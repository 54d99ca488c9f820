"""Sums and matrix products in a graph, which do not drift however many terms they have.

Once a running sum is much larger than its terms, each addition rounds the same way. A long sum
is therefore cut into blocks, whose sums are added afterwards.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tensorserve.kernels.arrays import FLOAT32, FLOAT64, DType, Shape
from tensorserve.kernels.runtime import Graph, Value

# The most terms that each kind of kernel adds in float32 within about one part in 15,000.
RUNNING_SUM = 2**13
"""With one running sum for each result, as a GPU's kernels and the CPU's row-times-matrix have."""
DOT_SUM = 2**16
"""With one in each lane of a register."""
_MATRIX_SUM = 2**18
"""The CPU's general product already adds in blocks of its own."""

BLOCK = 1024
"""A sum whose length is a multiple of this can be cut into blocks without padding."""
_SHORTEST_BLOCK = 256
"""Where each block is a matrix of a batch, and has that overhead."""
_SHORTEST_ROW = 17
"""Where the blocks are the rows of one matrix."""
_DOT_BLOCK = 2**13
_MATRIX_BLOCK = 2**15


class Tensor(NamedTuple):
    value: Value
    shape: Shape


class _Cut(NamedTuple):
    number: int
    length: int
    padding: int


class Blocks(NamedTuple):
    """How the sum of a matrix product is cut."""

    number: int
    length: int
    padding: int
    as_dots: bool
    """Whether each row's part of a block is a matrix of its own, which needs no transposing."""
    copies: tuple[int, int]
    """How many times each factor is copied on the way."""


def ones(graph: Graph, shape: Shape, dtype: DType) -> Value:
    if math.prod(shape) <= RUNNING_SUM:
        return graph.constant(np.ones(shape), dtype)
    # Plans are cached, and must stay small.
    return graph.op("Expand", graph.constant(1, dtype), graph.constant(shape))


def sum_middle(
    graph: Graph,
    x: Value,
    outer: int,
    length: int,
    inner: int,
    dtype: DType,
    longest: int = RUNNING_SUM,
) -> Tensor:
    """View `x` as (outer, length, inner) and give the sums over `length`.

    A product with ones is exact for integers, which ReduceSum saturates, and mostly faster.
    Integers cannot drift, but in blocks they need ones for one block only.
    """
    if length > longest:
        number, block, padding = _cut_for_sum(length, inner)
        if padding:
            x = _pad_rows(graph, x, length * inner, padding * inner)
        sums = sum_middle(graph, x, outer * number, block, inner, dtype).value
        return sum_middle(graph, sums, outer, number, inner, dtype, 2 * BLOCK)
    if inner > 1:
        matrices = graph.reshape(x, outer, length, inner)
        sums = graph.op("MatMul", ones(graph, (1, length), dtype), matrices)
        return Tensor(sums, (outer, 1, inner))
    rows = graph.reshape(x, outer, length)
    if dtype == FLOAT64 and (outer > 1 or longest < RUNNING_SUM):
        return Tensor(graph.op("ReduceSum", rows, graph.constant([1])), (outer, 1))
    return Tensor(graph.op("MatMul", rows, ones(graph, (length, 1), dtype)), (outer, 1))


def sum_is_padded(length: int, inner: int) -> bool:
    """Whether `sum_middle` copies its tensor."""
    return length > RUNNING_SUM and _cut_for_sum(length, inner).padding > 0


def block_sums(length: int, inner: int) -> int:
    """How many partial sums `sum_middle` holds for each of its results."""
    return _cut_for_sum(length, inner).number if length > RUNNING_SUM else 0


def product_blocks(
    rows: int, length: int, columns: int, dtype: DType, transposed: tuple[bool, bool], on_cpu: bool
) -> Blocks | None:
    """None for a product that does not drift as it is."""
    if length <= RUNNING_SUM or dtype.kind != "f":
        return None
    # A factor whose rows run along the sum has its blocks interleaved.
    interleaved = rows > 1 and not transposed[0], columns > 1 and transposed[1]
    is_vector = min(rows, columns) == 1
    as_dots = False
    if on_cpu and is_vector and dtype == FLOAT32:
        as_dots = any(interleaved) or rows == columns
        if length <= DOT_SUM and (any(interleaved) or (as_dots and transposed[1])):
            return None
        cut = _cut(length, _DOT_BLOCK if as_dots else 2 * BLOCK, _SHORTEST_BLOCK)
    elif on_cpu and length <= _MATRIX_SUM:
        return None
    elif is_vector:
        cut = _cut(length, 2 * BLOCK, _SHORTEST_BLOCK)
    else:
        # Each block gives a whole matrix, so they are kept few.
        longest = _MATRIX_BLOCK if on_cpu else RUNNING_SUM
        cut = _cut(length, longest, longest // 2)
    left, right = ((cut.padding > 0) + (each and not as_dots) for each in interleaved)
    return Blocks(*cut, as_dots, (left, right))


def matmul(
    graph: Graph,
    left: Tensor,
    right: Tensor,
    transposed: tuple[bool, bool],
    on_cpu: bool,
) -> Tensor:
    """Multiply stacks of matrices that have the same rank. Stacks broadcast."""
    rows, length = left.shape[-2:][:: -1 if transposed[0] else 1]
    columns = right.shape[-2 if transposed[1] else -1]
    stacks = tuple(map(max, left.shape[:-2], right.shape[:-2]))
    dtype = left.value.dtype
    blocks = product_blocks(rows, length, columns, dtype, transposed, on_cpu)
    if blocks is None:
        value = _product(graph, left.value, right.value, transposed)
        return Tensor(value, (*stacks, rows, columns))
    factors = (
        _in_blocks(graph, left, blocks, sum_is_last=not transposed[0]),
        _in_blocks(graph, right, blocks, sum_is_last=transposed[1]),
    )
    value = _product(graph, *factors, (False, True) if blocks.as_dots else transposed)
    outer, inner = math.prod(stacks), rows * columns
    if blocks.as_dots:
        outer, inner = outer * inner, 1
    return sum_middle(graph, value, outer, blocks.number, inner, dtype, 2 * BLOCK)


def _product(graph: Graph, left: Value, right: Value, transposed: tuple[bool, bool]) -> Value:
    if not any(transposed):
        return graph.op("MatMul", left, right)
    flags = {"transA": int(transposed[0]), "transB": int(transposed[1])}
    return graph.op("FusedMatMul", left, right, **flags)


def _in_blocks(graph: Graph, factor: Tensor, blocks: Blocks, sum_is_last: bool) -> Value:
    """Make the blocks the last of a factor's stacks."""
    x, stacks = factor.value, factor.shape[:-2]
    side = factor.shape[-2 if sum_is_last else -1]
    number, length = blocks.number, blocks.length
    if blocks.padding:
        inner = 1 if sum_is_last else side
        zeros = blocks.padding * inner
        x = _pad_rows(graph, x, number * length * inner - zeros, zeros)
    if blocks.as_dots:
        return graph.reshape(x, *stacks, side, number, 1, length)
    if not sum_is_last:
        return graph.reshape(x, *stacks, number, length, side)
    if side > 1:
        x = graph.op("Transpose", graph.reshape(x, -1, side, number, length), perm=[0, 2, 1, 3])
    return graph.reshape(x, *stacks, number, side, length)


def _pad_rows(graph: Graph, x: Value, width: int, zeros: int) -> Value:
    return graph.op("Pad", graph.reshape(x, -1, width), graph.constant([0, 0, 0, zeros]))


def _cut_for_sum(length: int, inner: int) -> _Cut:
    return _cut(length, 2 * BLOCK, _SHORTEST_BLOCK if inner > 1 else _SHORTEST_ROW)


@lru_cache(maxsize=256)
def _cut(length: int, longest: int, shortest: int) -> _Cut:
    """Without padding, where some length between the two divides the sum."""
    lengths = np.arange(longest, shortest - 1, -1)
    # A plan may be for a sum longer than NumPy's integers can count.
    divisors = lengths[length % lengths == 0] if length < 2**63 else lengths[:0]
    number = length // int(divisors[0]) if divisors.size else -(-length // longest)
    block = -(-length // number)
    return _Cut(number, block, number * block - length)
