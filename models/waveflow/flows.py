"""The stack of flows, run forward and in reverse on a signal folded to (batch, rows, columns)."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.runtime import Runtime, Tensor
from tensorserve.kernels.shuffle.reordering import reorder
from tensorserve.models.decoding import Decoder, dynamic_decode
from tensorserve.models.waveflow import network
from tensorserve.models.waveflow.config import WaveFlowConfig
from tensorserve.models.waveflow.convolution import RowCache
from tensorserve.models.waveflow.network import Feeds, Layer
from tensorserve.models.waveflow.tiles import Tiling
from tensorserve.models.waveflow.upsampler import Upsampler

progress_listener: ContextVar[Callable[[float], object] | None] = ContextVar(
    "progress", default=None
)
"""Called with each share of a synthesis as it is done."""


def _as_signal(rows: Array) -> Array:
    return np.stack([rows, np.ones_like(rows)], axis=-1)


class Flows:
    """A model's weights on the device. Holds no state, so it serves many calls at once."""

    def __init__(self, config: WaveFlowConfig, weights: dict[str, Array], runtime: Runtime) -> None:
        self.runtime = runtime
        self.layout = layout = config.model
        self.upsampler = Upsampler(config, weights)
        self.layers = network.lay_out_layers(layout, runtime.tuned_for_cpu)
        self.weights: list[list[Feeds]] = [
            [
                {name: runtime.to_device(array.astype(np.float32)) for name, array in layer.items()}
                for layer in network.fold_flow(weights, flow, self.layers)
            ]
            for flow in range(layout.n_flows)
        ]
        self.permutations = [np.array(layout.permutation(k)) for k in range(layout.n_flows)]
        self.condition_rows = [np.arange(layout.n_group)]
        """For each flow, which row of the condition belongs to each row of the signal."""
        for permutation in self.permutations[:-1]:
            self.condition_rows.append(self.condition_rows[-1][permutation])

    def invert(self, mel: Array, z: Array, first_column: int = 0) -> Array:
        """The audio for noise (batch, samples) that starts at a column of the mel's condition."""
        inverse = _Inverse(self, mel, first_column)
        _, audio = dynamic_decode(inverse, self._fold(z))
        return self._unfold(audio)

    def transform(self, mel: Array, audio: Array) -> tuple[Array, Array]:
        """z and each item's log-determinant."""
        x, log_det = self._fold(audio), np.zeros(len(audio))
        tiling = Tiling(self.layers, len(x), x.shape[2], x.shape[1] - 1, self.runtime)
        conditions = self.conditions(tiling, mel, 0)
        for flow, permutation in enumerate(self.permutations):
            results = self._transform_flow(flow, x, tiling, conditions)
            for (item, columns), (rows, log_scales) in zip(tiling.tiles, results, strict=True):
                x[item, 1:, columns] = self.runtime.to_host(rows)[..., 0]
                log_det[item] += self.runtime.to_host(log_scales).item()
            x = reorder(x, 1, permutation, self.runtime)
        return self._unfold(x), log_det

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
    ) -> list[list[Tensor]]:
        put = self.runtime.to_device
        rows = self.condition_rows[flow][1:]
        given = [
            {"condition": put(condition[rows]), "target": put(x[item, 1:, columns, None])}
            for (item, columns), condition in zip(tiling.tiles, conditions, strict=True)
        ]

        def step(layer: Layer, number: int, feeds: Feeds) -> list[Tensor]:
            feeds |= self.weights[flow][layer.depth] | given[number]
            return self.runtime.run_on_device(network.forward_program(layer, len(rows)), feeds)

        signal = [put(_as_signal(x[item, :-1, columns])) for item, columns in tiling.tiles]
        return tiling.run_layers(signal, step)

    def _fold(self, signal: Array) -> Array:
        return signal.reshape(len(signal), -1, self.layout.n_group).swapaxes(1, 2).copy()

    def _unfold(self, rows: Array) -> Array:
        return rows.swapaxes(1, 2).copy().reshape(len(rows), -1)


class _Inverse(Decoder):
    """Undoes one flow a step, last flow first. The state is the folded signal."""

    def __init__(self, flows: Flows, mel: Array, first_column: int) -> None:
        self.flows, self.mel, self.first_column = flows, mel, first_column

    def initialize(self, inits: Array) -> tuple[None, Array, Array]:
        flows = self.flows
        self.tiling = Tiling(flows.layers, len(inits), inits.shape[2], 1, flows.runtime)
        self.conditions = [
            [flows.runtime.to_device(row[None]) for row in condition]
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
        signal = [
            flows.runtime.to_device(_as_signal(x[item, :1, columns])) for item, columns in tiles
        ]
        recovered = []
        for row in range(1, x.shape[1]):
            results = self._recover_row(flow, row, x, signal, caches)
            signal = [result[0] for result in results]
            recovered.append([result[1] for result in results])
            if report := progress_listener.get():
                report(1 / (flows.layout.n_flows * (x.shape[1] - 1)))
        for row, parts in enumerate(recovered, 1):
            for (item, columns), part in zip(tiles, parts, strict=True):
                x[item, row, columns] = flows.runtime.to_host(part).ravel()
        return None, x, None, np.full(len(x), flow == 0)

    def _recover_row(
        self,
        flow: int,
        row: int,
        z: Array,
        signal: list[Tensor],
        caches: list[list[RowCache]],
    ) -> list[list[Tensor]]:
        flows, runtime = self.flows, self.flows.runtime
        condition_row = flows.condition_rows[flow][row]
        programs = [
            network.inverse_program(layer, layer.convolution.phase(row - 1))
            for layer in flows.layers
        ]
        targets = [
            runtime.to_device(z[item, None, row, columns, None])
            for item, columns in self.tiling.tiles
        ]

        def step(layer: Layer, number: int, feeds: Feeds) -> list[Tensor]:
            cache = caches[number][layer.depth]
            feeds |= flows.weights[flow][layer.depth] | cache.feeds()
            feeds |= {
                "condition": self.conditions[number][condition_row],
                "target": targets[number],
            }
            hidden, affine, features, *carries = runtime.run_on_device(programs[layer.depth], feeds)
            cache.push(features, carries)
            return [hidden, affine]

        return self.tiling.run_layers(signal, step)
