"""Ways to compute a layer's dilated convolution on (rows, columns, channels).

Each first turns a row into *features*, which is all that later rows need of it, and then
combines the features of the rows under the kernel.
"""

from abc import ABC, abstractmethod
from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.runtime import Graph, Value
from tensorserve.models.waveflow import row_pairs
from tensorserve.models.waveflow.config import HALVES


@dataclass(frozen=True)
class Convolution(ABC):
    channels: int
    """Of the input."""
    kernel: tuple[int, int]
    dilation: tuple[int, int]
    paired: bool = False
    """Whether rows that come one at a time share products, as `row_pairs` describes."""

    @abstractmethod
    def weights(self, kernel: Array) -> dict[str, Array]:
        """What to feed for one half's (out, in, height, width) kernel."""

    @abstractmethod
    def kernel_of(self, weights: dict[str, Array]) -> Array:
        """Undoes `weights`, so that no second copy need be kept."""

    @abstractmethod
    def indices(self, columns: int) -> dict[str, Array]:
        """What to feed for a tile of this width."""

    @abstractmethod
    def features(self, graph: Graph, padded: Value) -> Value: ...

    @abstractmethod
    def zero(self, columns: int) -> Array:
        """The features of a row above the first."""

    @abstractmethod
    def combine(self, graph: Graph, window: list[Value]) -> list[Value]:
        """Both halves as (positions, channels), from the features under the kernel's rows."""

    def conditioned(self, graph: Graph, halves: list[Value]) -> list[Value]:
        """With the condition's projection and the bias added."""
        condition = graph.op("Flatten", graph.input(name="condition"), axis=2)
        return [
            graph.op("Gemm", condition, graph.input(name=f"{half}.condition"), convolved)
            for half, convolved in zip(HALVES, halves, strict=True)
        ]

    def phase(self, row: int) -> int:
        """Rows of the same phase share a graph."""
        return row // self.dilation[0] % 2 if self.paired else 0

    def combine_cached(
        self, graph: Graph, own: Value, phase: int
    ) -> tuple[list[Value], list[Value]]:
        """Both halves for one row, from what `RowCache` feeds, and the carries that it keeps."""
        past = [graph.input(own.dtype, f"past{back}") for back in range(self.kernel[0] - 1, 0, -1)]
        return self.combine(graph, [*past, own]), []


class Direct(Convolution):
    """One matrix product over every tap. Suits any kernel, and few channels."""

    def weights(self, kernel: Array) -> dict[str, Array]:
        return {"kernel": kernel.transpose(2, 3, 1, 0).reshape(-1, len(kernel))}

    def kernel_of(self, weights: dict[str, Array]) -> Array:
        return weights["kernel"].reshape(*self.kernel, self.channels, -1).transpose(3, 2, 0, 1)

    def indices(self, columns: int) -> dict[str, Array]:
        return {"taps": np.arange(columns)[:, None] + np.arange(self.kernel[1]) * self.dilation[1]}

    def features(self, graph: Graph, padded: Value) -> Value:
        return graph.op("Gather", padded, graph.input(np.int64, "taps"), axis=1)

    def zero(self, columns: int) -> Array:
        return np.zeros((1, columns, self.kernel[1], self.channels), np.float32)

    def combine(self, graph: Graph, window: list[Value]) -> list[Value]:
        taps = graph.op("Flatten", graph.concat(window, 2), axis=2)
        return [graph.op("MatMul", taps, graph.input(name=f"{half}.kernel")) for half in HALVES]


def _toom_cook(points: list[float], taps: int) -> tuple[Array, Array, Array]:
    """Matrices for which `out @ ((kernel @ g) * (data @ d))` correlates d with g.

    Correlation is the transpose of a polynomial product, evaluated at `points` and infinity.
    """

    def evaluate(terms: int) -> Array:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    size = len(points) + 1
    data = np.linalg.inv(evaluate(size)).T
    # Moving each row's scale to the kernel leaves constants that float32 holds exactly.
    differences = np.subtract.outer(points, points) + np.eye(len(points))
    scale = np.append(differences.prod(axis=1), 1)[:, None]
    return evaluate(size - taps + 1).T, evaluate(taps) / scale, np.round(data * scale, 10)


