"""einsum, equal to NumPy's: parsed, ordered, and lowered to matrix products."""

from tensorserve.kernels.contraction.explanation import einsum_plan
from tensorserve.kernels.contraction.function import einsum
from tensorserve.kernels.contraction.operation import EINSUM

__all__ = ["EINSUM", "einsum", "einsum_plan"]
