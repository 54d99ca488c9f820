"""Reordering one axis of a tensor."""

from tensorserve.kernels.shuffle.operation import SHUFFLE_DIM, shuffle_dim

__all__ = ["SHUFFLE_DIM", "shuffle_dim"]
