"""avg_pool3d: MindSpore's parameters and constraints, over the pooling that `pool` uses."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Any, Literal, Self

from numpy.typing import ArrayLike
from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema, model_validator

from tensorserve.kernels.arrays import FLOAT64, Array, DType, Shape, as_array
from tensorserve.kernels.errors import InvalidTypeError, InvalidValueError
from tensorserve.kernels.operation import Job, Operation, Tensors, TensorSpec
from tensorserve.kernels.parameters import Boolean, Parameters, plain
from tensorserve.kernels.pooling.execution import Pooling
from tensorserve.kernels.pooling.geometry import Sliding, sliding, window_count
from tensorserve.kernels.pooling.passes import Passes, plan_pooling
from tensorserve.kernels.pooling.volume import Volume, arithmetic, is_poolable
from tensorserve.kernels.runtime import Runtime, Target

MAX_KERNEL = 255
MAX_STRIDE = 63
_AXIS_NAMES = ("depth", "height", "width")


def _three(value: Any) -> Any:
    value = plain(value)
    if not isinstance(value, list | tuple):
        return (value,) * 3
    if len(value) not in (1, 3):
        raise ValueError(f"give one integer or three (depth, height, width), not {len(value)}")
    return tuple(map(plain, value)) * (3 // len(value))


def _schema(**bounds: int) -> WithJsonSchema:
    integer = {"type": "integer", **bounds}
    lists = [{"type": "array", "items": integer, "minItems": n, "maxItems": n} for n in (1, 3)]
    return WithJsonSchema({"anyOf": [integer, *lists]})


def _at_most(limit: int) -> AfterValidator:
    def check(numbers: tuple[int, ...]) -> tuple[int, ...]:
        if max(numbers) > limit:
            raise ValueError(f"should be at most {limit} in avg_pool3d; pool takes larger ones")
        return numbers

    return AfterValidator(check)


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


Kernel = Annotated[
    tuple[Annotated[int, Field(ge=1)], ...],
    _at_most(MAX_KERNEL),
    BeforeValidator(_three),
    _schema(minimum=1, maximum=MAX_KERNEL),
]
Stride = Annotated[
    tuple[Annotated[int, Field(ge=1)], ...],
    _at_most(MAX_STRIDE),
    BeforeValidator(_three),
    _schema(minimum=1, maximum=MAX_STRIDE),
]
Padding = Annotated[
    tuple[Annotated[int, Field(ge=0, le=2**60)], ...], BeforeValidator(_three), _schema(minimum=0)
]
Divisor = Annotated[int, Field(gt=0, lt=2**63), BeforeValidator(plain)]


class AvgPool3dParameters(Parameters):
    kernel_size: Kernel = Field((1, 1, 1), description="The window's depth, height and width.")
    stride: Stride = Field((1, 1, 1), description="The step between windows.")
    pad_mode: Annotated[Literal["valid", "same", "pad"], BeforeValidator(_lower)] = Field(
        "valid", description="No padding, enough to keep ceil(n / stride) outputs, or `padding`."
    )
    padding: Padding = Field((0, 0, 0), description="Zeros on both sides. Needs pad_mode `pad`.")
    ceil_mode: Boolean = Field(False, description="Keep a last window that overhangs.")
    count_include_pad: Boolean = Field(True, description="Count padding in the divisor.")
    divisor_override: Divisor | None = Field(None, description="Divide every sum by this instead.")
    extra_depth_pad: Literal["back", "front"] = Field(
        "back", description="Where pad_mode `same` puts an odd unit of depth padding."
    )

    @model_validator(mode="after")
    def _check_padding(self) -> Self:
        if self.pad_mode != "pad" and any(self.padding):
            raise InvalidValueError(
                f'padding must be 0 with pad_mode "{self.pad_mode}"; use pad_mode "pad"', "padding"
            )
        return self


def _windows(index: int, length: int, parameters: AvgPool3dParameters) -> Sliding:
    kernel, stride = parameters.kernel_size[index], parameters.stride[index]
    before = after = parameters.padding[index]
    if parameters.pad_mode == "same":
        count = -(-length // stride)
        total = max((count - 1) * stride + kernel - length, 0)
        front = index == 0 and parameters.extra_depth_pad == "front"
        before = (total + front) // 2
        after = total - before
    else:
        count = window_count(length, kernel, stride, before, parameters.ceil_mode)

    name = _AXIS_NAMES[index]
    if count < 1:
        raise InvalidValueError(
            f"kernel_size {kernel} does not fit the {name} of {length} with padding {before}",
            "kernel_size",
        )
    only_padding = length == 0 or before >= kernel or (count - 1) * stride - before >= length
    if only_padding and not parameters.count_include_pad and parameters.divisor_override is None:
        raise InvalidValueError(
            f"padding {before} leaves a window on the {name} with no input, so it has no mean; "
            "use less padding, count_include_pad or divisor_override",
            "padding",
        )
    return sliding(length, kernel, stride, (before, after), count, parameters.count_include_pad)


def lay_out(shape: Shape, dtype: DType, parameters: AvgPool3dParameters) -> Volume:
    if dtype.char not in "efd":
        hint = "; pool takes integers too" if is_poolable(dtype) else ""
        raise InvalidTypeError(
            f"x must have dtype float16, float32 or float64, not {dtype}{hint}", "x"
        )
    if len(shape) not in (4, 5):
        hint = "; pool takes any number of axes" if shape else ""
        raise InvalidValueError(
            f"x must have shape (N, C, D, H, W) or (C, D, H, W), not {shape}{hint}", "x"
        )
    axes = tuple([_windows(index, length, parameters) for index, length in enumerate(shape[-3:])])
    return Volume(
        math.prod(shape[:-3]), axes, arithmetic("mean", dtype, parameters.divisor_override)
    )


@lru_cache(maxsize=128)
def _pooling(
    shape: Shape, dtype: DType, parameters: AvgPool3dParameters, target: Target
) -> Pooling | Passes:
    volume = lay_out(shape, dtype, parameters)
    return plan_pooling(volume, shape[:-3] + volume.output_shape[1:], target)


def _plan(tensors: Tensors, parameters: AvgPool3dParameters, runtime: Runtime) -> Job:
    x = tensors["x"]
    runtime = runtime.computing(x.dtype)
    pooling = _pooling(x.shape, x.dtype, parameters, runtime.target)
    if pooling.outgrows_device:
        return _plan(tensors, parameters, runtime.host)
    return Job(pooling.cost, lambda: {"output": pooling.run(x, runtime)})


AVG_POOL3D = Operation(
    name="avg_pool3d",
    summary="Average the windows of a volume",
    parameters=AvgPool3dParameters,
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
