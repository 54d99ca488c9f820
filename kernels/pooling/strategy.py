"""Choosing which axes of a volume to sum how, and in what order."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tensorserve.kernels import costs
from tensorserve.kernels.arrays import FLOAT32, FLOAT64, DType
from tensorserve.kernels.pooling.axis_sums import MAX_TERMS, AxisSum, Lines, axis_sums, shifts
from tensorserve.kernels.pooling.geometry import Axis

_Order = tuple[tuple[int, ...], ...]
_DEPTH, _HEIGHT, _WIDTH = (0,), (1,), (2,)
_ORDERS: tuple[_Order, ...] = (
    (_DEPTH, _HEIGHT, _WIDTH),
    (_DEPTH, _HEIGHT + _WIDTH),
    (_HEIGHT + _WIDTH, _DEPTH),
    (_DEPTH + _HEIGHT, _WIDTH),
    (_DEPTH + _HEIGHT + _WIDTH,),
    (_WIDTH, _DEPTH, _HEIGHT),
    (_WIDTH, _DEPTH + _HEIGHT),
)
"""The axes of a group are summed at once."""


class Volume(NamedTuple):
    """A stack of volumes to pool in one run."""

    planes: int
    axes: tuple[Axis, ...]
    dtype: DType
    divisor: int | None

    @property
    def sum_dtype(self) -> DType:
        return FLOAT64 if self.dtype == FLOAT64 else FLOAT32

    @property
    def inputs(self) -> int:
        return self.planes * math.prod([axis.length for axis in self.axes])

    @property
    def outputs(self) -> int:
        return self.planes * math.prod([axis.windows for axis in self.axes])


class Strategy(NamedTuple):
    sums: tuple[AxisSum, ...]
    native_axes: int = 0
    """How many trailing axes ONNX Runtime's AveragePool takes after the sums."""
    nanoseconds: float = 0

    @property
    def spreads(self) -> bool:
        """Whether a NaN or infinity may turn other windows than its own into NaN."""
        return any(each.spreads for each in self.sums)


def lines_in_order(volume: Volume, order: _Order) -> Iterator[Lines]:
    axes, sizes = volume.axes, [axis.length for axis in volume.axes]
    for group in order:
        start, stop = group[0], group[-1] + 1
        if not all(axis.is_identity for axis in axes[start:stop]):
            outer = volume.planes * math.prod(sizes[:start])
            yield Lines(outer, axes[start:stop], math.prod(sizes[stop:]), volume.sum_dtype)
            sizes[start:stop] = [axis.windows for axis in axes[start:stop]]


def _growing_last(volume: Volume) -> _Order:
    """With the axes that padding makes longer at the end, nothing outgrows input and output."""
    grows = [axis.windows > axis.length for axis in volume.axes]
    return tuple([(index,) for index in sorted(range(3), key=grows.__getitem__)])


def plain_strategy(volume: Volume) -> Strategy:
    return Strategy(tuple(map(shifts, lines_in_order(volume, _growing_last(volume)))))


def native_time(volume: Volume, rank: int) -> float:
    """Infinite where AveragePool cannot take the last `rank` axes."""
    axes = volume.axes[-rank:]
    taps = math.prod([axis.kernel for axis in axes])
    if volume.sum_dtype != FLOAT32 or volume.divisor is not None or taps > MAX_TERMS:
        return math.inf
    if any(max(axis.before, axis.after) >= axis.kernel for axis in axes):
        return math.inf
    width = axes[-1]
    rows, lines = volume.outputs // width.windows, taps / width.kernel
    if all(axis.is_whole and axis.stride == 1 for axis in axes):
        return costs.NODE + rows * (2 + 0.125 * taps)
    # The bounds within which ONNX Runtime uses its vector kernel.
    if width.stride <= 2 and width.span < 2000 and all(axis.kernel <= 32 for axis in axes):
        loads = lines * (1.5 + width.length // 4 + 1.3 * (width.length % 4))
        row = 10 + 0.3 * loads + 0.065 * width.kernel * width.length + 0.35 * width.windows
        # A window's rows are read side by side, and many of them evict each other.
        return costs.NODE + rows * row * max(1, min(lines / 7, 3))
    return costs.NODE + volume.outputs * (3 + 0.55 * taps + 1.5 * lines)


def orders(volume: Volume) -> list[tuple[_Order, int]]:
    """The sums to consider, each with the count of axes that AveragePool then takes."""
    plain = dict.fromkeys([_growing_last(volume), *_ORDERS])
    return [((), 3), ((_DEPTH,), 2), *[(order, 0) for order in plain]]


def fastest_strategy(volume: Volume, contained: bool) -> Strategy:
    """With `contained`, the fastest in which NaN and infinity stay in their windows."""
    outputs, each_pass = volume.outputs, costs.pass_time(volume.sum_dtype)
    # About what summing axis by axis takes at best, where the width has to be summed too.
    good_enough = 4 * costs.NODE + (volume.inputs + outputs) * each_pass * (
        volume.axes[-1].kernel > 1
    )
    known: dict[Lines, AxisSum | None] = {}
    best = Strategy((), 0, math.inf)
    for order, rank in orders(volume):
        time = native_time(volume, rank) if rank else 0.0
        time += (outputs * each_pass + 2 * costs.NODE) * bool(order)
        sums = []
        for lines in lines_in_order(volume, order):
            if time >= best.nanoseconds:
                break
            if lines not in known:
                options = [each for each in axis_sums(lines) if not (contained and each.spreads)]
                known[lines] = min(options, key=lambda each: each.nanoseconds, default=None)
            if (fastest := known[lines]) is None:
                time = math.inf
                break
            sums.append(fastest)
            time += fastest.nanoseconds
        if time < best.nanoseconds:
            best = Strategy(tuple(sums), rank, time)
        if best.nanoseconds < good_enough:
            break
    return best
