"""A user's ONNX model of one decoding step, served through beam search."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import Field

from tensorserve.kernels.arrays import FLOAT32, Array, shared_batch
from tensorserve.kernels.budget import claim_memory
from tensorserve.kernels.errors import InvalidValueError, LimitError, ModelFaultError, excerpt
from tensorserve.kernels.operation import (
    BRIEF_WORK,
    WORK_PER_ELEMENT,
    Cost,
    Declaration,
    Job,
    Results,
    Tensors,
    TensorSpec,
)
from tensorserve.kernels.parameters import Parameters
from tensorserve.kernels.runtime import Runtime, Tensor
from tensorserve.models.decoding.decoder import dynamic_decode
from tensorserve.models.decoding.ranking import LogitsError
from tensorserve.models.decoding.step_cell import StepCell
from tensorserve.models.decoding.step_search import States, StepSearch

_WORK_PER_STEP = 2e7
"""The loop's own time for a step, in operations."""
_DEFAULT_MAX_STEP_NUM = 255
_COPIES = 3
"""Of the states and logits in a step: as given, as made, and in the order of the new beams."""
_HISTORY = 6
"""What the search keeps of every step, in units of the ids."""
_SANE_VALUE = 1e18
"""The square of anything larger overflows float32."""


class DecodeParameters(Parameters):
    beam_size: int = Field(1, ge=1, le=1024, description="1 decodes greedily.")
    max_step_num: int | None = Field(
        None, ge=0, description="At most this many steps and one more are run. Default: 255."
    )


DECODE = Declaration(
    "decode",
    "Decode token sequences by beam search",
    DecodeParameters,
    (TensorSpec("states", "Tensors by the model's input names.", group="dict"),),
    (
        TensorSpec("ids", "(batch, steps, beam), best beam first.", np.dtype(np.int64), (-1,) * 3),
        TensorSpec("lengths", "(batch, beam), with the end token.", np.dtype(np.int64), (-1, -1)),
        TensorSpec("scores", "(batch, beam) log-probabilities.", FLOAT32, (-1, -1)),
    ),
    {
        "states": {"h": [[0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8]]},
        "beam_size": 3,
        "max_step_num": 9,
    },
)
"""The declaration that each step model completes with its own states."""


class StepModel:
    def __init__(self, version: Path, runtime: Runtime) -> None:
        self._cell = StepCell(version, runtime)
        self._weight_bytes = sum(file.stat().st_size for file in version.iterdir())
        states = replace(DECODE.inputs[0], members=tuple(self._cell.states.values()))
        self.operation = replace(DECODE, inputs=(states,)).planned_by(self._plan)

    def _plan(self, states: Tensors, parameters: DecodeParameters, runtime: Runtime) -> Job:
        cell, beams = self._cell, parameters.beam_size
        rows = self._batch(states) * beams
        if cell.fixed_rows not in (None, rows):
            raise InvalidValueError(
                f"the model's batch is fixed at {cell.fixed_rows}, "
                f"but the batch times beam_size is {rows}",
                "beam_size",
            )
        limit = runtime.config.max_decode_steps
        steps = (
            min(_DEFAULT_MAX_STEP_NUM, limit)
            if parameters.max_step_num is None
            else parameters.max_step_num
        )
        if steps > limit:
            raise LimitError("max_step_num", steps, "max_decode_steps", limit)

        # This is the least that it takes. States that grow are counted as they do.
        held = beams * _size(states) + 4 * rows * (cell.vocabulary or cell.manifest.end_token + 1)
        step_work = _WORK_PER_STEP + rows * self._weight_bytes / 2 + held / 4 * WORK_PER_ELEMENT
        ids_bytes = 8 * rows * (steps + 1)
        cost = Cost(
            max(2 * BRIEF_WORK, step_work * (steps + 1)),
            ids_bytes,
            _COPIES * held + _HISTORY * ids_bytes,
            0 if runtime.device.memory_bytes is None else 2 * _COPIES * held,
        )
        return Job(cost, lambda: _Decoding(cell, states, cost, runtime).run(beams, steps))

    def _batch(self, states: Tensors) -> int:
        names = list(self._cell.states)
        if sorted(states) != sorted(names):
            raise InvalidValueError(
                f"states must be {names}, not {excerpt(list(states))}", "states"
            )
        for name, array in states.items():
            self._cell.session.check(name, array)
        batch = shared_batch([array.shape for array in states.values()], "states")
        if not batch:
            raise InvalidValueError("the states' batch is empty", "states")
        return batch


class _Decoding:
    """One request's search, which answers for the memory that it turns out to need."""

    def __init__(self, cell: StepCell, given: Tensors, cost: Cost, runtime: Runtime) -> None:
        self._cell, self._given, self._cost, self._runtime = cell, given, cost, runtime
        self._claimed, self._steps, self._grown = cost.scratch_bytes, 0, False

    def run(self, beams: int, steps: int) -> Results:
        cell, given = self._cell, self._given
        if cell.vocabulary is None and cell.fixed_rows is None:
            # One row shows how large the logits are, before those of all rows are made.
            logits, _ = cell.first_step({name: x[:1] for name, x in given.items()})
            self._claim(beams * (_size(given) + len(next(iter(given.values()))) * logits.nbytes))
        tokens = cell.manifest.start_token, cell.manifest.end_token
        search = StepSearch(self._step, *tokens, beams, cell.unchanging, self._runtime)
        try:
            ids, final, lengths = dynamic_decode(search, dict(given), steps, return_length=True)
        except LogitsError as error:
            for name, x in given.items():
                if x.dtype.kind in "fV" and not (np.abs(x) < np.float64(_SANE_VALUE)).all():
                    raise InvalidValueError(
                        f"{error}, as {name} holds NaN, infinity or huge values", name
                    ) from None
            raise ModelFaultError(f"the model failed at step {self._steps}: {error}") from None
        return {"ids": ids, "lengths": lengths, "scores": final.log_probs.astype(np.float32)}

    def _step(self, tokens: Array, states: States) -> tuple[Tensor, States]:
        try:
            logits, following = self._cell.step(tokens, states)
        except InvalidValueError as error:
            raise self._blame(error) from None
        self._steps += 1
        size = _size(following)
        self._grown = self._grown or size > _size(states)
        self._claim(size + logits.nbytes)
        return logits, following

    def _blame(self, error: InvalidValueError) -> Exception:
        """Later steps run on the model's own states, and the caller sets only how far they go."""
        if not self._steps:
            return error
        if self._grown or any(x.dtype.kind in "iu" for x in self._given.values()):
            return InvalidValueError(
                f"after {self._steps} steps, {error}. If the sequence has outgrown the model, "
                "lower max_step_num",
                "max_step_num",
            )
        return ModelFaultError(f"the model cannot go on from its own states: {error}")

    def _claim(self, held: int) -> None:
        needed = _COPIES * held + _HISTORY * self._cost.result_bytes
        if needed <= self._claimed:
            return
        limit = self._runtime.config.max_intermediate_bytes
        if needed > limit:
            what = f"the working memory in bytes after {self._steps} steps"
            raise LimitError(what, needed, "max_intermediate_bytes", limit)
        self._claimed = needed
        # A GPU's arena has a limit of its own.
        if self._runtime.device.memory_bytes is None:
            claim_memory(needed + self._cost.result_bytes)


def _size(states: States) -> int:
    return sum(x.nbytes for x in states.values())
