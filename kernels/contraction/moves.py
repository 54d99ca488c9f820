"""Reordering a tensor's axes, between how it is stored and how a product takes or gives it.

NumPy is quick at moving contiguous blocks, and ONNX Runtime at transposing stacks of matrices.
Each is several times slower at the other's job, and any reordering is at most one of each.
"""

from typing import NamedTuple

from tensorserve.kernels.arrays import DType, Shape
from tensorserve.kernels.contraction.labels import Sizes
from tensorserve.kernels.runtime import costs

_COPY_CALL = 6000
"""Mostly that a copy cannot be part of a graph, so the steps around it run apart."""
_MATRIX = 100
"""Little without threads, but a session that has them wakes them for every matrix."""
_ALIASED_STRIDE = 512
"""Addresses this many bytes apart share a few cache sets, and evict each other."""


class Move(NamedTuple):
    staged: str
    """The order in which the tensor enters or leaves the graph. NumPy copies it to or from this."""
    copies: bool = False
    swap: tuple[str, str, str] | None = None
    """Groups such that the staged order is outer, first, second, and the product's is outer,
    second, first."""
    nanoseconds: float = 0.0


def _last_run(labels: str, other: str) -> str:
    """The longest end of `labels` that is also contiguous in `other`."""
    start = len(labels) - 1
    while start and labels[start - 1 :] in other:
        start -= 1
    return labels[start:]


def _copy_time(source: str, target: str, sizes: Sizes, dtype: DType) -> float:
    if source == target:
        return 0.0
    run = sizes[_last_run(target, source)]
    each = costs.pass_time(dtype) / 2 + costs.COPY_LOOP / run
    if stride := sizes[source.partition(target[-1])[2]] * (source[-1] != target[-1]):
        aliased = run > 16 and stride * dtype.itemsize % _ALIASED_STRIDE == 0
        each += 1.8 if aliased else 0.3 + 0.3 * (run > 1024)
    return _COPY_CALL + sizes[source] * each


def _swap_time(shape: Shape, dtype: DType) -> float:
    outer, first, second = shape
    short, long = sorted((first, second))
    aliased = short > 16 and long * dtype.itemsize % _ALIASED_STRIDE == 0
    # Only elements of up to four bytes have a blocked vector kernel.
    each = (
        (0.25 if short >= 4 else 0.4, 0.55)
        if dtype.itemsize <= 4
        else (0.5 if short <= 32 else 0.9, 3.5)
    )
    return 2 * costs.NODE + outer * (_MATRIX + first * second * each[aliased])


def cheapest_move(stored: str, used: str, sizes: Sizes, dtype: DType, storing: bool) -> Move:
    """With `storing`, the tensor goes from the product's order to the stored one."""
    if stored == used:
        return Move(used)

    def copy_time(staged: str) -> float:
        return _copy_time(*((staged, stored) if storing else (stored, staged)), sizes, dtype)

    copy = Move(used, True, None, copy_time(used))
    if stored[-1] == used[-1]:
        return copy
    outer, second, first = used.partition(_last_run(stored, used))
    swap = outer, first, second
    time = copy_time("".join(swap)) + _swap_time(sizes.shape(swap), dtype)
    return (
        Move("".join(swap), "".join(swap) != stored, swap, time)
        if time < copy.nanoseconds
        else copy
    )
