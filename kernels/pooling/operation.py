"""pool: its declaration and the checks on its input."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from tensorserve.kernels.arrays import Array, DType, Shape, as_array
from tensorserve.kernels.errors import InvalidTypeError
from tensorserve.kernels.operation import Job, Operation, Tensors, TensorSpec
from tensorserve.kernels.pooling.execution import Pooling
from tensorserve.kernels.pooling.parameters import PoolParameters
from tensorserve.kernels.pooling.passes import Passes, plan_pooling
from tensorserve.kernels.pooling.volume import Mode, Volume, arithmetic, is_poolable, volume_of
from tensorserve.kernels.runtime import Runtime, Target


def lay_out(
    shape: Shape, dtype: DType, parameters: PoolParameters, order: Shape = ()
) -> tuple[Volume, Shape]:
    """The volume and its result's shape, with the axes in `order` if one is given."""
    if not is_poolable(dtype):
        hint = "; view a mask as uint8" if dtype.kind == "b" else ""
        raise InvalidTypeError(
            f"x must hold integers, or floats up to float64, not {dtype}{hint}", "x"
        )
    pooled = parameters.windows(shape)
    if order:
        shape = tuple([shape[index] for index in order])
        pooled = {order.index(index): axis for index, axis in pooled.items()}
    result = [pooled[index].windows if index in pooled else n for index, n in enumerate(shape)]
    return volume_of(shape, pooled, arithmetic(parameters.mode, dtype)), tuple(result)


@lru_cache(maxsize=128)
def _pooling(
    shape: Shape, dtype: DType, parameters: PoolParameters, order: Shape, target: Target
) -> Pooling | Passes:
    return plan_pooling(*lay_out(shape, dtype, parameters, order), target)


def _plan(tensors: Tensors, parameters: PoolParameters, runtime: Runtime) -> Job:
    x = tensors["x"]
    runtime = runtime.computing(x.dtype)
    order: Shape = ()
    if not x.flags.c_contiguous:
        # NIfTI scans are stored first axis fastest, and take longer to transpose than to pool.
        order = tuple(sorted(range(x.ndim), key=lambda axis: -abs(x.strides[axis])))
    pooling = _pooling(x.shape, x.dtype, parameters, order, runtime.target)
    if pooling.outgrows_device:
        return _plan(tensors, parameters, runtime.host)
    if not order:
        return Job(pooling.cost, lambda: {"output": pooling.run(x, runtime)})
    stored, back = x.transpose(order), np.argsort(order)
    return Job(pooling.cost, lambda: {"output": pooling.run(stored, runtime).transpose(back)})


POOL = Operation(
    name="pool",
    summary="Take the mean, maximum or minimum of windows on up to three axes",
    parameters=PoolParameters,
    inputs=(TensorSpec("x", "Any rank, and any integer or float type."),),
    outputs=(TensorSpec("output", "The rank and dtype of x, but a float for a mean of integers."),),
    planner=_plan,
    example={"x": [[1, 2, 3, 4], [5, 6, 7, 8]], "kernel_size": [2, 2], "mode": "max"},
)


def pool(
    x: ArrayLike,
    kernel_size: int | Sequence[int] | None = None,
    stride: int | Sequence[int] | None = None,
    mode: Mode = "mean",
    padding: int | Sequence[int] = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    output_size: int | Sequence[int] | None = None,
    axes: int | Sequence[int] | None = None,
) -> Array:
    """Take the mean, maximum or minimum of windows on one to three axes, as PyTorch does."""
    parameters = {
        "kernel_size": kernel_size,
        "stride": stride,
        "mode": mode,
        "padding": padding,
        "ceil_mode": ceil_mode,
        "count_include_pad": count_include_pad,
        "output_size": output_size,
        "axes": axes,
    }
    return POOL.call({"x": as_array(x, "x")}, parameters)["output"]
