"""Ways to sum the windows of neighbouring axes, or to find their extremes."""

from collections.abc import Iterator

from tensorserve.kernels.pooling.geometry import Adaptive, Sliding
from tensorserve.kernels.pooling.reductions.folds import Halves, halves, totals
from tensorserve.kernels.pooling.reductions.lines import MAX_TERMS, Lines, Reduction, Ways
from tensorserve.kernels.pooling.reductions.native import max_pools
from tensorserve.kernels.pooling.reductions.products import products
from tensorserve.kernels.pooling.reductions.rearranged import blocked, gathered, picked, transposed
from tensorserve.kernels.pooling.reductions.shifts import shifts

__all__ = ["Lines", "Reduction", "cpu_reductions", "gpu_reductions"]


def cpu_reductions(lines: Lines) -> list[Reduction]:
    """Every way that applies."""
    axis, *others = lines.axes
    found: list[Reduction] = [*(products if lines.mode == "mean" else max_pools)(lines)]
    if axis.is_whole:
        found += totals(lines)
    if others:
        return found
    if lines.mode == "mean" and isinstance(axis, Sliding) and not _is_unwieldy(axis):
        # Products do the rearranging that other ways need steps for.
        return [shifts(lines, axis), *found]
    found += [*_one_axis(lines), *picked(lines, _folds)]
    return [*found, *transposed(lines, _one_axis), *blocked(lines, _transposed_folds)]


def gpu_reductions(lines: Lines) -> list[Reduction]:
    """Of one axis. They keep NaN in its windows, and need neither cuDNN nor more than four axes."""
    return list(_one_axis(lines, folds=_halves))


def _is_unwieldy(axis: Sliding) -> bool:
    return axis.kernel > min(axis.length, MAX_TERMS)


def _halves(lines: Lines) -> Iterator[Halves]:
    yield halves(lines)


def _folds(lines: Lines) -> Iterator[Reduction]:
    """Of one axis that one window covers whole."""
    yield halves(lines)
    yield from totals(lines)
    if lines.mode == "mean":
        yield from products(lines)


def _transposed_folds(lines: Lines) -> Iterator[Reduction]:
    # ReduceMax is several times slower on one matrix than on a stack of them.
    matrices = next((count for count in (2, 3, 5, 7) if lines.outer % count == 0), 1)
    return transposed(lines, _folds, matrices)


def _one_axis(lines: Lines, folds: Ways = _folds) -> Iterator[Reduction]:
    [axis] = lines.axes
    if not isinstance(axis, Adaptive):
        yield shifts(lines, axis)
    yield from blocked(lines, folds)
    yield from gathered(lines, folds)