_OUT, _KERNEL, _DATA = _toom_cook([0, 1, -1, 2, -2, 0.5, -0.5], taps=3)
OUTPUTS, POINTS = _OUT.shape


class Winograd(Convolution):
    """A 3x3 kernel with a third of the multiplications.

    Along a row, F(6,3) makes six outputs from eight products. Down the rows, they go in pairs.
    """

    def weights(self, kernel: Array) -> dict[str, Array]:
        return row_pairs.weights(*np.tensordot(_KERNEL, kernel, (1, 3)).transpose(3, 0, 2, 1))

    def kernel_of(self, weights: dict[str, Array]) -> Array:
        rows = np.stack([weights["top"], weights["sum"] - weights["difference"], weights["own"]])
        return np.tensordot(np.linalg.pinv(_KERNEL), rows, (1, 1)).transpose(3, 2, 1, 0)

    def indices(self, columns: int) -> dict[str, Array]:
        step = self.dilation[1]
        column = np.arange(columns)
        place = column // step % OUTPUTS
        starts = column[place == 0]
        taps = starts + np.arange(POINTS)[:, None] * step
        # The last groups may overhang the tile; what they compute there is never read.
        return {
            "taps": np.minimum(taps, columns + 2 * step - 1),
            "column_order": place * len(starts) + np.searchsorted(starts, column - place * step),
        }

    def features(self, graph: Graph, padded: Value) -> Value:
        taps = graph.op("Gather", padded, graph.input(np.int64, "taps"), axis=1)
        return graph.op("MatMul", graph.constant(_DATA, np.float32), graph.reshape(taps, 0, 0, -1))

    def zero(self, columns: int) -> Array:
        return np.zeros(1, np.float32)

    def combine(self, graph: Graph, window: list[Value]) -> list[Value]:
        stacked = graph.concat([self._split(graph, features) for features in window], 3)
        products = []
        for half in HALVES:
            top, own, plus, minus = (
                graph.input(name=f"{half}.{name}") for name in ("top", "own", "sum", "difference")
            )
            kernel = graph.concat([top, graph.op("Sub", plus, minus), own], 1)
            products.append(graph.op("MatMul", stacked, kernel))
        return self._outputs(graph, products)

    def combine_cached(
        self, graph: Graph, own: Value, phase: int
    ) -> tuple[list[Value], list[Value]]:
        def multiply(name: str, mixed: Value) -> list[Value]:
            mixed = self._split(graph, mixed)
            return [
                graph.op("MatMul", mixed, graph.input(name=f"{half}.{name}")) for half in HALVES
            ]

        products, carries = row_pairs.combine(graph, own, phase, multiply)
        return self._outputs(graph, products), carries

    def _split(self, graph: Graph, features: Value) -> Value:
        return graph.reshape(features, 0, 0, -1, self.channels)

    def _outputs(self, graph: Graph, products: list[Value]) -> list[Value]:
        transform, order = graph.constant(_OUT, np.float32), graph.input(np.int64, "column_order")
        halves = []
        for product in products:
            by_place = graph.op("MatMul", transform, graph.reshape(product, 0, 0, -1))
            columns = graph.op(
                "Gather", graph.reshape(by_place, 0, -1, self.channels), order, axis=1
            )
            halves.append(graph.op("Flatten", columns, axis=2))
        return halves


class RowCache:
    """What one tile of one layer remembers between rows."""

    def __init__(self, convolution: Convolution, zero: Any) -> None:
        self._step = step = convolution.dilation[0]
        depth = (convolution.kernel[0] - 1) * step
        self._features = deque([zero] * depth, depth)
        self._carries = deque([[zero] * len(HALVES)] * step, step)

    def feeds(self) -> dict[str, Any]:
        backs = range(1, len(self._features) // self._step + 1)
        feeds = {f"past{back}": self._features[-back * self._step] for back in backs}
        return feeds | {
            f"{half}.carry": x for half, x in zip(HALVES, self._carries[0], strict=False)
        }

    def push(self, features: Any, carries: list[Any]) -> None:
        self._features.append(features)
        self._carries.append(carries)
