"""Reordering a tensor's axes, between how it is stored and how a product takes or gives it.

NumPy is quick at moving contiguous blocks, and ONNX Runtime at transposing stacks of matrices.
Each is several times slower at the other's job, and any reordering is at most one of each.
"""

from typing import NamedTuple

import numpy as np

from tensorserve.kernels.arrays import Array, DType
from tensorserve.kernels.contraction.labels import GAP, Sizes
from tensorserve.kernels.runtime import costs
from tensorserve.kernels.runtime.costs import contraction as tuning

_WIDE: dict[int, DType] = {8: np.dtype(np.complex64), 16: np.dtype(np.complex128)}
"""A last axis of this many bytes, such as a complex number's parts, is copied as one element."""


class Move(NamedTuple):
    staged: str
    """The order in which the tensor enters or leaves the graph."""
    used: str
    """The product's order. Where the two differ, the graph transposes."""
    copies: bool = False
    """Whether NumPy copies the tensor to or from the staged order."""
    matrices: int = 0
    """How many the graph transposes, where that is all it does."""
    nanoseconds: float = 0.0

    @property
    def temporaries(self) -> int:
        return self.copies + (self.staged != self.used)


def copy_into(target: Array, source: Array) -> None:
    size = source.itemsize
    wide = _WIDE.get(source.shape[-1] * size) if source.ndim else None
    if wide and source.strides[-1] == target.strides[-1] == size:
        target, source = target.view(wide), source.view(wide)
    np.copyto(target, source)


def packed(view: Array) -> Array:
    """In row-major order."""
    if view.flags.c_contiguous:
        return view
    copy_into(copy := np.empty(view.shape, view.dtype), view)
    return copy


def _last_run(labels: str, other: str) -> str:
    """The longest end of `labels` that is also contiguous in `other`."""
    start = len(labels) - 1
    while start and labels[start - 1 :] in other:
        start -= 1
    return labels[start:]


def _copy_time(source: str, target: str, sizes: Sizes, dtype: DType) -> float:
    if source == target:
        return 0.0
    last = target[-1]
    wide = _WIDE.get(sizes[last] * dtype.itemsize) if source[-1] == last != target else None
    if wide and GAP not in source[-2:] + target[-2:]:
        source, target, dtype = source[:-1], target[:-1], wide
    run = sizes[_last_run(target, source)]
    each = costs.pass_time(dtype) * tuning.COPY_PASS_SHARE + costs.COPY_LOOP / run
    if stride := sizes[source.partition(target[-1])[2]] * (source[-1] != target[-1]):
        if costs.is_aliased(run, stride, dtype):
            each += tuning.ALIASED_COPY
        else:
            long = run > tuning.LONG_STRIDED_RUN
            each += tuning.LONG_STRIDED_COPY if long else tuning.STRIDED_COPY
    return tuning.COPY_CALL + sizes[source] * each


def cheapest_move(stored: str, used: str, sizes: Sizes, dtype: DType, storing: bool) -> Move:
    """With `storing`, the tensor goes from the product's order to the stored one."""
    if stored == used:
        return Move(used, used)

    def copy_time(staged: str) -> float:
        return _copy_time(*((staged, stored) if storing else (stored, staged)), sizes, dtype)

    copy = Move(used, used, True, 0, copy_time(used))
    if stored[-1] == used[-1]:
        return copy
    outer, columns, rows = used.partition(_last_run(stored, used))
    staged = outer + rows + columns
    time = copy_time(staged) + costs.transpose_time(
        sizes[outer], sizes[rows], sizes[columns], dtype
    )
    swap = Move(staged, used, staged != stored, sizes[outer], time)
    return swap if time < copy.nanoseconds else copy


def move_in_graph(stored: str, used: str, sizes: Sizes, dtype: DType) -> Move:
    """For a device with memory of its own, which NumPy cannot reach."""
    return Move(stored, used, nanoseconds=(stored != used) * sizes[used] * costs.pass_time(dtype))
