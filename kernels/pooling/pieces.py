"""Cutting a volume into pieces that stay in cache."""

import itertools
import math
from typing import NamedTuple

from tensorserve.kernels.pooling.geometry import Axis
from tensorserve.kernels.pooling.volume import Volume
from tensorserve.kernels.runtime.costs import pooling as tuned
from tensorserve.kernels.runtime.tiles import Tile, even_slices


class Piece(NamedTuple):
    source: Tile
    target: Tile
    volume: Volume


class _Part(NamedTuple):
    target: slice
    source: slice
    axis: Axis


def _fewest_windows(axis: Axis) -> float:
    """Neighbouring pieces both read the overlap of their windows, so it is at most half of one."""
    return max(1, axis.kernel / axis.stride - 1)


def cut(volume: Volume, wanted: int, threads: int) -> list[Piece]:
    """Cut across planes, then each axis in turn, into about `wanted` pieces."""
    planes = volume.planes
    shareable = planes % wanted == 0 or planes >= tuned.UNEVEN_PLANES_PER_THREAD * threads
    if planes >= wanted and shareable:
        stacks, wanted = even_slices(planes, wanted), 1
    else:
        stacks = even_slices(planes, planes)
        wanted = -(-wanted // planes)
        wanted += -wanted % (threads // math.gcd(threads, planes))

    parts_of_each = []
    for axis in volume.axes:
        runs = even_slices(axis.windows, min(wanted, int(axis.windows / _fewest_windows(axis))))
        if len(runs) == 1:
            parts_of_each.append([_uncut(axis)])
            continue
        parts_of_each.append([_Part(run, *axis.part(run)) for run in runs])
        wanted = wanted // len(runs) if wanted >= tuned.TILE_EXCESS * len(runs) else 1
    return _pieces(volume, stacks, parts_of_each)


def _uncut(axis: Axis) -> _Part:
    # Dropping the axis's unused end would take a copy of the tile.
    return _Part(slice(None), slice(None), axis)


def _pieces(volume: Volume, stacks: list[slice], parts_of_each: list[list[_Part]]) -> list[Piece]:
    return [
        Piece(
            (stack, *[part.source for part in parts]),
            (stack, *[part.target for part in parts]),
            Volume(
                stack.stop - stack.start, tuple([part.axis for part in parts]), volume.arithmetic
            ),
        )
        for stack in stacks
        for parts in itertools.product(*parts_of_each)
    ]


def oversized_piece(volume: Volume) -> int:
    """About how many elements the smallest piece has, padding included, or 0 if few enough."""
    elements = 1
    for axis in volume.axes:
        overlap = axis.kernel - axis.stride
        elements *= min(axis.span, 2 * overlap) if overlap > axis.stride else axis.kernel
    return elements if elements > tuned.LARGEST_PIECE else 0


def slabs(volume: Volume, index: int, wanted: int) -> list[Piece]:
    """Cut across planes if there are enough, and otherwise across one axis alone."""
    parts_of_each = [[_uncut(axis)] for axis in volume.axes]
    if volume.planes >= wanted:
        return _pieces(volume, even_slices(volume.planes, wanted), parts_of_each)
    axis = volume.axes[index]
    parts_of_each[index] = [
        _Part(run, *axis.part(run)) for run in even_slices(axis.windows, wanted)
    ]
    return _pieces(volume, [slice(0, volume.planes)], parts_of_each)
