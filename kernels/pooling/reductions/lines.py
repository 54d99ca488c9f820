"""What a reduction is given, and what it offers."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol

from tensorserve.kernels.arrays import DType, Shape
from tensorserve.kernels.pooling.geometry import Axis
from tensorserve.kernels.pooling.volume import Mode
from tensorserve.kernels.runtime import Graph, Value, costs
from tensorserve.kernels.runtime.costs import pooling as tuned

MAX_TERMS = 1024
"""In one running sum. Longer ones drift, so larger windows are summed in parts."""
COMBINE = {"mean": "Add", "max": "Max", "min": "Min"}
"""The operator that joins two parts of a window. All three hand on a NaN."""


class Lines(NamedTuple):
    """A tensor viewed as (outer, *axes, inner)."""

    outer: int
    axes: tuple[Axis, ...]
    inner: int
    dtype: DType
    mode: Mode

    @property
    def length(self) -> int:
        return math.prod([axis.length for axis in self.axes])

    @property
    def windows(self) -> int:
        return math.prod([axis.windows for axis in self.axes])

    def shape(self, length: int) -> Shape:
        """ONNX Runtime's loops run over the last axis, so that is never one of size 1."""
        return (self.outer, length, self.inner) if self.inner > 1 else (self.outer, length)

    def block_time(self) -> float:
        """Slicing or combining `inner` elements. Many such passes suffer most from a far cache."""
        far = self.outer * self.axes[0].length * self.inner * self.dtype.itemsize > tuned.NEAR_BYTES
        passes = tuned.FAR_PASS if far else tuned.NEAR_PASS
        return self.inner * costs.pass_time(self.dtype) * passes


class Reduction(Protocol):
    @property
    def nanoseconds(self) -> float: ...

    @property
    def needs_finite(self) -> bool:
        """Whether a NaN or infinity may spoil the result.

        A sum then turns other windows into NaN, and an extreme overlooks the value.
        """

    def emit(self, graph: Graph, x: Value) -> tuple[Value, Shape]:
        """The result, and the shape that it happens to have."""


Ways = Callable[[Lines], Iterable[Reduction]]
