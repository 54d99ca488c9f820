"""The flows on a CPU: a layer at a time, over tiles that stay in a core's cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.runtime import Runtime
from tensorserve.kernels.shuffle.reordering import reorder
from tensorserve.models.decoding import Decoder, dynamic_decode
from tensorserve.models.waveflow import network
from tensorserve.models.waveflow.config import WaveFlowConfig
from tensorserve.models.waveflow.convolution import RowCache
from tensorserve.models.waveflow.network import Feeds, Layer
from tensorserve.models.waveflow.tiles import Tiling
from tensorserve.models.waveflow.upsampler import Upsampler

Observer = Callable[[int, int, Array], object]
"""Called with a layer's depth, a tile's number and each row that the layer reads there."""


class Flow(NamedTuple):
    layers: list[Layer]
    weights: list[Feeds]
    """For each layer."""
    permutation: Array
    condition_rows: Array


def _as_signal(rows: Array) -> Array:
    return np.stack([rows, np.ones_like(rows)], axis=-1)


class TiledFlows:
    def __init__(self, config: WaveFlowConfig, weights: dict[str, Array], runtime: Runtime) -> None:
        self.runtime = runtime
        self.upsampler = Upsampler(config, weights, runtime)
        self.layers = network.lay_out_layers(config.model)
        self.flows = [
            Flow(self.layers, network.fold_flow(weights, number, self.layers), *orders)
            for number, orders in enumerate(zip(*network.row_orders(config.model), strict=True))
        ]

    def invert(
        self, mel: Array, z: Array, first_column: int, report: Callable[[float], object]
    ) -> Array:
        tiling = Tiling(self.layers, len(z), z.shape[2], 1, self.runtime)
        conditions = [
            [{"condition": row} for row in condition[:, None]]
            for condition in self.conditions(tiling, mel, first_column)
        ]
        audio: Array = dynamic_decode(Inverse(self.flows, tiling, conditions, report), z)[1]
        return audio

    def transform(self, mel: Array, x: Array) -> tuple[Array, Array]:
        log_det = np.zeros(len(x))
        tiling = Tiling(self.layers, len(x), x.shape[2], x.shape[1] - 1, self.runtime)
        conditions = self.conditions(tiling, mel, 0)
        for flow in self.flows:
            results = self._transform_flow(flow, x, tiling, conditions)
            for (item, columns), (rows, log_scales) in zip(tiling.tiles, results, strict=True):
                x[item, 1:, columns] = rows[..., 0]
                log_det[item] += log_scales.item()
            x = reorder(x, 1, flow.permutation, self.runtime)
        return x, log_det

    def device_bytes(self, samples: int, forward: bool) -> int:
        return 0

    def conditions(self, tiling: Tiling, mel: Array, first_column: int) -> list[Array]:
        made = {}

        def upsample(number: int) -> None:
            tile = tiling.tiles[number]
            start = first_column + tile.columns.start
            made[number] = self.upsampler.rows(mel[tile.item], start, tile.width)

        self.runtime.workers.for_each(upsample, range(len(tiling.tiles)))
        return [made[number] for number in sorted(made)]

    def _transform_flow(
        self, flow: Flow, x: Array, tiling: Tiling, conditions: list[Array]
    ) -> list[list[Array]]:
        rows = flow.condition_rows[1:]
        given = [
            {"condition": condition[rows], "target": x[item, 1:, columns, None].copy()}
            for (item, columns), condition in zip(tiling.tiles, conditions, strict=True)
        ]

        def step(layer: Layer, number: int, feeds: Feeds) -> list[Array]:
            feeds |= flow.weights[layer.depth] | given[number]
            return self.runtime.run_named(network.forward_program(layer, len(rows)), feeds)

        signal = [_as_signal(x[item, :-1, columns]) for item, columns in tiling.tiles]
        return tiling.run_layers(flow.layers, signal, step)


class Inverse(Decoder):
    """Undoes one flow a step, last flow first. The state is the folded signal."""

    def __init__(
        self,
        flows: list[Flow],
        tiling: Tiling,
        conditions: list[list[Feeds]],
        report: Callable[[float], object],
    ) -> None:
        """`conditions` has what the layers read of the condition, by tile and row."""
        self.flows, self.tiling, self.conditions, self.report = flows, tiling, conditions, report

    def initialize(self, inits: Array) -> tuple[None, Array, Array]:
        return None, inits, np.zeros(len(inits), bool)

    def step(
        self, time: Array, inputs: None, states: Array, **kwargs: Any
    ) -> tuple[None, Array, None, Array]:
        number = len(self.flows) - 1 - int(time[0])
        return None, self.undo(self.flows[number], states), None, np.full(len(states), number == 0)

    def undo(self, flow: Flow, z: Array, observe: Observer | None = None) -> Array:
        tiles = self.tiling.tiles
        x = reorder(z, 1, flow.permutation, self.tiling.runtime)
        caches = [
            [RowCache(layer.convolution, self.tiling.zero(layer, tile)) for layer in flow.layers]
            for tile in tiles
        ]
        signal = [_as_signal(x[item, :1, columns]) for item, columns in tiles]
        recovered = []
        for row in range(1, x.shape[1]):
            results = self._recover_row(flow, row, x, signal, caches, observe)
            signal = [result[0] for result in results]
            recovered.append([result[1] for result in results])
            self.report(1 / (len(self.flows) * (x.shape[1] - 1)))
        for row, parts in enumerate(recovered, 1):
            for (item, columns), part in zip(tiles, parts, strict=True):
                x[item, row, columns] = part.ravel()
        return x

    def _recover_row(
        self,
        flow: Flow,
        row: int,
        z: Array,
        signal: list[Array],
        caches: list[list[RowCache]],
        observe: Observer | None,
    ) -> list[list[Array]]:
        runtime, condition_row = self.tiling.runtime, flow.condition_rows[row]
        programs = [
            network.inverse_program(layer, layer.convolution.phase(row - 1))
            for layer in flow.layers
        ]
        targets = [z[item, None, row, columns, None] for item, columns in self.tiling.tiles]

        def step(layer: Layer, number: int, feeds: Feeds) -> list[Array]:
            if observe:
                observe(layer.depth, number, feeds["hidden"])
            cache = caches[number][layer.depth]
            feeds |= flow.weights[layer.depth] | cache.feeds()
            feeds |= self.conditions[number][condition_row]
            feeds["target"] = targets[number]
            hidden, affine, features, *carries = runtime.run_named(programs[layer.depth], feeds)
            cache.push(features, carries)
            return [hidden, affine]

        return self.tiling.run_layers(flow.layers, signal, step)
