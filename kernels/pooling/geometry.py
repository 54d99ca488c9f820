"""Where the windows lie on each axis, and what each is divided by."""

from typing import NamedTuple

import numpy as np

from tensorserve.kernels.arrays import Array, Shape
from tensorserve.kernels.errors import InvalidValueError
from tensorserve.kernels.pooling.parameters import PoolParameters

_AXIS_NAMES = ("depth", "height", "width")


class Axis(NamedTuple):
    """Windows on `length` elements. Window i starts at i * stride - before."""

    length: int
    kernel: int
    stride: int
    before: int
    windows: int
    counted_start: int
    counted_stop: int
    """A window's divisor is its overlap with this range."""

    @property
    def span(self) -> int:
        """From the start of the first window to the end of the last."""
        return (self.windows - 1) * self.stride + self.kernel

    @property
    def after(self) -> int:
        """How far the last window overhangs the input; negative if it stops short."""
        return self.span - self.before - self.length

    @property
    def is_identity(self) -> bool:
        return self.kernel == 1 and self.before == 0 and self.windows == self.length == self.span

    @property
    def is_whole(self) -> bool:
        return self.windows == 1 and self.before == 0 and self.kernel == self.length

    def starts(self) -> Array:
        return np.arange(-self.before, self.windows * self.stride - self.before, self.stride)

    def divisors(self) -> Array | int:
        """One number where every window has the same."""
        if self.counted_start <= -self.before and self.counted_stop >= self.span - self.before:
            return self.kernel
        starts = self.starts()
        stops = np.minimum(starts + self.kernel, self.counted_stop)
        return np.asarray(stops - np.maximum(starts, self.counted_start))

    def part(self, windows: slice) -> tuple[slice, "Axis"]:
        """The input that a run of windows reads, and the axis that they form on it."""
        count = windows.stop - windows.start
        first = windows.start * self.stride - self.before
        last = first + (count - 1) * self.stride + self.kernel
        start, stop = (min(max(edge, 0), self.length) for edge in (first, last))
        counted = max(self.counted_start, first) - start, min(self.counted_stop, last) - start
        axis = Axis(stop - start, self.kernel, self.stride, start - first, count, *counted)
        return slice(start, stop), axis


def lay_out_axes(sizes: Shape, parameters: PoolParameters) -> tuple[Axis, ...]:
    return tuple(_lay_out(index, length, parameters) for index, length in enumerate(sizes))


def _lay_out(index: int, length: int, parameters: PoolParameters) -> Axis:
    kernel, stride = parameters.kernel_size[index], parameters.stride[index]
    before = after = parameters.padding[index]
    if parameters.pad_mode == "same":
        count = -(-length // stride)
        total = max((count - 1) * stride + kernel - length, 0)
        front = index == 0 and parameters.extra_depth_pad == "front"
        before = (total + front) // 2
        after = total - before
    elif parameters.ceil_mode:
        count = -(-(length + 2 * before - kernel) // stride) + 1
        count -= (count - 1) * stride >= length + before
    else:
        count = (length + 2 * before - kernel) // stride + 1

    name = _AXIS_NAMES[index]
    if count < 1:
        raise InvalidValueError(
            f"kernel_size {kernel} does not fit the {name} of {length} with padding {before}",
            "kernel_size",
        )
    if parameters.count_include_pad:
        return Axis(length, kernel, stride, before, count, -before, length + after)
    only_padding = length == 0 or before >= kernel or (count - 1) * stride - before >= length
    if only_padding and parameters.divisor_override is None:
        raise InvalidValueError(
            f"padding {before} leaves a window on the {name} with no input, so it has no mean; "
            "use less padding, count_include_pad or divisor_override",
            "padding",
        )
    return Axis(length, kernel, stride, before, count, 0, length)
