"""Triton's classification extension: an output's highest values, as text."""

from collections.abc import Sequence

import numpy as np

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.errors import InvalidValueError

_BYTES_PER_CLASS = 300
_BYTES_PER_SCORE = 32


def rows_of(scores: Array, batched: bool, name: str) -> Array:
    """Each item's scores in one row, whatever their shape."""
    if scores.dtype.kind in "bO":
        raise InvalidValueError(f"classification needs numbers, and {name} holds none", name)
    return scores.reshape(len(scores) if batched else 1, -1 if scores.size else 0)


def memory(rows: Array, count: int) -> int:
    return rows.size * _BYTES_PER_SCORE + rows[:, :count].size * _BYTES_PER_CLASS


def classify(rows: Array, count: int, labels: Sequence[str]) -> Array:
    """`value:index:label`, highest first. Ties go to the lower index, and NaN comes last."""
    whole = rows.dtype.kind in "iu"
    # Inverting an integer's bits reverses the order and, unlike negation, cannot overflow.
    order = np.argsort(~rows if whole else -rows.astype(np.float64), 1, "stable")[:, :count]
    pairs = zip(np.take_along_axis(rows, order, 1).flat, order.ravel().tolist(), strict=True)
    texts = [
        f"{value if whole else format(float(value), 'f')}:{index}"
        + (f":{labels[index]}" if index < len(labels) and labels[index] else "")
        for value, index in pairs
    ]
    return np.array(texts, object).reshape(order.shape)
