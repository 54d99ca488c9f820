"""Comparing a merged run with lone ones. The screen reads the graph; this tries it."""

from collections.abc import Callable, Iterable

import numpy as np

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.errors import InvalidValueError, ModelFaultError, excerpt
from tensorserve.kernels.operation import Results, Tensors
from tensorserve.models.onnx.rows.values import UnprovenError, require

FAILURES = InvalidValueError, ModelFaultError, MemoryError
_ROUNDING = {2: 3e-2, 4: 1e-3, 8: 1e-3}
"""By a float's bytes, as a share of a result's largest value. A double may have been a float."""


def probe(
    run: Callable[[Tensors], Results],
    run_together: Callable[[list[Tensors]], list[Results]],
    samples: Iterable[Tensors],
    max_rows: int,
) -> None:
    """Raise UnprovenError unless they agree, on variations of the first sample that runs."""
    for sample in samples:
        rng = np.random.default_rng(0)
        for freely in (True, False):
            # With how many rows, and how far their floats spread.
            plan = [(1, 1.0), (1, 4.0), (2, 0.25)][: 3 if max_rows > 3 else 2]
            requests: list[Tensors] = [
                {name: _varied(x[:1], rows, spread, freely, rng) for name, x in sample.items()}
                for rows, spread in plan
            ]
            try:
                alone = [run(each) for each in requests]
            except FAILURES:
                continue
            try:
                together = run_together(requests)
            except FAILURES as error:
                raise UnprovenError(f"a trial batch failed: {error}") from None
            for lone, merged in zip(alone, together, strict=True):
                for name, array in lone.items():
                    failure = f"the output {excerpt(name)} changed when a trial shared its run"
                    require(agree(array, merged[name]), failure)
            return
    raise UnprovenError("it ran on no made-up input; give it a model_warmup that it accepts")


def _varied(row: Array, rows: int, spread: float, freely: bool, rng: np.random.Generator) -> Array:
    """Unless `freely`, only with values like the sample's, which the model is known to take."""
    array = np.repeat(row, rows, axis=0)
    if array.dtype.kind in "biuO":
        pool = np.unique(row)
        if freely and not array.dtype.hasobject:
            pool = np.append(pool, np.array([0, 1], array.dtype))
        return rng.choice(pool, array.shape) if array.size else array
    noise = rng.standard_normal(array.shape, np.float32)
    return np.asarray(array + spread * noise if freely else array * (1 + noise / 100), array.dtype)


def agree(lone: Array, merged: Array, strictness: float = 1) -> bool:
    if lone.shape != merged.shape or lone.dtype.kind in "biuO":
        return np.array_equal(lone, merged)
    share, lone, merged = _ROUNDING[lone.itemsize], lone.astype(float), merged.astype(float)
    largest = np.abs(lone).max(initial=0, where=np.isfinite(lone))
    return np.allclose(lone, merged, rtol=0, atol=strictness * share * largest, equal_nan=True)
