"""Pooling, as PyTorch defines it (`pool`) and as MindSpore does (`avg_pool3d`)."""

from tensorserve.kernels.pooling.mindspore import AVG_POOL3D, avg_pool3d
from tensorserve.kernels.pooling.operation import POOL, pool

__all__ = ["AVG_POOL3D", "POOL", "avg_pool3d", "pool"]
