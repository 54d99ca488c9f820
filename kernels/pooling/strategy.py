"""Choosing which axes of a volume to reduce how, and in what order."""

import math
from collections.abc import Iterator
from functools import cache
from operator import attrgetter
from typing import NamedTuple

from tensorserve.kernels.arrays import FLOAT32
from tensorserve.kernels.pooling.reductions import Lines, Reduction, cpu_reductions, gpu_reductions
from tensorserve.kernels.pooling.reductions.lines import MAX_TERMS
from tensorserve.kernels.pooling.reductions.native import native_axes, native_time
from tensorserve.kernels.pooling.volume import Volume
from tensorserve.kernels.runtime import costs

_Groups = tuple[tuple[int, ...], ...]
"""The axes of a group are reduced at once."""
_DEPTH, _HEIGHT, _WIDTH = (0,), (1,), (2,)
_GROUPINGS: tuple[_Groups, ...] = (
    (_DEPTH, _HEIGHT, _WIDTH),
    (_DEPTH, _HEIGHT + _WIDTH),
    (_HEIGHT + _WIDTH, _DEPTH),
    (_DEPTH + _HEIGHT + _WIDTH,),
    (_WIDTH, _DEPTH, _HEIGHT),
)
"""Of the last three axes. Any before them go first, singly."""
_TIME = attrgetter("nanoseconds")


class Strategy(NamedTuple):
    reductions: tuple[Reduction, ...]
    averaged_axes: int = 0
    """How many trailing axes ONNX Runtime's AveragePool takes after the reductions."""
    nanoseconds: float = 0

    @property
    def needs_finite(self) -> bool:
        return any(each.needs_finite for each in self.reductions)


class Stage(NamedTuple):
    done: frozenset[int]
    """The axes that are reduced by then."""
    group: tuple[int, ...]


class Order(NamedTuple):
    stages: list[Stage]
    averaged_axes: int = 0


def _order(groups: _Groups, averaged_axes: int = 0) -> Order:
    stages = [Stage(frozenset().union(*groups[:at]), group) for at, group in enumerate(groups)]
    return Order(stages, averaged_axes)


def _growing_last(volume: Volume) -> _Groups:
    """With the axes that get longer at the end, nothing outgrows input and output."""
    grows = [axis.windows > axis.length for axis in volume.axes]
    return tuple([(index,) for index in sorted(range(len(grows)), key=grows.__getitem__)])


def orders(volume: Volume) -> list[Order]:
    return _orders_from(_growing_last(volume), volume.arithmetic.mode == "mean")


@cache
def _orders_from(first: _Groups, averages: bool) -> list[Order]:
    leading = tuple([(index,) for index in range(len(first) - 3)])

    def placed(groups: _Groups) -> _Groups:
        return leading + tuple([tuple([len(leading) + i for i in group]) for group in groups])

    native = [_order(leading, 3), _order(placed((_DEPTH,)), 2)] if averages else []
    return native + list(map(_order, dict.fromkeys([first, *map(placed, _GROUPINGS)])))


def _lines(volume: Volume, stage: Stage) -> Lines | None:
    """None where the group's axes stay as they are."""
    start, stop = stage.group[0], stage.group[-1] + 1
    axes, how = volume.axes[start:stop], volume.arithmetic
    if all(axis.is_identity for axis in axes):
        return None
    sizes = [axis.windows if i in stage.done else axis.length for i, axis in enumerate(volume.axes)]
    outer = volume.planes * math.prod(sizes[:start])
    return Lines(outer, axes, math.prod(sizes[stop:]), how.working, how.mode)


def lines_in_order(volume: Volume, order: Order) -> Iterator[Lines]:
    return filter(None, (_lines(volume, stage) for stage in order.stages))


def gpu_strategy(volume: Volume) -> Strategy:
    """The CPU's estimates stand in for what each way moves and launches."""
    stages = lines_in_order(volume, _order(_growing_last(volume)))
    return Strategy(tuple([min(gpu_reductions(lines), key=_TIME) for lines in stages]))


def average_pool_time(volume: Volume, rank: int) -> float:
    """Infinite where AveragePool cannot take the last `rank` axes."""
    how, axes = volume.arithmetic, native_axes(volume.axes[-rank:])
    if how.working != FLOAT32 or how.divisor is not None or not axes:
        return math.inf
    if math.prod([axis.kernel for axis in axes]) > MAX_TERMS:
        return math.inf
    return native_time(axes, volume.outputs)


def _fastest_stage(lines: Lines | None, finite: bool) -> Strategy:
    """The one reduction to make, if any is needed. The time is infinite if none applies."""
    if lines is None:
        return Strategy(())
    options = [each for each in cpu_reductions(lines) if finite or not each.needs_finite]
    if not options:
        return Strategy((), 0, math.inf)
    fastest = min(options, key=_TIME)
    return Strategy((fastest,), 0, fastest.nanoseconds)


def cpu_strategy(volume: Volume, finite: bool) -> Strategy:
    """The fastest, which may be right only if the input is `finite`."""
    how, outputs = volume.arithmetic, volume.outputs
    each_pass = costs.pass_time(how.working)
    # About what summing axis by axis takes at best, where the width has to be summed too.
    good_enough = 4 * costs.NODE + (volume.inputs + outputs) * each_pass * (
        volume.axes[-1].kernel > 1
    )
    dividing = outputs * each_pass + 2 * costs.NODE if how.mode == "mean" else 0.0
    best = Strategy((), 0, math.inf)
    known: dict[Stage, Strategy] = {}
    for stages, rank in orders(volume):
        time = dividing if stages else 0.0
        reductions: tuple[Reduction, ...] = ()
        for stage in stages:
            if time >= best.nanoseconds:
                break
            if (found := known.get(stage)) is None:
                found = known[stage] = _fastest_stage(_lines(volume, stage), finite)
            reductions, time = reductions + found.reductions, time + found.nanoseconds
        if rank and time < best.nanoseconds:
            time += average_pool_time(volume, rank)
        if time < best.nanoseconds:
            best = Strategy(reductions, rank, time)
        if best.nanoseconds < good_enough and how.mode == "mean":
            break
    return best
