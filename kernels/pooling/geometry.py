"""Where the windows lie on one axis, and what each is divided by."""

import math
from typing import NamedTuple

import numpy as np

from tensorserve.kernels.arrays import Array


class Sliding(NamedTuple):
    """Windows of one size on `length` elements. Window i starts at i * stride - before."""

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

    @property
    def is_even(self) -> bool:
        """Whether every window has the same divisor."""
        return self.counted_start <= -self.before and self.counted_stop >= self.span - self.before

    @property
    def blocked_length(self) -> int | None:
        """How much of the input divides into equal blocks that each begin with their window."""
        length = self.windows * self.stride if self.windows > 1 else self.kernel
        return length if not self.before and self.span <= length <= self.length else None

    def bounds(self) -> tuple[Array, Array]:
        """The start and stop of each window. They may lie outside the input."""
        starts = np.arange(-self.before, self.windows * self.stride - self.before, self.stride)
        return starts, starts + self.kernel

    def divisors(self) -> Array | int:
        """One number where every window has the same."""
        if self.is_even:
            return self.kernel
        starts, stops = self.bounds()
        stops = np.minimum(stops, self.counted_stop)
        return np.asarray(stops - np.maximum(starts, self.counted_start))

    def part(self, windows: slice) -> tuple[slice, "Axis"]:
        """The input that a run of windows reads, and the axis that they form on it."""
        count = windows.stop - windows.start
        first = windows.start * self.stride - self.before
        last = first + (count - 1) * self.stride + self.kernel
        start, stop = (min(max(edge, 0), self.length) for edge in (first, last))
        counted = max(self.counted_start, first) - start, min(self.counted_stop, last) - start
        axis = Sliding(stop - start, self.kernel, self.stride, start - first, count, *counted)
        return slice(start, stop), axis


class Adaptive(NamedTuple):
    """Windows of uneven size. Window i covers the elements that touch the interval from
    (i * numerator + phase) / denominator to where the next begins."""

    length: int
    windows: int
    numerator: int
    denominator: int
    phase: int = 0

    @property
    def kernel(self) -> int:
        """The size of the longest window."""
        return (self.numerator - 2) // self.denominator + 2

    @property
    def stride(self) -> int:
        """The longest step between windows."""
        return -(-self.numerator // self.denominator)

    @property
    def span(self) -> int:
        return self.length

    @property
    def is_identity(self) -> bool:
        return False

    @property
    def is_whole(self) -> bool:
        return False

    @property
    def is_even(self) -> bool:
        return False

    def bounds(self) -> tuple[Array, Array]:
        # In two parts, since the whole numerator's multiples may not fit 64 bits.
        step, rest = divmod(self.numerator, self.denominator)
        numbers = np.arange(self.windows + 1)
        carried, left = np.divmod(numbers * rest + self.phase, self.denominator)
        edges = numbers * step + carried
        return edges[:-1], edges[1:] + (left[1:] > 0)

    def divisors(self) -> Array | int:
        starts, stops = self.bounds()
        sizes: Array = stops - starts
        return int(sizes[0]) if sizes.min() == sizes.max() else sizes

    def part(self, windows: slice) -> tuple[slice, "Axis"]:
        count = windows.stop - windows.start
        start, phase = divmod(windows.start * self.numerator + self.phase, self.denominator)
        length = -(-(count * self.numerator + phase) // self.denominator)
        axis = Adaptive(length, count, self.numerator, self.denominator, phase)
        return slice(start, start + length), whole(length) if count == 1 else axis


Axis = Sliding | Adaptive


def identity(length: int) -> Sliding:
    return Sliding(length, 1, 1, 0, length, 0, length)


def whole(length: int) -> Sliding:
    return Sliding(length, length, 1, 0, 1, 0, length)


def window_count(length: int, kernel: int, stride: int, padding: int, ceil_mode: bool) -> int:
    if not ceil_mode:
        return (length + 2 * padding - kernel) // stride + 1
    count = -(-(length + 2 * padding - kernel) // stride) + 1
    return count - ((count - 1) * stride >= length + padding)


def sliding(
    length: int, kernel: int, stride: int, pads: tuple[int, int], count: int, counts_pads: bool
) -> Sliding:
    before, after = pads
    # What overhangs the padding neither counts nor has to be made.
    kernel = min(kernel, before + length + after)
    if count == 1:
        stride = min(stride, max(1, length + before - kernel + 1))
    counted = (-before, length + after) if counts_pads else (0, length)
    return Sliding(length, kernel, stride, before, count, *counted)


def adaptive(length: int, windows: int) -> Axis:
    """As in PyTorch, window i runs from floor(i * length / windows) to the next edge's ceiling."""
    step, rest = divmod(length, windows)
    if rest == 0 or (rest == 1 and step):
        return sliding(length, step + rest, step, (0, 0), windows, counts_pads=False)
    common = math.gcd(length, windows)
    return Adaptive(length, windows, length // common, windows // common)
