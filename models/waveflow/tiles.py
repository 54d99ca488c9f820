"""Running a flow's layers over column tiles, on all threads and with no overlap to recompute."""

import itertools
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from typing import NamedTuple

import numpy as np

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.runtime import Runtime
from tensorserve.kernels.runtime.costs import waveflow as costs
from tensorserve.kernels.runtime.tiles import even_slices
from tensorserve.models.waveflow.convolution import OUTPUTS, Winograd
from tensorserve.models.waveflow.network import SIGNAL_CHANNELS, Feeds, Layer, tile_feeds


class ColumnTile(NamedTuple):
    item: int
    columns: slice

    @property
    def width(self) -> int:
        return int(self.columns.stop - self.columns.start)


Step = Callable[[Layer, int, Feeds], list[Array]]
"""Runs a layer on the tile of that number, and gives the next hidden rows and the affine sum."""


class Tiling:
    def __init__(
        self,
        layers: list[Layer],
        batch: int,
        columns: int,
        rows: int,
        runtime: Runtime,
        threads: int | None = None,
    ) -> None:
        """`rows` is how many are computed at once. The cut suits `layers` and `threads`, which by
        default are the runtime's."""
        self.runtime = runtime
        parts = self._cut(
            layers[-1], -(-(threads or runtime.workers.threads) // batch), columns, rows
        )
        self.tiles = [ColumnTile(item, part) for item in range(batch) for part in parts]
        self._feeds = cache(tile_feeds)
        reach = max(1, *layers[-1].padding)
        self._outside = [
            np.zeros((rows, reach, channels), np.float32)
            for channels in (SIGNAL_CHANNELS, layers[0].channels)
        ]

    def _cut(self, last: Layer, shares: int, columns: int, rows: int) -> list[slice]:
        # A tile reads only its next neighbours, so each must be as wide as the widest padding.
        narrowest = max(*last.padding, costs.MIN_TILE_ELEMENTS // (last.channels * rows), 1)
        grouped = isinstance(last.convolution, Winograd)
        # At multiples of this width, no Winograd group overhangs a tile.
        unit = OUTPUTS * (last.convolution.dilation[1] if grouped else 4)
        preferred = max(unit, costs.TILE_ELEMENTS // (last.channels * rows))
        count = min(shares * max(1, round(columns / (shares * preferred))), columns // narrowest)
        # With one tile a thread, equal widths matter more than the overhang.
        grain = unit if count > shares else unit // 4 if columns >= shares * unit else OUTPUTS
        edges = [0]
        for part in even_slices(columns, count)[1:]:
            edge = round(part.start / grain) * grain
            if min(edge - edges[-1], columns - edge) >= narrowest:
                edges.append(edge)
        return [slice(*pair) for pair in itertools.pairwise([*edges, columns])]

    def zero(self, layer: Layer, tile: ColumnTile) -> Array:
        return self._feeds(layer, tile.width)["zero"]

    def run_layers(self, layers: list[Layer], signal: list[Array], step: Step) -> list[list[Array]]:
        """Take every tile through the layers. A tile waits for its neighbours and nothing else."""
        tiles = self.tiles
        stages: list[list[Future[list[Array]]]] = [
            [Future() for _ in tiles] for _ in range(len(layers) + 1)
        ]
        for future, rows in zip(stages[0], signal, strict=True):
            future.set_result([rows])

        def run(task: tuple[Layer, int]) -> None:
            layer, number = task
            tile, before = tiles[number], stages[layer.depth]
            try:
                feeds = dict(zip(("hidden", "affine"), before[number].result(), strict=False))
                for side, other in (("left", number - 1), ("right", number + 1)):
                    inside = 0 <= other < len(tiles) and tiles[other].item == tile.item
                    feeds[side] = (
                        before[other].result()[0] if inside else self._outside[layer.depth > 0]
                    )
                if layer.depth:
                    # The three tasks that read this have just been waited for.
                    stages[layer.depth - 1][number].result().clear()
                feeds |= self._feeds(layer, tile.width)
                stages[layer.depth + 1][number].set_result(step(layer, number, feeds))
            except BaseException as error:
                stages[layer.depth + 1][number].set_exception(error)
                raise

        self.runtime.workers.for_each(run, list(itertools.product(layers, range(len(tiles)))))
        return [future.result() for future in stages[-1]]
