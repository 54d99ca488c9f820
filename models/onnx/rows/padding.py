"""Letting sequences of different lengths share a run, for a model that ignores masked padding."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.errors import excerpt
from tensorserve.kernels.operation import Results, Tensors, TensorSpec
from tensorserve.models.onnx.rows.probe import FAILURES, agree
from tensorserve.models.onnx.rows.values import UnprovenError, require

MASK = "attention_mask"
LONGEST = 128
"""Some models change their ways beyond a length, so none is padded further than it was tried.
A longer sequence also fills a run well enough alone."""
_TRIED_LENGTHS = 1, 2, 7, 45
_ROUNDING_SHARE = 0.1
"""Of what a shared run is allowed, since a leak through padding can be faint."""


def takes_sequences(specs: Mapping[str, TensorSpec]) -> bool:
    """Only integers, since a large enough float outweighs a mask that is merely added to it."""
    return MASK in specs and all(
        spec.shape == (-1, -1) and spec.dtype is not None and spec.dtype.kind in "biu"
        for spec in specs.values()
    )


def paddable_length(tensors: Tensors) -> int:
    """0 for a request that the trial does not vouch for. A row with nothing to attend to would
    attend to the padding."""
    mask = tensors[MASK]
    alike = mask.shape[1] <= LONGEST and all(x.shape == mask.shape for x in tensors.values())
    return mask.shape[1] if alike and mask.min() >= 0 and (mask.max(axis=1) == 1).all() else 0


def _padded(array: Array, length: int) -> Array:
    padded = np.zeros((len(array), length), array.dtype)
    padded[:, : array.shape[1]] = array
    return padded


class Padding(NamedTuple):
    sequence_axes: Mapping[str, tuple[int, ...]]
    """Of each output."""

    def run_together(
        self, run_alike: Callable[[list[Tensors]], list[Results]], requests: list[Tensors]
    ) -> list[Results]:
        lengths = [each[MASK].shape[1] for each in requests]
        longest = max(lengths)
        padded = [{name: _padded(x, longest) for name, x in each.items()} for each in requests]
        return list(map(self._cut, run_alike(list(padded)), lengths))

    def _cut(self, results: Results, length: int) -> Results:
        def cut(array: Array, axes: tuple[int, ...]) -> Array:
            part = tuple(slice(length if axis in axes else None) for axis in range(array.ndim))
            return np.ascontiguousarray(array[part])

        return {name: cut(array, self.sequence_axes[name]) for name, array in results.items()}


def try_padding(
    run: Callable[[Tensors], Results],
    run_alike: Callable[[list[Tensors]], list[Results]],
    specs: Mapping[str, TensorSpec],
) -> Padding:
    """Raise UnprovenError unless runs with much padding, and with little, agree with lone ones."""
    rng = np.random.default_rng(0)

    def sequence(length: int, with_gaps: bool) -> Tensors:
        values = {name: rng.integers(0, 2, (1, length)) for name in specs}
        values |= {name: rng.integers(2, 32, (1, length)) for name in specs.keys() & {"input_ids"}}
        values[MASK] |= not with_gaps
        values[MASK][0, length // 2] = 1
        return {name: x.astype(specs[name].dtype) for name, x in values.items()}

    try:
        requests = [
            sequence(n, gaps) for n in _TRIED_LENGTHS for gaps in (False, True)[: min(n, 2)]
        ]
        requests.append(sequence(LONGEST, False))
        alone = [run(each) for each in requests]
        short, long = alone[0], alone[-1]
        padding = Padding(
            {
                name: tuple(
                    axis for axis, size in enumerate(x.shape) if size != long[name].shape[axis]
                )
                for name, x in short.items()
            }
        )
        for group in ([0, -1], [5, -1], [1, 2, 3], [4, 6]):
            merged = padding.run_together(run_alike, [requests[index] for index in group])
            for index, results in zip(group, merged, strict=True):
                for name, array in results.items():
                    same = agree(alone[index][name], array, _ROUNDING_SHARE)
                    require(same, f"padding changes its output {excerpt(name)}")
    except (*FAILURES, IndexError) as error:
        raise UnprovenError(f"a trial with padding failed: {error}") from None
    return padding
