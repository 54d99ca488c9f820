"""The parameters of pool, and the windows that they give on a tensor's axes."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from tensorserve.kernels.arrays import MAX_RANK, Shape
from tensorserve.kernels.errors import InvalidValueError
from tensorserve.kernels.parameters import Boolean, Parameters, plain
from tensorserve.kernels.pooling.geometry import Axis, adaptive, sliding, window_count
from tensorserve.kernels.pooling.volume import Mode

MAX_SIZE = 2**31 - 1
FREE_PADDING = 1024
"""More than this is taken only on an axis that is as long, since padding has to be made."""


def _sequence(value: Any) -> Any:
    """A bare number stays one, since only a list says how many axes are pooled."""
    value = plain(value)
    if not isinstance(value, list | tuple):
        return value
    if not 1 <= len(value) <= 3:
        raise ValueError(f"give one to three integers, not {len(value)}")
    return tuple(map(plain, value))


def _numbers(minimum: int, maximum: int) -> tuple[BeforeValidator, WithJsonSchema]:
    def check(value: Any) -> Any:
        value = _sequence(value)
        for number in value if isinstance(value, tuple) else [value]:
            if type(number) is int and not minimum <= number <= maximum:
                raise ValueError(f"should be from {minimum} to {maximum}")
        return value

    integer = {"type": "integer", "minimum": minimum, "maximum": maximum}
    array = {"type": "array", "items": integer, "minItems": 1, "maxItems": 3}
    return BeforeValidator(check), WithJsonSchema({"anyOf": [integer, array]})


_Numbers = int | tuple[int, ...]
_Sizes = Annotated[_Numbers, *_numbers(1, MAX_SIZE)]
_Pads = Annotated[_Numbers, *_numbers(0, MAX_SIZE)]
_Axes = Annotated[_Numbers, *_numbers(-MAX_RANK, MAX_RANK - 1)]


def _listed(numbers: _Numbers) -> tuple[int, ...]:
    return numbers if isinstance(numbers, tuple) else (numbers,)


class PoolParameters(Parameters):
    kernel_size: _Sizes | None = Field(None, description="The window's size on each pooled axis.")
    stride: _Sizes | None = Field(None, description="The step between windows. Default: the size.")
    mode: Mode = Field("mean", description="What to take of each window.")
    padding: _Pads = Field(0, description="On both sides; at most half of the window.")
    ceil_mode: Boolean = Field(False, description="Keep a last window that overhangs.")
    count_include_pad: Boolean = Field(True, description="Count padding in a mean's divisor.")
    output_size: _Sizes | None = Field(
        None, description="Instead of kernel_size: how many windows to fit on each pooled axis."
    )
    axes: _Axes | None = Field(
        None, description="The axes to pool. Default: as many last ones as there are sizes."
    )

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.kernel_size is None and self.output_size is None:
            raise InvalidValueError("give kernel_size or output_size", "kernel_size")
        if self.output_size is not None:
            fixed = {
                "kernel_size": self.kernel_size,
                "stride": self.stride,
                "padding": any(_listed(self.padding)),
                "ceil_mode": self.ceil_mode,
            }
            for name in filter(fixed.get, fixed):
                raise InvalidValueError(
                    f"{name} does not go with output_size, which sets the windows itself", name
                )
        name = "kernel_size" if self.output_size is None else "output_size"
        if self.axes is None and isinstance(size := getattr(self, name), int):
            raise InvalidValueError(
                f"{name} {size} does not say which axes to pool; give axes, or one number "
                f"for each of the last axes, such as [{size}, {size}]",
                "axes",
            )
        count = len(self._axes())
        for each in (name, "stride", "padding"):
            if (given := len(_listed(getattr(self, each)))) not in (1, count):
                raise InvalidValueError(f"{each} has {given} numbers for {count} pooled axes", each)
        return self

    def _axes(self) -> tuple[int, ...]:
        if self.axes is not None:
            return _listed(self.axes)
        return tuple(range(-len(_listed(self.kernel_size or self.output_size or ())), 0))

    def windows(self, shape: Shape) -> dict[int, Axis]:
        """By the number of each pooled axis."""
        axes, rank = self._axes(), len(shape)
        if not -rank <= min(axes) <= max(axes) < rank:
            if self.axes is not None:
                raise InvalidValueError(f"axes is out of range for x of shape {shape}", "axes")
            name = "kernel_size" if self.output_size is None else "output_size"
            raise InvalidValueError(f"{name} has {len(axes)} numbers; x has shape {shape}", name)
        indices = [axis % rank for axis in axes]
        if len(set(indices)) < len(indices):
            raise InvalidValueError(f"axes {list(axes)} names an axis of x twice", "axes")
        return {index: self._axis(at, index, shape[index]) for at, index in enumerate(indices)}

    def _axis(self, position: int, index: int, length: int) -> Axis:
        def own(numbers: _Numbers) -> int:
            listed = _listed(numbers)
            return listed[position % len(listed)]

        if not length:
            raise InvalidValueError(f"axis {index} of x is empty, so it cannot be pooled", "x")
        if self.output_size is not None:
            return adaptive(length, own(self.output_size))
        assert self.kernel_size is not None
        kernel, padding = own(self.kernel_size), own(self.padding)
        stride = own(self.stride or self.kernel_size)
        if 2 * padding > kernel:
            raise InvalidValueError(
                f"padding {padding} is more than half of kernel_size {kernel}", "padding"
            )
        if padding > max(length, FREE_PADDING):
            raise InvalidValueError(
                f"padding {padding} is more than {FREE_PADDING} and than the {length} elements "
                f"of axis {index}",
                "padding",
            )
        if (count := window_count(length, kernel, stride, padding, self.ceil_mode)) < 1:
            raise InvalidValueError(
                f"kernel_size {kernel} does not fit the {length} elements of axis {index} "
                f"with padding {padding}",
                "kernel_size",
            )
        return sliding(length, kernel, stride, (padding, padding), count, self.count_include_pad)
