"""The flows with `precision="int8"`, made from the float32 ones by watching them speak."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache

import numpy as np

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.runtime import Graph, Program
from tensorserve.kernels.runtime.costs import waveflow as costs
from tensorserve.models.decoding import dynamic_decode
from tensorserve.models.waveflow import row_pairs
from tensorserve.models.waveflow.config import HALVES
from tensorserve.models.waveflow.convolution import Winograd
from tensorserve.models.waveflow.network import Feeds, Layer
from tensorserve.models.waveflow.quantized import LEVELS, Quantized, to_bytes
from tensorserve.models.waveflow.tiled_flows import Flow, Inverse, TiledFlows
from tensorserve.models.waveflow.tiles import Tiling

_HEADROOM = 1.25
"""Values up to this many times the probe's largest are not clipped."""
_TINY = 1e-12
"""Stands in for the range of a value that never moves."""
_MAX_ERROR = 1e-3
"""Of the power of a flow's result. The flow that makes a voice's pitch feeds its errors back to
itself and lies far above this, where the others lie well below."""
_MAX_UNROUNDED = 0.25
"""The share of the flows that may stay in float32 for being above it."""


class QuantizedFlows:
    """Synthesis only. A flow's first layer reads the signal itself, and so stays in float32."""

    def __init__(self, exact: TiledFlows, mel: Array, z: Array) -> None:
        """The scales are set by what `exact` computes for this mel and folded noise."""
        self._exact, self._runtime = exact, exact.runtime
        self._layers = [exact.layers[0], *map(_quantized, exact.layers[1:])]
        tiling = self._fixed_tiling(z)
        conditions = exact.conditions(tiling, mel, 0)
        bands = np.hstack(conditions)[..., :-1]
        low, high = bands.min(axis=(0, 1)), bands.max(axis=(0, 1))
        self._band_centres = (high + low) / 2
        self._band_steps = np.maximum((high - low) / 2, _TINY) * np.float32(_HEADROOM / LEVELS)
        inverse = Inverse(exact.flows, tiling, self._by_row(conditions), lambda share: None)
        self.flows, errors = list(exact.flows), np.zeros(len(exact.flows))
        for number, flow in reversed(list(enumerate(exact.flows))):
            x, hidden = _watch(inverse, flow, z)
            self.flows[number] = rounded = self._round_flow(flow, hidden)
            errors[number] = np.var(inverse.undo(rounded, z) - x) / max(np.var(x), _TINY)
            z = x
        for number in np.argsort(-errors)[: int(_MAX_UNROUNDED * len(errors))]:
            if errors[number] > _MAX_ERROR:
                self.flows[number] = exact.flows[number]

    def invert(
        self, mel: Array, z: Array, first_column: int, report: Callable[[float], object]
    ) -> Array:
        if any(isinstance(flow.layers[-1].convolution, Winograd) for flow in self.flows):
            tiling = self._fixed_tiling(z)
        else:
            tiling = Tiling(self._layers, len(z), z.shape[2], 1, self._runtime)
        conditions = self._by_row(self._exact.conditions(tiling, mel, first_column))
        audio: Array = dynamic_decode(Inverse(self.flows, tiling, conditions, report), z)[1]
        return audio

    def _fixed_tiling(self, z: Array) -> Tiling:
        """The same for any threads and batch. Winograd's last bit depends on where tiles begin,
        and rounding to bytes would magnify that."""
        return Tiling(self._exact.layers, len(z), z.shape[2], 1, self._runtime, threads=1)

    def _by_row(self, conditions: list[Array]) -> list[list[Feeds]]:
        rows = [[{"condition": row} for row in condition[:, None]] for condition in conditions]

        def add_bytes(feeds: Feeds) -> None:
            [feeds["condition_bytes"]] = self._runtime.run(
                _condition_program(), feeds["condition"], self._band_centres, self._band_steps
            )

        self._runtime.workers.for_each(add_bytes, [feeds for tile in rows for feeds in tile])
        return rows

    def _round_flow(self, flow: Flow, hidden: list[Array]) -> Flow:
        # A product has one scale for its input, so the channels are first brought to like sizes.
        peaks = np.maximum([np.abs(rows).max(axis=(0, 1)) for rows in hidden[1:]], _TINY)
        sizes = (peaks / peaks.max(axis=1, keepdims=True)).max(axis=0)
        weights = []
        for layer, old, rows in zip(self._layers, flow.weights, hidden, strict=True):
            feeds = {
                name: array / sizes if name in ("lift", "residual", "residual_bias") else array
                for name, array in old.items()
            }
            if layer.depth:
                feeds |= self._round_layer(layer, old, rows / sizes, sizes)
            weights.append(feeds)
        return flow._replace(layers=self._layers, weights=weights)

    def _round_layer(self, layer: Layer, old: Feeds, rows: Array, sizes: Array) -> Feeds:
        convolution = layer.convolution
        assert isinstance(convolution, Quantized)
        steps = {
            product: max(float(np.abs(read).max()), _TINY) * _HEADROOM / LEVELS
            for product, read in _product_inputs(convolution, rows).items()
        }
        feeds = {f"{product}.step": np.array(step, np.float32) for product, step in steps.items()}
        for half in HALVES:
            named = {name.removeprefix(f"{half}."): array for name, array in old.items()}
            kernel = self._exact.layers[layer.depth].convolution.kernel_of(named)
            bands, bias = named["condition"][:-1], named["condition"][-1]
            bias = bias + (bands * self._band_centres[:, None]).sum(axis=0)
            condition = np.vstack([bands * self._band_steps[:, None], bias])
            rounded = convolution.rounded(
                kernel * sizes[:, None, None], condition, steps, rows.mean(axis=(0, 1))
            )
            feeds |= {f"{half}.{name}": array for name, array in rounded.items()}
        return feeds


def _watch(inverse: Inverse, flow: Flow, z: Array) -> tuple[Array, list[Array]]:
    """Undo a flow, and also give the (rows, columns, channels) that each of its layers read."""
    seen = defaultdict(list)
    x = inverse.undo(flow, z, lambda depth, tile, row: seen[depth, tile].append(row[0]))
    tiles = range(len(inverse.tiling.tiles))
    return x, [np.hstack([seen.pop((layer.depth, n)) for n in tiles]) for layer in flow.layers]


def _quantized(layer: Layer) -> Layer:
    old = layer.convolution
    paired = old.kernel[0] == 3 and old.channels >= costs.INT8_PAIRS_MIN_CHANNELS
    return layer._replace(convolution=Quantized(old.channels, old.kernel, old.dilation, paired))


def _product_inputs(convolution: Quantized, rows: Array) -> dict[str, Array]:
    """But for their signs."""
    if not convolution.paired:
        return {"kernel": rows}
    inputs = {}
    for product, (operator, back) in row_pairs.MIXES.items():
        above = np.pad(rows, [(back * convolution.dilation[0], 0), (0, 0), (0, 0)])[: len(rows)]
        inputs[product] = rows + above if operator == "Add" else rows - above
    return inputs


@cache
def _condition_program() -> Program:
    graph = Graph(store_constants=True)
    bands = graph.slice(graph.input(), 2, 0, -1)
    in_steps = graph.op("Div", graph.op("Sub", bands, graph.input()), graph.input())
    return graph.finish(to_bytes(graph, in_steps, graph.constant(1, np.float32)))
