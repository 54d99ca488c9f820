"""The parameters of avg_pool3d and their constraints."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from tensorserve.kernels.errors import InvalidValueError
from tensorserve.kernels.parameters import Boolean, Parameters, plain

MAX_KERNEL = 255
MAX_STRIDE = 63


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


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


Kernel = Annotated[
    tuple[Annotated[int, Field(ge=1, le=MAX_KERNEL)], ...],
    BeforeValidator(_three),
    _schema(minimum=1, maximum=MAX_KERNEL),
]
Stride = Annotated[
    tuple[Annotated[int, Field(ge=1, le=MAX_STRIDE)], ...],
    BeforeValidator(_three),
    _schema(minimum=1, maximum=MAX_STRIDE),
]
Padding = Annotated[
    tuple[Annotated[int, Field(ge=0, le=2**60)], ...], BeforeValidator(_three), _schema(minimum=0)
]
Divisor = Annotated[int, Field(gt=0, lt=2**63), BeforeValidator(plain)]


class PoolParameters(Parameters):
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
