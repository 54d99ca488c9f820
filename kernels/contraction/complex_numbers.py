"""A network of complex tensors as one of real tensors.

A complex array is a real one with one more axis, of length 2. Two such axes become one through
the multiplication table, which joins the network as one more operand.
"""

from collections.abc import Sequence

import numpy as np

from tensorserve.kernels.arrays import Array, DType
from tensorserve.kernels.contraction.labels import unused_labels
from tensorserve.kernels.contraction.order import Join, Network
from tensorserve.kernels.runtime.costs import contraction as tuning

_TABLE = np.array([[[1, 0], [0, 1]], [[0, 1], [-1, 0]]])
"""The parts of the product of 1 or i with 1 or i."""


def multiplication_table(dtype: DType) -> Array:
    return _TABLE.astype(dtype)


def as_parts(array: Array) -> Array:
    return array[..., None].view(array.real.dtype) if array.dtype.kind == "c" else array


def real_network(network: Network, is_complex: Sequence[bool]) -> Network:
    """Its operands are those of `network` as parts, and then a table for each complex product."""
    fresh = unused_labels(network.sizes.lengths)
    parts = [next(fresh) if each else "" for each in is_complex]
    terms = [term + part for term, part in zip(network.terms, parts, strict=True)]
    numbers, operands = list(range(len(terms))), len(terms) + sum(is_complex) - 1
    joins: list[Join] = []

    def add(like: Join, first: int, second: int) -> int:
        joins.append(like._replace(first=first, second=second))
        return operands + len(joins) - 1

    for join in network.joins:
        first, second = numbers[join.first], numbers[join.second]
        left, right = parts[join.first], parts[join.second]
        if not (left and right):
            parts.append(left or right)
            numbers.append(add(join, first, second))
            continue
        parts.append(next(fresh))
        table = len(terms)
        # The table doubles one of the three tensors, so it goes with the smallest.
        if tuning.TABLE_LAST_SHRINKAGE * join.sizes[2] < min(join.sizes[:2]):
            terms.append(left + right + parts[-1])
            numbers.append(add(join, add(join, first, second), table))
            continue
        if join.sizes[0] < join.sizes[1]:
            first, second, left, right = second, first, right, left
        terms.append(right + left + parts[-1])
        numbers.append(add(join, first, add(join, second, table)))
    sizes = network.sizes.replace(dict.fromkeys(filter(None, parts), 2))
    return Network(terms, network.output + parts[-1], sizes, joins)
