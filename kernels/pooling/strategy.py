"""Choosing which axes of a volume to sum how, and in what order."""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from tensorserve.kernels.arrays import FLOAT32, FLOAT64, DType
from tensorserve.kernels.pooling.axis_sums import MAX_TERMS, AxisSum, Lines, axis_sums, shifts
from tensorserve.kernels.pooling.geometry import Axis
from tensorserve.kernels.runtime import costs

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


class _Stage(NamedTuple):
    done: frozenset[int]
    """The axes that are summed by then."""
    group: tuple[int, ...]


@cache
def _stages(order: _Order) -> list[_Stage]:
    return [_Stage(frozenset().union(*order[:at]), group) for at, group in enumerate(order)]


def _lines(volume: Volume, stage: _Stage) -> Lines | None:
    """None where the group's axes stay as they are."""
    start, stop = stage.group[0], stage.group[-1] + 1
    axes = volume.axes[start:stop]
    if all(axis.is_identity for axis in axes):
        return None
    sizes = [axis.windows if i in stage.done else axis.length for i, axis in enumerate(volume.axes)]
    outer = volume.planes * math.prod(sizes[:start])
    return Lines(outer, axes, math.prod(sizes[stop:]), volume.sum_dtype)


def lines_in_order(volume: Volume, order: _Order) -> Iterator[Lines]:
    return filter(None, (_lines(volume, stage) for stage in _stages(order)))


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
    return _orders_from(_growing_last(volume))


@cache
def _orders_from(first: _Order) -> list[tuple[_Order, int]]:
    return [((), 3), ((_DEPTH,), 2), *[(order, 0) for order in dict.fromkeys([first, *_ORDERS])]]


def _fastest_sum(lines: Lines | None, contained: bool) -> Strategy:
    """The one sum to make, if any is needed, and its time, which is infinite if none applies."""
    if lines is None:
        return Strategy(())
    options = [each for each in axis_sums(lines) if not (contained and each.spreads)]
    if not options:
        return Strategy((), 0, math.inf)
    fastest = min(options, key=lambda each: each.nanoseconds)
    return Strategy((fastest,), 0, fastest.nanoseconds)


def fastest_strategy(volume: Volume, contained: bool) -> Strategy:
    """With `contained`, the fastest in which NaN and infinity stay in their windows."""
    outputs, each_pass = volume.outputs, costs.pass_time(volume.sum_dtype)
    # About what summing axis by axis takes at best, where the width has to be summed too.
    good_enough = 4 * costs.NODE + (volume.inputs + outputs) * each_pass * (
        volume.axes[-1].kernel > 1
    )
    dividing = outputs * each_pass + 2 * costs.NODE
    best = Strategy((), 0, math.inf)
    known: dict[_Stage, Strategy] = {}
    for order, rank in orders(volume):
        time = dividing if order else 0.0
        sums: tuple[AxisSum, ...] = ()
        for stage in _stages(order):
            if time >= best.nanoseconds:
                break
            if (found := known.get(stage)) is None:
                found = known[stage] = _fastest_sum(_lines(volume, stage), contained)
            sums, time = sums + found.sums, time + found.nanoseconds
        if rank and time < best.nanoseconds:
            time += native_time(volume, rank)
        if time < best.nanoseconds:
            best = Strategy(sums, rank, time)
        if best.nanoseconds < good_enough:
            break
    return best
