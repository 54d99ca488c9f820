"""Any ONNX model, as an operation."""

import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from tensorserve.kernels.arrays import shared_batch
from tensorserve.kernels.errors import InvalidValueError, ModelError
from tensorserve.kernels.operation import (
    BRIEF_WORK,
    Batchable,
    Cost,
    Job,
    Operation,
    Results,
    Tensors,
)
from tensorserve.kernels.parameters import Parameters
from tensorserve.kernels.runtime import Runtime
from tensorserve.models.onnx.session import OnnxSession

_WORK_PER_SECOND = 1e11
_WORK_RANGE = 2 * BRIEF_WORK, 1e12
"""A graph's work is only guessed, so it is never low enough for the event loop to run it and
never high enough to be refused."""


class OnnxModel:
    def __init__(self, path: Path, max_batch_size: int, runtime: Runtime) -> None:
        self._session = session = OnnxSession(path, runtime)
        self._max_batch_size = max_batch_size
        self._last_run = 1.0, 1, 0
        """Seconds, input bytes and output bytes, from which the next run's cost is guessed."""
        specs = *session.inputs.values(), *session.outputs.values()
        for spec in specs if max_batch_size else ():
            if spec.shape and spec.shape[0] != -1:
                raise ModelError(
                    f"max_batch_size is {max_batch_size}, but the first axis of {spec.name} is "
                    f"fixed at {spec.shape[0]}"
                )
        self.operation = Operation(
            "infer",
            "Run the model",
            Parameters,
            tuple(session.inputs.values()),
            tuple(session.outputs.values()),
            planner=self._plan,
        )
        # A warm-up only: many models rightly refuse made-up inputs.
        with suppress(InvalidValueError):
            self._run(session.sample_inputs())

    def _plan(self, tensors: Tensors, parameters: Parameters, runtime: Runtime) -> Job:
        for name, array in tensors.items():
            self._session.check(name, array)
        seconds, given, made = self._last_run
        size = sum(array.nbytes for array in tensors.values())
        work = np.clip(seconds * max(1, size / given) * _WORK_PER_SECOND, *_WORK_RANGE)
        cost = Cost(float(work), min(made, made * size // given), guessed=True)
        return Job(cost, lambda: self._run(tensors), batchable=self._batchable(tensors))

    def _batchable(self, tensors: Tensors) -> Batchable | None:
        if not self._max_batch_size:
            return None
        rows = shared_batch([array.shape for array in tensors.values()], "inputs")
        if rows > self._max_batch_size:
            raise InvalidValueError(
                f"the batch of {rows} is over the model's max_batch_size of {self._max_batch_size}"
            )
        key = self, *(tensors[name].shape[1:] for name in self._session.inputs)
        return Batchable(key, tensors, rows, self._max_batch_size, self._run_together)

    def _run(self, tensors: Tensors) -> Results:
        start = time.perf_counter()
        results = self._session.run(tensors)
        given, made = (sum(array.nbytes for array in each.values()) for each in (tensors, results))
        self._last_run = time.perf_counter() - start, max(given, 1), made
        return results

    def _run_together(self, requests: list[Tensors]) -> list[Results]:
        joined = {name: np.concatenate([each[name] for each in requests]) for name in requests[0]}
        ends = np.cumsum([len(next(iter(each.values()))) for each in requests])
        results = self._run(joined)
        if any(array.shape[:1] != (ends[-1],) for array in results.values()):
            raise ModelError("an output's first axis is not the batch")
        parts = {name: np.split(array, ends[:-1]) for name, array in results.items()}
        return [{name: part[i] for name, part in parts.items()} for i in range(len(requests))]
