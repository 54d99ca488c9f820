"""avg_pool3d: its declaration and the checks on its input."""

import math
from collections.abc import Sequence
from functools import lru_cache

from numpy.typing import ArrayLike

from tensorserve.kernels.arrays import FLOAT64, Array, DType, Shape, as_array
from tensorserve.kernels.errors import InvalidTypeError, InvalidValueError
from tensorserve.kernels.operation import (
    WORK_PER_ELEMENT,
    Cost,
    Job,
    Operation,
    Tensors,
    TensorSpec,
)
from tensorserve.kernels.pooling.execution import Pooling
from tensorserve.kernels.pooling.geometry import lay_out_axes
from tensorserve.kernels.pooling.parameters import PoolParameters
from tensorserve.kernels.pooling.strategy import Volume
from tensorserve.kernels.runtime import Runtime


@lru_cache(maxsize=128)
def _pooling(
    shape: Shape, dtype: DType, parameters: PoolParameters, threads: int | None
) -> tuple[Pooling, Cost]:
    if dtype.char not in "efd":
        raise InvalidTypeError(f"x must have dtype float16, float32 or float64, not {dtype}", "x")
    if len(shape) not in (4, 5):
        raise InvalidValueError(
            f"x must have shape (N, C, D, H, W) or (C, D, H, W), not {shape}", "x"
        )
    axes = lay_out_axes(shape[-3:], parameters)
    volume = Volume(math.prod(shape[:-3]), axes, dtype, parameters.divisor_override)
    windows = tuple([axis.windows for axis in axes])
    outputs = max(volume.planes, 1) * math.prod(windows)
    cost = Cost(WORK_PER_ELEMENT * (volume.inputs + outputs), outputs * dtype.itemsize)
    return Pooling(volume, shape[:-3] + windows, threads), cost


def _plan(tensors: Tensors, parameters: PoolParameters, runtime: Runtime) -> Job:
    x = tensors["x"]
    pooling, cost = _pooling(x.shape, x.dtype, parameters, runtime.tile_threads)
    return Job(cost, lambda: {"output": pooling.run(x)})


AVG_POOL3D = Operation(
    name="avg_pool3d",
    summary="Average the windows of a volume",
    parameters=PoolParameters,
    inputs=(
        TensorSpec(
            "x", "(N, C, D, H, W) or (C, D, H, W), any float.", FLOAT64, (-1,) * 5, any_float=True
        ),
    ),
    outputs=(TensorSpec("output", "The rank and dtype of x.", FLOAT64, (-1,) * 5, any_float=True),),
    planner=_plan,
    example={"x": [[[[1, 2], [3, 4]], [[5, 6], [7, 8]]]], "kernel_size": 2, "stride": 2},
)


def avg_pool3d(
    x: ArrayLike,
    kernel_size: int | Sequence[int] = 1,
    stride: int | Sequence[int] = 1,
    pad_mode: str = "valid",
    padding: int | Sequence[int] = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    extra_depth_pad: str = "back",
) -> Array:
    """Average the windows of an (N, C, D, H, W) or (C, D, H, W) array, keeping rank and dtype."""
    parameters = {
        "kernel_size": kernel_size,
        "stride": stride,
        "pad_mode": pad_mode,
        "padding": padding,
        "ceil_mode": ceil_mode,
        "count_include_pad": count_include_pad,
        "divisor_override": divisor_override,
        "extra_depth_pad": extra_depth_pad,
    }
    return AVG_POOL3D.call({"x": as_array(x, "x")}, parameters)["output"]
