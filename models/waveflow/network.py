"""One flow's network as a CPU runs it, described once for both directions.

Weights are fed, not stored in graphs, so all flows, lengths and models share a few sessions.
"""

from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from tensorserve.kernels.arrays import FLOAT64, Array
from tensorserve.kernels.runtime import ABSENT, Graph, Program, Value
from tensorserve.kernels.runtime.costs import waveflow as costs
from tensorserve.models.waveflow.config import HALVES, LAYERS, NetworkConfig
from tensorserve.models.waveflow.convolution import Convolution, Direct, Winograd

Feeds = dict[str, Array]

SIGNAL_CHANNELS = 2
"""The first layer reads the signal and a 1, into which the input projection is folded. The 1 is
zero-padded like any channel, which keeps the projection's bias out of the padding."""


class Layer(NamedTuple):
    depth: int
    convolution: Convolution
    channels: int
    padding: tuple[int, int]


def lay_out_layers(layout: NetworkConfig) -> list[Layer]:
    fast = layout.kernel_size == (3, 3) and layout.channels >= costs.WINOGRAD_MIN_CHANNELS
    return [
        Layer(
            index,
            (Winograd if fast and index else Direct)(
                layout.channels if index else SIGNAL_CHANNELS,
                layout.kernel_size,
                layout.dilations(index),
                paired=fast and index > 0,
            ),
            layout.channels,
            layout.width_padding(index),
        )
        for index in range(LAYERS)
    ]


def row_orders(layout: NetworkConfig) -> tuple[list[Array], list[Array]]:
    """For each flow, the order of the rows after it, and the condition's row for each row."""
    permutations = [np.array(layout.permutation(flow)) for flow in range(layout.n_flows)]
    condition_rows = [np.arange(layout.n_group)]
    for permutation in permutations[:-1]:
        condition_rows.append(condition_rows[-1][permutation])
    return permutations, condition_rows


class LayerWeights(NamedTuple):
    kernel: Array
    """(2 * channels, channels, height, width)."""
    condition: Array
    """(bands + 1, 2 * channels). The last row is the whole bias of the gate's arguments."""
    residual: Array
    residual_bias: Array
    head: Array
    """From the gate's output to its part of the log-scale and the shift."""


def read_flow(weights: dict[str, Array], flow: int) -> tuple[Array, list[LayerWeights], Array]:
    """In float64: the input projection with its bias as a second row, the layers with the output
    projection folded in, and the bias of the log-scale and the shift."""

    def read(name: str) -> tuple[Array, Array]:
        weight, bias = (weights[f"decoder.{flow}.{name}.{part}"] for part in ("weight", "bias"))
        return weight.astype(np.float64), bias.astype(np.float64)

    def matrix(name: str) -> tuple[Array, Array]:
        weight, bias = read(name)
        return weight[:, :, 0, 0].T, bias

    head, head_bias = matrix("output_proj")
    channels, layers = len(head), []
    for depth in range(LAYERS):
        kernel, bias = read(f"resnet.{depth}.conv")
        condition, condition_bias = matrix(f"resnet.{depth}.condition_proj")
        condition = np.vstack([condition, condition_bias + bias])
        out, out_bias = matrix(f"resnet.{depth}.out_proj")
        head_bias = head_bias + out_bias[channels:] @ head
        residual = out[:, :channels], out_bias[:channels]
        layers.append(LayerWeights(kernel, condition, *residual, out[:, channels:] @ head))
    return np.vstack(matrix("input_proj")), layers, head_bias


def fold_flow(weights: dict[str, Array], flow: int, layers: list[Layer]) -> list[dict[str, Array]]:
    """What to feed each layer. The first one's kernel has the input projection folded in."""
    lift, read, head_bias = read_flow(weights, flow)
    folded = []
    for layer, (kernel, condition, residual, bias, head) in zip(layers, read, strict=True):
        if layer.depth == 0:
            kernel = np.einsum("oipq,ci->ocpq", kernel, lift)
        own = {"residual": residual, "residual_bias": bias, "head": head}
        channels = layer.channels
        for half, part in zip(HALVES, (slice(channels), slice(channels, None)), strict=True):
            named = layer.convolution.weights(kernel[part]) | {"condition": condition[:, part]}
            own |= {f"{half}.{name}": array for name, array in named.items()}
        folded.append(own)
    folded[0] |= {"lift": lift, "affine": head_bias}
    return [
        {name: np.ascontiguousarray(array, np.float32) for name, array in own.items()}
        for own in folded
    ]


