"""Cutting a volume into pieces that stay in cache, or into passes where its windows do not."""

import itertools
import math
from typing import NamedTuple

from tensorserve.kernels.pooling.geometry import Axis
from tensorserve.kernels.pooling.volume import Volume, volume_of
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
            # Dropping an uncut axis's unused end would take a copy of the tile.
            parts_of_each.append([_Part(runs[0], slice(None), axis)])
            continue
        parts_of_each.append([_Part(run, *axis.part(run)) for run in runs])
        wanted = wanted // len(runs) if wanted >= tuned.TILE_EXCESS * len(runs) else 1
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


def smallest_piece(volume: Volume) -> int:
    """About how many elements, padding included."""
    return math.prod(
        [min(axis.span, max(axis.kernel, 2 * (axis.kernel - axis.stride))) for axis in volume.axes]
    )


def passes(volume: Volume) -> list[Volume]:
    """Poolings of one axis each that together give the volume's, the most shrinking first."""
    pooled = [(index, axis) for index, axis in enumerate(volume.axes, 1) if not axis.is_identity]
    pooled.sort(key=lambda each: each[1].windows / each[1].length)
    whole, shape, found = volume.arithmetic, list(volume.input_shape), []
    between = whole.working if whole.mode == "mean" else whole.given
    for number, (index, axis) in enumerate(pooled, 1):
        how = whole if number == 1 else whole._replace(given=between)
        if number < len(pooled):
            how = how._replace(result=between, divisor=whole.divisor and 1)
        found.append(volume_of(tuple(shape), {index: axis}, how))
        shape[index] = axis.windows
    return found
