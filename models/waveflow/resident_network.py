"""One flow's network as a GPU runs it: one graph a flow, and seven kernels a layer.

The columns of all items form one axis of *positions*. A row's *state* is (positions, width): the
hidden channels, the log-scale and shift summed so far, and a 1 that stands in for the biases.
One Gather lays out all that a layer reads, for one matrix product. Taps that fall outside an
item read a last, spare position. That one reads only itself, and so stays zero.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.runtime import Graph, Program, Value
from tensorserve.models.waveflow.config import LAYERS, NetworkConfig, WaveFlowConfig
from tensorserve.models.waveflow.network import read_flow
from tensorserve.models.waveflow.upsampler import upsample

_OUTSIDE = -(2**30)
"""The spare position's column."""


class Shapes(NamedTuple):
    layout: NetworkConfig
    bands: int

    @property
    def width(self) -> int:
        """A multiple of four, so that every position starts on 16 bytes."""
        return -(-(self.layout.channels + 3) // 4) * 4

    @property
    def chunks(self) -> int:
        """A row's condition and its 1 are cut to the state's width. CUDA joins tensors of one
        size in one kernel, but uploads tables to join any others."""
        return -(-(self.bands + 1) // self.width)

    @property
    def taps(self) -> int:
        height, width = self.layout.kernel_size
        return height * width + self.chunks


def flow_weights(shapes: Shapes, weights: dict[str, Array], flow: int) -> dict[str, Array]:
    channels, width = shapes.layout.channels, shapes.width
    lift, layers, head_bias = read_flow(weights, flow)

    def widened(array: Array) -> Array:
        return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, width - array.shape[-1])])

    named = {"lift": widened(lift[:1]), "start": widened(np.hstack([lift[1], head_bias, 1])[None])}
    residual_bias = np.zeros(channels)
    for depth, layer in enumerate(layers):
        taps = layer.kernel.transpose(2, 3, 1, 0).reshape(-1, channels, 2 * channels)
        kernel: Array = np.zeros((shapes.taps, width, 2 * channels))
        kernel[: len(taps), :channels] = taps
        kernel[: len(taps), channels + 2] = residual_bias @ taps
        kernel = kernel.reshape(-1, 2 * channels)
        kernel[len(taps) * width :][: shapes.bands + 1] = layer.condition
        kernel[:, channels:] /= 2
        out = widened(np.hstack([layer.residual, layer.head])) / 2
        named |= {f"kernel{depth}": kernel, f"out{depth}": np.vstack([out, out])}
        residual_bias = residual_bias + layer.residual_bias
    return {name: array.astype(np.float32) for name, array in named.items()}


def condition_program(config: WaveFlowConfig, weights: dict[str, Array]) -> Program:
    """From frames, and the first and last sample wanted, to every chunk of every row."""
    shapes, rows = Shapes(config.model, config.data.n_mels), config.model.n_group
    graph = Graph()
    samples = upsample(graph, graph.input(name="frames"), config, weights)
    bounds = graph.input(np.int64, "first"), graph.input(np.int64, "last")
    wanted = graph.op("Slice", samples, *bounds, graph.constant([1]))
    pads = graph.constant([0, 0, 0, 1, 0, shapes.chunks * shapes.width - shapes.bands])
    folded = graph.reshape(wanted, -1, rows, shapes.bands)
    padded = graph.op("Flatten", graph.op("Pad", folded, pads, graph.constant(1, np.float32)))
    starts = range(0, rows * shapes.chunks * shapes.width, shapes.width)
    return graph.finish(*(graph.slice(padded, 1, start, start + shapes.width) for start in starts))


def taps_feeds(shapes: Shapes, batch: int, columns: int, rows: int) -> dict[str, Array]:
    """For `taps_program`, where that many rows are computed at once."""
    layout, positions = shapes.layout, batch * columns + 1
    height, width = layout.kernel_size
    sideways = np.zeros((LAYERS, 1, 1, shapes.taps), np.int32)
    offsets = np.zeros_like(sideways)
    for depth in range(LAYERS):
        down, along = layout.dilations(depth)
        shifts = np.tile(np.arange(width) * along - layout.width_padding(depth)[0], height)
        # Alone, a row is joined after those above it. Together, they lie before it in its state.
        above = np.arange(height) if rows == 1 else np.arange(1 - height, 1) * down
        chunks = above[-1] + rows * np.arange(1, shapes.chunks + 1)
        sideways[depth, ..., : len(shifts)] = shifts
        offsets[depth] = np.append(above.repeat(width), chunks) * positions + sideways[depth]
    feeds = {
        "column": np.append(np.tile(np.arange(columns), batch), _OUTSIDE)[:, None],
        "position": np.arange(positions)[:, None],
        "row_start": np.arange(rows)[:, None, None] * positions,
        "columns": np.array(columns),
        "spare": np.array(positions - 1),
        "sideways": sideways,
        "offsets": offsets,
    }
    return {name: array.astype(np.int32) for name, array in feeds.items()}


