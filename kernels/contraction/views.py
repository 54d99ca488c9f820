"""Operands seen by their labels, without a copy."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tensorserve.kernels.arrays import Array, Shape


def stored_term(term: str, shape: Shape, strides: Shape) -> str:
    """An operand's labels in the order of its memory, without repeats or axes of size 1."""
    axes = sorted(range(len(term)), key=lambda axis: -abs(strides[axis]))
    return "".join(dict.fromkeys([term[axis] for axis in axes if shape[axis] != 1]))


def labelled_view(array: Array, term: str, labels: str) -> Array:
    """View one axis for each of `labels`: a repeated label gives its diagonal."""
    if term == labels:
        return array
    if len(set(term)) == len(term) == len(labels):
        return array.transpose([term.index(label) for label in labels])
    shape = [array.shape[term.index(label)] for label in labels]
    if not array.size:
        # Its strides mean nothing, and their sums can overflow.
        return np.empty(shape, array.dtype)
    strides = [
        sum(stride for own, stride in zip(term, array.strides, strict=True) if own == label)
        for label in labels
    ]
    if array.flags.c_contiguous:
        return np.ndarray(shape, array.dtype, array, strides=strides)
    return as_strided(array, shape, strides)
