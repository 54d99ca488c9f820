"""A layer's convolution and its condition in 8-bit products.

Every scale is fixed beforehand and whole numbers add up exactly, so a column's result does not
depend on which others are computed with it.
"""

import numpy as np

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.runtime import ABSENT, Graph, Value
from tensorserve.models.waveflow import row_pairs
from tensorserve.models.waveflow.config import HALVES
from tensorserve.models.waveflow.convolution import Direct

ZERO = 128
"""The byte that stands for 0."""
LEVELS = 127
"""Of an input, on each side of 0."""
_WEIGHT_LEVELS = 64
"""Without VNNI, x86 adds two products in 16 bits, which saturate above 2 * 255 * 64."""


def to_bytes(graph: Graph, x: Value, step: Value) -> Value:
    return graph.op("QuantizeLinear", x, step, graph.constant(ZERO, np.uint8))


class Quantized(Direct):
    def rounded(
        self, kernel: Array, condition: Array, steps: dict[str, float], mean: Array
    ) -> dict[str, Array]:
        """What to feed for one half.

        `condition` multiplies the condition's bytes, and ends in the bias. `steps` is what a step
        of each product's input is worth, and `mean` is the mean of each input channel.
        """
        matrices = self.weights(kernel)
        if self.paired:
            matrices = row_pairs.weights(*np.split(matrices["kernel"], 3))
        feeds = {}
        for name, matrix in matrices.items():
            exact, bias = matrix * steps[name], np.zeros(len(kernel))
            if self._reads_condition(name):
                exact, bias = np.vstack([exact, condition[:-1]]), condition[-1]
            scale = np.maximum(np.abs(exact).max(axis=0) / _WEIGHT_LEVELS, 1e-30)
            whole = np.rint(exact / scale)
            if share := {"kernel": 1, "sum": 2}.get(name):
                # What rounding the weights does to the inputs' mean is put right in the bias.
                error = (exact - whole * scale)[: len(matrix)].reshape(-1, len(mean), len(kernel))
                bias = bias + share * mean / steps[name] @ error.sum(axis=0)
            feeds[name] = np.ascontiguousarray(whole, np.int8)
            feeds[f"{name}.scale"] = scale.astype(np.float32)
            feeds[f"{name}.bias"] = bias.astype(np.float32)
        return feeds

    def features(self, graph: Graph, padded: Value) -> Value:
        if self.paired:
            return padded
        return self._taps(graph, "kernel", padded)

    def zero(self, columns: int) -> Array:
        if self.paired:
            return np.zeros(1, np.float32)
        return np.full((1, columns, self.kernel[1] * self.channels), ZERO, np.uint8)

    def combine(self, graph: Graph, window: list[Value]) -> list[Value]:
        return self._multiply(graph, "kernel", window)

    def combine_cached(
        self, graph: Graph, own: Value, phase: int
    ) -> tuple[list[Value], list[Value]]:
        if not self.paired:
            return super().combine_cached(graph, own, phase)

        def multiply(name: str, mixed: Value) -> list[Value]:
            return self._multiply(graph, name, [self._taps(graph, name, mixed)])

        return row_pairs.combine(graph, own, phase, multiply)

    def conditioned(self, graph: Graph, halves: list[Value]) -> list[Value]:
        """The products have read the condition with the taps."""
        return halves

    def _reads_condition(self, product: str) -> bool:
        return not self.paired or product in row_pairs.UNSHARED

    def _taps(self, graph: Graph, product: str, padded: Value) -> Value:
        row = to_bytes(graph, padded, graph.input(name=f"{product}.step"))
        return graph.reshape(super().features(graph, row), 0, 0, -1)

    def _multiply(self, graph: Graph, product: str, parts: list[Value]) -> list[Value]:
        if self._reads_condition(product):
            parts = [*parts, graph.input(np.uint8, "condition_bytes")]
        taps = graph.op("Flatten", graph.concat(parts, 2), axis=2)
        one, zero = graph.constant(1, np.float32), graph.constant(ZERO, np.uint8)
        halves = []
        for half in HALVES:
            matrix = graph.input(np.int8, f"{half}.{product}")
            scale, bias = (graph.input(name=f"{half}.{product}.{x}") for x in ("scale", "bias"))
            halves.append(
                graph.op("MatMulIntegerToFloat", taps, matrix, one, scale, zero, ABSENT, bias)
            )
        return halves
