"""Made-up inputs, for a model that comes with none."""

import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.operation import Tensors, TensorSpec

_MOST_ELEMENTS = 2**22


def made_up(specs: Mapping[str, TensorSpec], sizes: Iterable[tuple[int, int]]) -> Iterator[Tensors]:
    """For each length of the first axis and of the other variable ones. A model may divide by
    them, so they hold ones. Beyond the first, large ones are left out."""
    seen: list[object] = []
    for rows, length in sizes:
        shapes = {
            name: [
                size if size >= 0 else length if axis else rows
                for axis, size in enumerate(spec.shape)
            ]
            for name, spec in specs.items()
        }
        if not seen or (
            shapes not in seen and sum(map(math.prod, shapes.values())) <= _MOST_ELEMENTS
        ):
            seen.append(shapes)
            yield {name: _ones(shapes[name], spec) for name, spec in specs.items()}


def _ones(shape: list[int], spec: TensorSpec) -> Array:
    return np.full(shape, "1" if spec.dtype == object else 1, spec.dtype)