@lru_cache(maxsize=64)
def tile_feeds(layer: Layer, columns: int) -> Feeds:
    """The indices and zeros that a layer needs on a tile of this width."""
    left, right = layer.padding
    arrays: dict[str, Array] = layer.convolution.indices(columns) | {
        "left_columns": np.arange(-left, 0),
        "right_columns": np.arange(right),
        "zero": layer.convolution.zero(columns),
    }
    return {name: np.ascontiguousarray(array) for name, array in arrays.items()}


def _padded(graph: Graph, layer: Layer) -> Value:
    """The tile with as much of its neighbours as the kernel reaches."""

    def edge(side: str, width: int) -> list[Value]:
        if not width:
            return []
        columns = graph.input(np.int64, f"{side}_columns")
        return [graph.op("Gather", graph.input(name=side), columns, axis=1)]

    hidden = graph.input(name="hidden")
    return graph.concat(
        [*edge("left", layer.padding[0]), hidden, *edge("right", layer.padding[1])], 1
    )


def _gated_outputs(graph: Graph, layer: Layer, halves: list[Value], rows: int) -> list[Value]:
    """The next hidden rows, and the running sum of the log-scale and shift as (positions, 2).

    The last layer has no hidden rows to give, so it gives the log-scale and the shift.
    """

    def feed(name: str) -> Value:
        return graph.input(name=name)

    content, gate = layer.convolution.conditioned(graph, halves)
    gated = graph.op("Mul", graph.op("Tanh", content), graph.op("Sigmoid", gate))
    affine = graph.op("Gemm", gated, feed("head"), feed("affine"))
    if layer.depth == LAYERS - 1:
        by_row = graph.reshape(affine, rows, -1, 2)
        return [graph.op("Gather", by_row, graph.constant([part]), axis=2) for part in (0, 1)]
    hidden = feed("hidden") if layer.depth else graph.op("MatMul", feed("hidden"), feed("lift"))
    residual = graph.op("Gemm", gated, feed("residual"), feed("residual_bias"))
    return [graph.op("Add", hidden, graph.reshape(residual, rows, -1, layer.channels)), affine]


@cache
def inverse_program(layer: Layer, phase: int) -> Program:
    """One row. Gives what the next layer reads, then the features and carries to cache.

    The last layer recovers the next row of the signal, for the first layer to read.
    """
    graph = Graph(store_constants=True)
    features = layer.convolution.features(graph, _padded(graph, layer))
    halves, carries = layer.convolution.combine_cached(graph, features, phase)
    outputs = _gated_outputs(graph, layer, halves, rows=1)
    if layer.depth == LAYERS - 1:
        log_scale, shift = outputs
        centred = graph.op("Sub", graph.input(name="target"), shift)
        row = graph.op("Mul", centred, graph.op("Exp", graph.op("Neg", log_scale)))
        one = graph.constant(1, np.float32)
        outputs = [graph.op("Pad", row, graph.constant([0, 0, 0, 0, 0, 1]), one), row]
    return graph.finish(*outputs, features, *carries)


@cache
def forward_program(layer: Layer, rows: int) -> Program:
    """All rows at once. The last layer gives the transformed rows and the sum of the log-scales."""
    graph = Graph(store_constants=True)
    convolution = layer.convolution
    features = convolution.features(graph, _padded(graph, layer))
    window = []
    for back in range(convolution.kernel[0] - 1, 0, -1):
        # A negative pad crops, so this shifts the rows down and fills in zeros.
        lag = back * convolution.dilation[0]
        pads = graph.constant([lag, -lag]), ABSENT, graph.constant([0])
        window.append(
            graph.op("Pad", features, *pads) if lag < rows else graph.op("Sub", features, features)
        )
    outputs = _gated_outputs(graph, layer, convolution.combine(graph, [*window, features]), rows)
    if layer.depth == LAYERS - 1:
        log_scale, shift = outputs
        scaled = graph.op("Mul", graph.input(name="target"), graph.op("Exp", log_scale))
        exact = graph.cast(log_scale, FLOAT64)
        outputs = [graph.op("Add", scaled, shift), graph.op("ReduceSum", exact)]
    return graph.finish(*outputs)
