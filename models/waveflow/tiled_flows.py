"""The flows on a CPU: a layer at a time, over tiles that stay in a core's cache."""

from collections.abc import Callable
from typing import Any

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


def _as_signal(rows: Array) -> Array:
    return np.stack([rows, np.ones_like(rows)], axis=-1)


class TiledFlows:
    def __init__(self, config: WaveFlowConfig, weights: dict[str, Array], runtime: Runtime) -> None:
        self.runtime = runtime
        self.layout = layout = config.model
        self.upsampler = Upsampler(config, weights, runtime)
        self.layers = network.lay_out_layers(layout)
        self.weights: list[list[Feeds]] = [
            [
                {name: np.ascontiguousarray(array, np.float32) for name, array in layer.items()}
                for layer in network.fold_flow(weights, flow, self.layers)
            ]
            for flow in range(layout.n_flows)
        ]
        self.permutations, self.condition_rows = network.row_orders(layout)

    def invert(
        self, mel: Array, z: Array, first_column: int, report: Callable[[float], object]
    ) -> Array:
        audio: Array = dynamic_decode(_Inverse(self, mel, first_column, report), z)[1]
        return audio

    def transform(self, mel: Array, x: Array) -> tuple[Array, Array]:
        log_det = np.zeros(len(x))
        tiling = Tiling(self.layers, len(x), x.shape[2], x.shape[1] - 1, self.runtime)
        conditions = self.conditions(tiling, mel, 0)
        for flow, permutation in enumerate(self.permutations):
            results = self._transform_flow(flow, x, tiling, conditions)
            for (item, columns), (rows, log_scales) in zip(tiling.tiles, results, strict=True):
                x[item, 1:, columns] = rows[..., 0]
                log_det[item] += log_scales.item()
            x = reorder(x, 1, permutation, self.runtime)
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
        self, flow: int, x: Array, tiling: Tiling, conditions: list[Array]
    ) -> list[list[Array]]:
        rows = self.condition_rows[flow][1:]
        given = [
            {"condition": condition[rows], "target": x[item, 1:, columns, None].copy()}
            for (item, columns), condition in zip(tiling.tiles, conditions, strict=True)
        ]

        def step(layer: Layer, number: int, feeds: Feeds) -> list[Array]:
            feeds |= self.weights[flow][layer.depth] | given[number]
            return self.runtime.run_named(network.forward_program(layer, len(rows)), feeds)

        signal = [_as_signal(x[item, :-1, columns]) for item, columns in tiling.tiles]
        return tiling.run_layers(signal, step)


class _Inverse(Decoder):
    """Undoes one flow a step, last flow first. The state is the folded signal."""

    def __init__(
        self, flows: TiledFlows, mel: Array, first_column: int, report: Callable[[float], object]
    ) -> None:
        self.flows, self.mel, self.first_column, self.report = flows, mel, first_column, report

    def initialize(self, inits: Array) -> tuple[None, Array, Array]:
        flows = self.flows
        self.tiling = Tiling(flows.layers, len(inits), inits.shape[2], 1, flows.runtime)
        self.conditions = [
            list(condition[:, None])
            for condition in flows.conditions(self.tiling, self.mel, self.first_column)
        ]
        return None, inits, np.zeros(len(inits), bool)

    def step(
        self, time: Array, inputs: None, states: Array, **kwargs: Any
    ) -> tuple[None, Array, None, Array]:
        flows, tiles = self.flows, self.tiling.tiles
        flow = flows.layout.n_flows - 1 - int(time[0])
        x = reorder(states, 1, flows.permutations[flow], flows.runtime)
        caches = [
            [RowCache(layer.convolution, self.tiling.zero(layer, tile)) for layer in flows.layers]
            for tile in tiles
        ]
        signal = [_as_signal(x[item, :1, columns]) for item, columns in tiles]
        recovered = []
        for row in range(1, x.shape[1]):
            results = self._recover_row(flow, row, x, signal, caches)
            signal = [result[0] for result in results]
            recovered.append([result[1] for result in results])
            self.report(1 / (flows.layout.n_flows * (x.shape[1] - 1)))
        for row, parts in enumerate(recovered, 1):
            for (item, columns), part in zip(tiles, parts, strict=True):
                x[item, row, columns] = part.ravel()
        return None, x, None, np.full(len(x), flow == 0)

    def _recover_row(
        self,
        flow: int,
        row: int,
        z: Array,
        signal: list[Array],
        caches: list[list[RowCache]],
    ) -> list[list[Array]]:
        flows, runtime = self.flows, self.flows.runtime
        condition_row = flows.condition_rows[flow][row]
        programs = [
            network.inverse_program(layer, layer.convolution.phase(row - 1))
            for layer in flows.layers
        ]
        targets = [z[item, None, row, columns, None] for item, columns in self.tiling.tiles]

        def step(layer: Layer, number: int, feeds: Feeds) -> list[Array]:
            cache = caches[number][layer.depth]
            feeds |= flows.weights[flow][layer.depth] | cache.feeds()
            feeds |= {
                "condition": self.conditions[number][condition_row],
                "target": targets[number],
            }
            hidden, affine, features, *carries = runtime.run_named(programs[layer.depth], feeds)
            cache.push(features, carries)
            return [hidden, affine]

        return self.tiling.run_layers(signal, step)
