"""3-D average pooling, as `mindspore.nn.AvgPool3d` defines it."""

from tensorserve.kernels.pooling.operation import AVG_POOL3D, avg_pool3d

__all__ = ["AVG_POOL3D", "avg_pool3d"]
