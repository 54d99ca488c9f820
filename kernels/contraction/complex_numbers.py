"""Complex tensors as real ones.

A complex array is a real one with one more axis, `PARTS`, of length 2. A product of two is
x·y = re(x)·y + im(x)·(i·y): a real contraction along a second such axis, `TURNS`, on which x has
its parts and y is turned by no quarter and by one. A turn only swaps the parts and changes a sign,
so it is done while a tensor is moved into place. Either factor can be turned, or else their
product, before it is summed along `TURNS`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.contraction.labels import PARTS, TURNS, Sizes, without
from tensorserve.kernels.contraction.moves import copy_into, packed
from tensorserve.kernels.contraction.order import Network
from tensorserve.kernels.runtime import Graph, Value


class Turn(NamedTuple):
    """A factor of a step that is turned on its way in."""

    operand: int
    """Which of the pair."""
    stored: str
    """Its labels in memory. If it has no `TURNS` of its own, that is an axis of size 1 in front."""
    doubles: bool
    """Whether it has none."""


def as_parts(array: Array) -> Array:
    return array[..., None].view(array.real.dtype) if array.dtype.kind == "c" else array


def real_network(network: Network, is_complex: Sequence[bool]) -> Network:
    terms = [term + PARTS * each for term, each in zip(network.terms, is_complex, strict=True)]
    sizes = network.sizes.replace({PARTS: 2, TURNS: 2})
    return Network(terms, network.output + PARTS, sizes, network.joins)


def turning(terms: tuple[str, str], operand: int, kept: str) -> tuple[tuple[str, str], Turn]:
    """The real terms whose contraction is that of two complex ones, of which one is turned."""
    term, other = terms[operand], terms[1 - operand].replace(PARTS, TURNS)
    # The turned factor is laid out anew. As a matrix it has a 2x2 block for each number.
    labels = without(term, PARTS)
    if (front := labels.rstrip(without(labels, kept))) != labels:
        blocks = front + PARTS + labels[len(front) :] + TURNS
    else:
        front = labels.rstrip(kept)
        blocks = front + TURNS + labels[len(front) :] + PARTS
    return (other, blocks) if operand else (blocks, other), Turn(operand, TURNS + term, True)


def turned(view: Array, labels: str) -> Array:
    """A row-major copy, in which the second half along `TURNS` is turned."""
    axes = labels.index(TURNS), labels.index(PARTS)
    copy = np.empty([2 if axis in axes else n for axis, n in enumerate(view.shape)], view.dtype)
    order = axes[0], *[axis for axis in range(view.ndim) if axis not in axes], axes[1]
    source, target = view.transpose(order), copy.transpose(order)
    if len(source) == 1 and source.ndim > 2 and source.strides[-2] > 2 * source.itemsize:
        # It is read three times, and reordered only once.
        source = packed(source)
    copy_into(target[0], source[0])
    np.negative(source[-1, ..., 1], out=target[1, ..., 0])
    np.copyto(target[1, ..., 1], source[-1, ..., 0])
    return copy


def turned_in_graph(graph: Graph, x: Value, turn: Turn, sizes: Sizes) -> Value:
    """For a device with memory of its own. The labels stay in their order."""
    outer, _, inner = sizes.shape(turn.stored.partition(TURNS))
    first = second = x = graph.reshape(x, outer, -1, inner)
    if not turn.doubles:
        first, second = graph.slice(x, 1, 0, 1), graph.slice(x, 1, 1)
    parts = graph.reshape(second, -1, 2, sizes[without(turn.stored, TURNS).partition(PARTS)[2]])
    swapped = graph.op("Gather", parts, graph.constant([1, 0]), axis=1)
    second = graph.op("Mul", swapped, graph.constant([[-1], [1]], x.dtype))
    return graph.concat([first, graph.reshape(second, outer, 1, inner)], 1)
