"""A pooling with everything left out that does not affect how it is computed."""

import math
from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Literal, NamedTuple

from tensorserve.kernels.arrays import FLOAT32, FLOAT64, DType, Shape
from tensorserve.kernels.pooling.geometry import Axis, identity

Mode = Literal["mean", "max", "min"]
_LENGTH: Callable[[Axis], int] = attrgetter("length")
_WINDOWS: Callable[[Axis], int] = attrgetter("windows")


class Arithmetic(NamedTuple):
    mode: Mode
    given: DType
    working: DType
    result: DType
    divisor: int | None = None
    """What replaces the size of a window in a mean."""


def is_poolable(dtype: DType) -> bool:
    return dtype.kind in "iu" or dtype.char in "efd"


def arithmetic(mode: Mode, given: DType, divisor: int | None = None) -> Arithmetic:
    if given.kind == "f":
        return Arithmetic(mode, given, FLOAT64 if given == FLOAT64 else FLOAT32, given, divisor)
    if mode == "mean":
        result = FLOAT32 if given.itemsize <= 2 else FLOAT64
        return Arithmetic(mode, given, result, result, divisor)
    # ONNX Runtime compares no 16-bit integers, and float32 holds them all.
    return Arithmetic(mode, given, FLOAT32 if given.itemsize == 2 else given, given)


class Volume(NamedTuple):
    """A stack of volumes to pool in one run."""

    planes: int
    axes: tuple[Axis, ...]
    """Three or more, of which up to three are pooled."""
    arithmetic: Arithmetic

    @property
    def input_shape(self) -> Shape:
        return self.planes, *[axis.length for axis in self.axes]

    @property
    def output_shape(self) -> Shape:
        return self.planes, *[axis.windows for axis in self.axes]

    @property
    def inputs(self) -> int:
        return math.prod(map(_LENGTH, self.axes), start=self.planes)

    @property
    def outputs(self) -> int:
        return math.prod(map(_WINDOWS, self.axes), start=self.planes)


def volume_of(shape: Shape, pooled: Mapping[int, Axis], how: Arithmetic) -> Volume:
    """Neighbours that are not pooled are merged into one axis."""
    first = min(pooled)
    axes: list[Axis] = []
    for index, length in enumerate(shape[first:], first):
        if index in pooled:
            axes.append(pooled[index])
        elif length != 1:
            axes.append(identity(length * (axes.pop().length if axes[-1].is_identity else 1)))
    return Volume(math.prod(shape[:first]), (*[identity(1)] * (3 - len(axes)), *axes), how)
