"""Generation's Python interface."""

from collections.abc import Iterator
from contextlib import closing
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from tensorserve.kernels.arrays import Array, as_array
from tensorserve.kernels.errors import InvalidValueError, ModelError
from tensorserve.kernels.inference_mode import inference_mode, track
from tensorserve.kernels.operation import Job, Results
from tensorserve.kernels.runtime import Runtime, get_runtime
from tensorserve.models.generation.export import open_network
from tensorserve.models.generation.task import GenerateTask
from tensorserve.models.repository import layout


class Generation(NamedTuple):
    text: str
    ids: Array
    """The new tokens, with the end token."""
    finish_reason: str | None
    """`stop` or `length`. In a stream, only the last piece has one."""
    seed: int | None
    """Drawn, if it sampled and none was given."""


def _generation(job: Job, results: Results) -> Generation:
    text, reason = results["text"].item(), results["finish_reason"].item()
    return Generation(text, track(results["ids"]), reason or None, job.scalars.get("seed"))


class TextModel:
    """A text model as Optimum exports it. Threads may share one, and then share its steps."""

    def __init__(self, version: Path, runtime: Runtime | None = None) -> None:
        self._runtime = runtime or get_runtime()
        self.operation = GenerateTask(version, open_network(version, self._runtime)).operation

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        """Load REPOSITORY/NAME's highest version, or the export's own folder."""
        folder = Path(path)
        if not folder.is_dir():
            raise ModelError(f"{folder} is not a folder")
        with inference_mode():
            return cls([folder, *layout.version_folders(folder).values()][-1])

    def generate(
        self, prompt: str | None = None, *, input_ids: ArrayLike | None = None, **parameters: Any
    ) -> Generation:
        """The parameters have Transformers' names; there are also `seed` and `stop`."""
        job = self._plan(prompt, input_ids, parameters)
        if job.stream:
            raise InvalidValueError("for pieces, call `stream` in place of `generate`", "stream")
        return _generation(job, job.run())

    def stream(
        self, prompt: str | None = None, *, input_ids: ArrayLike | None = None, **parameters: Any
    ) -> Iterator[Generation]:
        """The result of `generate` a token at a time, or for a beam search in one piece."""
        job = self._plan(prompt, input_ids, parameters | {"stream": True})

        def generations() -> Iterator[Generation]:
            assert job.stream
            with closing(job.stream().pieces) as pieces:
                for piece in pieces:
                    yield _generation(job, piece)

        return generations()

    def _plan(self, prompt: str | None, ids: ArrayLike | None, parameters: dict[str, Any]) -> Job:
        tensors = {} if prompt is None else {"prompt": np.array([prompt], object)}
        if ids is not None:
            tensors["input_ids"] = as_array(ids, "input_ids")
        return self.operation.plan(tensors, parameters, self._runtime)
