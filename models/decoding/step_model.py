"""A user's ONNX model of one decoding step, served through beam search."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from tensorserve.kernels.arrays import FLOAT32, Array, shared_batch
from tensorserve.kernels.errors import InvalidValueError, LimitError, ModelError, excerpt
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
from tensorserve.kernels.runtime import Runtime
from tensorserve.models.decoding import BeamSearchDecoder, dynamic_decode
from tensorserve.models.onnx.session import OnnxSession
from tensorserve.models.repository import layout

_WORK_PER_STEP = 2e7
"""The loop's own time for a step, in operations."""
_ASSUMED_VOCABULARY = 50_000
_DEFAULT_MAX_STEP_NUM = 255


class StatePair(BaseModel):
    model_config = ConfigDict(extra="forbid")

    input: str
    output: str | None = None
    """Absent for a state that never changes, such as an encoder's memory."""


class StepManifest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format_version: Literal[1]
    kind: Literal["step_decoder"]
    token_input: str
    logits_output: str
    states: list[StatePair] = Field(min_length=1)
    start_token: int = Field(ge=0)
    end_token: int = Field(ge=0)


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
        self._manifest = layout.validate(
            StepManifest, layout.read_manifest(version), layout.MANIFEST
        )
        self._session = OnnxSession(version / layout.GRAPH, runtime)
        self._check_names()
        self._weight_bytes = sum(file.stat().st_size for file in version.iterdir())
        self._states = [self._session.inputs[pair.input] for pair in self._manifest.states]
        logits = self._session.outputs[self._manifest.logits_output].shape
        self._vocabulary = logits[-1] if logits and logits[-1] > 0 else _ASSUMED_VOCABULARY
        if logits and 0 < logits[-1] <= self._manifest.end_token:
            raise ModelError(f"end_token is outside the vocabulary of {logits[-1]}")
        states = replace(DECODE.inputs[0], members=tuple(self._states))
        self.operation = replace(DECODE, inputs=(states,)).planned_by(self._plan)

    def _check_names(self) -> None:
        manifest, session = self._manifest, self._session
        inputs = [manifest.token_input, *(pair.input for pair in manifest.states)]
        if sorted(inputs) != sorted(session.inputs):
            raise ModelError(
                f"{layout.MANIFEST} names the inputs {inputs}, "
                f"but the graph has {list(session.inputs)}"
            )
        for name in (manifest.logits_output, *(pair.output for pair in manifest.states)):
            if name is not None and name not in session.outputs:
                raise ModelError(
                    f"{layout.MANIFEST} names the output {name!r}, "
                    f"but the graph has {list(session.outputs)}"
                )

    def _cell(self, tokens: Array, states: Tensors) -> tuple[Array, dict[str, Any]]:
        manifest = self._manifest
        spec = self._session.inputs[manifest.token_input]
        shaped = tokens.reshape(-1, *[1] * (len(spec.shape) - 1)).astype(spec.dtype)
        outputs = self._session.run({manifest.token_input: shaped, **states})
        following = {
            pair.input: outputs[pair.output] if pair.output else states[pair.input]
            for pair in manifest.states
        }
        return outputs[manifest.logits_output].reshape(len(tokens), -1), following

    def _plan(self, states: Tensors, parameters: DecodeParameters, runtime: Runtime) -> Job:
        names = [spec.name for spec in self._states]
        if sorted(states) != sorted(names):
            raise InvalidValueError(
                f"states must be {names}, not {excerpt(list(states))}", "states"
            )
        for name, array in states.items():
            self._session.check(name, array)
        batch = shared_batch([array.shape for array in states.values()], "states")
        if not batch:
            raise InvalidValueError("the states' batch is empty", "states")
        limit = runtime.config.max_decode_steps
        steps = (
            min(_DEFAULT_MAX_STEP_NUM, limit)
            if parameters.max_step_num is None
            else parameters.max_step_num
        )
        if steps > limit:
            raise LimitError("max_step_num", steps, "max_decode_steps", limit)

        def run() -> Results:
            manifest = self._manifest
            decoder = BeamSearchDecoder(
                self._cell, manifest.start_token, manifest.end_token, parameters.beam_size
            )
            ids, final, lengths = dynamic_decode(decoder, dict(states), steps, return_length=True)
            return {"ids": ids, "lengths": lengths, "scores": final.log_probs.astype(np.float32)}

        rows = batch * parameters.beam_size
        held = sum(array.nbytes for array in states.values()) * parameters.beam_size
        held += 4 * rows * self._vocabulary
        step_work = _WORK_PER_STEP + rows * self._weight_bytes / 2 + held / 4 * WORK_PER_ELEMENT
        ids_bytes = 8 * rows * (steps + 1)
        return Job(
            Cost(max(2 * BRIEF_WORK, step_work * (steps + 1)), ids_bytes, 3 * held + 6 * ids_bytes),
            run,
        )