@cache
def taps_program() -> Program:
    """Where each layer reads, as (rows, positions, taps), and a mask without the spare position.

    These are many times the size of the audio, so they are made on the device.
    """
    graph = Graph(store_constants=True)

    def feed(name: str) -> Value:
        return graph.input(np.int32, name)

    def natural(x: Value) -> Value:
        return graph.op("Greater", x, graph.constant(-1, np.int32))

    column = graph.op("Add", feed("column"), feed("sideways"))
    inside = graph.op("And", natural(column), graph.op("Less", column, feed("columns")))
    read = graph.op("Add", graph.op("Add", feed("row_start"), feed("position")), feed("offsets"))
    taps = graph.op("Where", graph.op("And", inside, natural(read)), read, feed("spare"))
    layers = [graph.op("Gather", taps, graph.constant(depth, np.int32)) for depth in range(LAYERS)]
    return graph.finish(*layers, graph.cast(natural(feed("column")), np.dtype(np.float32)))


class _Network:
    """Builds the network over a signal of (rows, positions, 1), one row or all at a time."""

    def __init__(self, shapes: Shapes) -> None:
        self.graph = graph = Graph(store_constants=True)
        self._shapes, channels = shapes, shapes.layout.channels
        self._start = graph.op("Mul", graph.input(name="mask"), graph.input(name="start"))
        self._swap = graph.constant([0, channels, 0, -channels]), graph.constant(1, np.float32)
        self._states: list[list[Value]] = [[] for _ in range(LAYERS)]
        self._zero = graph.op("Sub", self._start, self._start)

    def next_row(self, above: Value, row: int) -> list[Value]:
        """The log-scale and shift of a row, from the row above it and the calls before."""
        layout, state = self._shapes.layout, self._lift(above)
        for depth, states in enumerate(self._states):
            states.append(state)
            lags = np.arange(layout.kernel_size[0])[::-1] * layout.dilations(depth)[0]
            window = [states[-1 - lag] if lag < len(states) else self._zero for lag in lags]
            state = self._layer(depth, state, [*window, *self._condition(row)])
        return self._affine(state)

    def all_rows(self, above: Value) -> list[Value]:
        rows = map(self._condition, range(1, self._shapes.layout.n_group))
        chunks = [self.graph.concat(list(parts), 0) for parts in zip(*rows, strict=True)]
        state = self._lift(above)
        for depth in range(LAYERS):
            state = self._layer(depth, state, [state, *chunks])
        return self._affine(state)

    def _condition(self, row: int) -> list[Value]:
        chunks = range(self._shapes.chunks)
        return [self.graph.input(name=f"condition{row}.{chunk}") for chunk in chunks]

    def _lift(self, signal: Value) -> Value:
        graph = self.graph
        lifted = graph.op("Add", graph.op("Mul", signal, graph.input(name="lift")), self._start)
        return graph.op("Flatten", lifted, axis=-1)

    def _layer(self, depth: int, state: Value, sources: list[Value]) -> Value:
        graph = self.graph
        taps = graph.op("Gather", graph.concat(sources, 0), graph.input(np.int32, f"taps{depth}"))
        product = graph.op(
            "MatMul", graph.op("Flatten", taps, axis=2), graph.input(name=f"kernel{depth}")
        )
        # With t = tanh(a) and u = tanh(b / 2), tanh(a) * sigmoid(b) is (t + t * u) / 2. So
        # [t, u] is multiplied by [1, t], and the next product adds up the halves.
        both = graph.op("Tanh", product)
        gated = graph.op("Mul", both, graph.op("Pad", both, *self._swap))
        return graph.op("Gemm", gated, graph.input(name=f"out{depth}"), state)

    def _affine(self, state: Value) -> list[Value]:
        first = self._shapes.layout.channels
        return [self.graph.slice(state, 1, channel, channel + 1) for channel in (first, first + 1)]


@cache
def inverse_program(shapes: Shapes) -> Program:
    network = _Network(shapes)
    graph = network.graph
    z = graph.op("Gather", graph.input(name="signal"), graph.input(np.int32, "permutation"))
    rows = [graph.slice(z, 0, 0, 1)]
    for row in range(1, shapes.layout.n_group):
        log_scale, shift = network.next_row(rows[-1], row)
        centred = graph.op("Sub", graph.slice(z, 0, row, row + 1), shift)
        rows.append(graph.op("Div", centred, graph.op("Exp", log_scale)))
    return graph.finish(graph.concat(rows, 0))


@cache
def forward_program(shapes: Shapes, by_row: bool) -> Program:
    """Gives the signal, and `log_scales` with this flow's added at each position."""
    network, rows = _Network(shapes), shapes.layout.n_group
    graph = network.graph
    x = graph.input(name="signal")
    if by_row:
        each = [network.next_row(graph.slice(x, 0, row - 1, row), row) for row in range(1, rows)]
        affine = [graph.concat(list(parts), 0) for parts in zip(*each, strict=True)]
    else:
        affine = network.all_rows(graph.slice(x, 0, 0, -1))
    log_scale, shift = (graph.reshape(part, rows - 1, -1, 1) for part in affine)
    scaled = graph.op("Mul", graph.slice(x, 0, 1), graph.op("Exp", log_scale))
    z = graph.concat([graph.slice(x, 0, 0, 1), graph.op("Add", scaled, shift)], 0)
    ones = graph.constant(np.ones((1, rows - 1)), np.float32)
    return graph.finish(
        graph.op("Gather", z, graph.input(np.int32, "permutation")),
        graph.op("Gemm", ones, graph.op("Flatten", log_scale), graph.input(name="log_scales")),
    )
