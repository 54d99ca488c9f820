"""The table of built-in operations. What is listed here is on every interface."""

from typing import Any

from tensorserve.kernels.contraction import EINSUM, einsum, einsum_plan
from tensorserve.kernels.operation import Operation
from tensorserve.kernels.pooling import AVG_POOL3D, POOL, avg_pool3d, pool
from tensorserve.kernels.shuffle import SHUFFLE_DIM, shuffle_dim

OPERATIONS: tuple[Operation[Any], ...] = (AVG_POOL3D, EINSUM, POOL, SHUFFLE_DIM)

__all__ = ["avg_pool3d", "einsum", "einsum_plan", "pool", "shuffle_dim"]
"""Their Python functions, which `tensorserve` exports."""
