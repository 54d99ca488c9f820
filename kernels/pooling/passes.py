"""Pooling one axis at a time, for windows so large that no tile could hold one."""

from typing import NamedTuple

import numpy as np

from tensorserve.kernels.arrays import Array, Shape
from tensorserve.kernels.operation import Cost
from tensorserve.kernels.pooling.execution import Pooling
from tensorserve.kernels.pooling.pieces import Piece, oversized_piece, slabs
from tensorserve.kernels.pooling.volume import Volume, volume_of
from tensorserve.kernels.runtime import Runtime, Target, costs
from tensorserve.kernels.runtime.costs import pooling as tuned


def _single_axes(volume: Volume, order: list[int]) -> list[Volume]:
    """Poolings of one axis each that together give the volume's."""
    whole, shape, found = volume.arithmetic, list(volume.input_shape), []
    between = whole.working if whole.mode == "mean" else whole.given
    for index in order:
        how = whole if index == order[0] else whole._replace(given=between)
        if index != order[-1]:
            how = how._replace(result=between, divisor=whole.divisor and 1)
        found.append(volume_of(tuple(shape), {index + 1: volume.axes[index]}, how))
        shape[index + 1] = volume.axes[index].windows
    return found


class _Slab(NamedTuple):
    piece: Piece
    passes: list[Pooling]


class Passes:
    """Works slab by slab, so that what lies between the passes stays small beside the input."""

    outgrows_device = False

    def __init__(self, volume: Volume, shape: Shape, target: Target, pooled: list[int]) -> None:
        self._volume, self._shape = volume, shape
        axes, how = volume.axes, volume.arithmetic
        order = sorted(pooled, key=lambda index: axes[index].windows / axes[index].length)
        steps = _single_axes(volume, order)[:-1]
        between = sum(step.outputs * step.arithmetic.result.itemsize for step in steps)
        room = max(
            tuned.BETWEEN_PASSES_SHARE * volume.inputs * how.given.itemsize,
            tuned.ALL_RUNS_TILES * costs.TILE_BYTES,
        )
        # Slabs overlap along the first pass's axis, so only that pass does any work twice.
        self._slabs = [
            _Slab(
                piece,
                [
                    Pooling(step, step.output_shape, target)
                    for step in _single_axes(piece.volume, order)
                ],
            )
            for piece in slabs(volume, order[0], min(int(between / room) + 1, tuned.MOST_SLABS))
        ]
        each = [[step.cost for step in slab.passes] for slab in self._slabs]
        self.cost = Cost(
            sum(cost.work for slab in each for cost in slab),
            volume.outputs * how.result.itemsize,
            max(sum(cost.result_bytes + cost.scratch_bytes for cost in slab) for slab in each),
        )

    def run(self, x: Array, runtime: Runtime) -> Array:
        source = x.reshape(self._volume.input_shape)
        out = np.empty(self._volume.output_shape, self._volume.arithmetic.result)
        for piece, passes in self._slabs:
            part = source[piece.source]
            for each in passes:
                part = each.run(part, runtime)
            out[piece.target] = part.reshape(piece.volume.output_shape)
        return out.reshape(self._shape)


def plan_pooling(volume: Volume, shape: Shape, target: Target) -> Pooling | Passes:
    """`shape` is the result's."""
    if target.tiled and oversized_piece(volume) and volume.inputs:
        pooled = [index for index, axis in enumerate(volume.axes) if not axis.is_identity]
        if len(pooled) > 1:
            return Passes(volume, shape, target, pooled)
    return Pooling(volume, shape, target)
