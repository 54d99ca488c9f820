"""A step model's graph as the cell of a beam search, and whose fault it is when a step fails."""

from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.errors import InvalidValueError, ModelError, ModelFaultError
from tensorserve.kernels.runtime import Runtime, Tensor
from tensorserve.models.decoding.step_search import States
from tensorserve.models.onnx.samples import made_up
from tensorserve.models.onnx.session import OnnxSession, fits
from tensorserve.models.repository import layout

_TRIAL_LENGTHS = 1, 8
"""For the states' variable axes."""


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


class _MisfitError(ModelFaultError):
    """The graph ran, but the search cannot go on from what it gave or with its own tokens."""


class StepCell:
    def __init__(self, version: Path, runtime: Runtime) -> None:
        self.manifest = manifest = layout.validate(
            StepManifest, layout.read_manifest(version), layout.MANIFEST
        )
        self.session = session = OnnxSession(version / layout.GRAPH, runtime)
        self._changing = {pair.input: pair.output for pair in manifest.states if pair.output}
        self._outputs = {manifest.logits_output, *self._changing.values()}
        self._check_names()
        self.states = {pair.input: session.inputs[pair.input] for pair in manifest.states}
        self.unchanging = self.states.keys() - self._changing.keys()
        self._check_types()
        batches = {spec.shape[0] for spec in session.inputs.values() if spec.shape} - {-1}
        self.fixed_rows = max(batches, default=None)
        """Set if the graph was exported for one batch size."""
        declared = session.outputs[manifest.logits_output].shape
        self.vocabulary = declared[-1] if declared and declared[-1] > 1 else None
        session.try_out()
        self._try_decoding()
        if self.vocabulary and self.vocabulary <= manifest.end_token:
            raise ModelError(f"end_token is outside the vocabulary of {self.vocabulary}")

    def step(self, tokens: Array, states: States) -> tuple[Tensor, States]:
        try:
            outputs = self._run(tokens, states)
        except InvalidValueError as error:
            # The tokens are the model's own, so a failure that token 0 avoids is not the caller's.
            try:
                self._run(np.zeros_like(tokens), states)
            except (InvalidValueError, ModelFaultError):
                raise error from None
            raise _MisfitError(
                f"the model cannot take its own tokens, up to {tokens.max()}: {error}"
            ) from None
        logits, rows = outputs[self.manifest.logits_output], len(tokens)
        sizes = [size for size in logits.shape if size != 1]
        if not (sizes[:-1] == [rows] or (rows == 1 and len(sizes) <= 1) or sizes == [rows]):
            raise _MisfitError(
                f"the logits must be (batch, vocabulary), but for a batch of {rows} they are "
                f"{list(logits.shape)}"
            )
        following = dict(states)
        for name, output in self._changing.items():
            following[name] = state = outputs[output]
            wanted = self.states[name].shape
            unranked = name in self.session.unranked
            if state.shape[:1] != (rows,) or not (unranked or fits(state.shape, wanted)):
                raise _MisfitError(
                    f"for a batch of {rows}, {output} has the shape {list(state.shape)}, "
                    f"which cannot be fed to {name} of shape {list(wanted)}"
                )
        return logits, following

    def first_step(self, states: States) -> tuple[Tensor, States]:
        rows = next(iter(states.values())).shape[0]
        return self.step(np.full(rows, self.manifest.start_token), states)

    def _run(self, tokens: Array, states: States) -> dict[str, Tensor]:
        spec = self.session.inputs[self.manifest.token_input]
        shaped = tokens.reshape(-1, *[1] * (len(spec.shape) - 1)).astype(spec.dtype)
        return self.session.run_resident({spec.name: shaped, **states}, self._outputs)

    def _check_names(self) -> None:
        manifest, session = self.manifest, self.session
        inputs = [manifest.token_input, *(pair.input for pair in manifest.states)]
        if sorted(inputs) != sorted(session.inputs):
            raise ModelError(
                f"{layout.MANIFEST} names the inputs {inputs}, "
                f"but the graph has {list(session.inputs)}"
            )
        for name in sorted(self._outputs - session.outputs.keys()):
            raise ModelError(
                f"{layout.MANIFEST} names the output {name!r}, "
                f"but the graph has {list(session.outputs)}"
            )

    def _check_types(self) -> None:
        outputs = self.session.outputs
        for name, output in self._changing.items():
            if outputs[output].dtype != self.states[name].dtype:
                raise ModelError(
                    f"{output} is {outputs[output].dtype}, "
                    f"but is fed to {name}, which is {self.states[name].dtype}"
                )
        for name, spec in self.states.items():
            if not spec.shape:
                raise ModelError(f"the state {name} is a scalar; its first axis must be the batch")
        if outputs[self.manifest.logits_output].dtype == object:
            raise ModelError(f"{self.manifest.logits_output} holds text, not logits")

    def _try_decoding(self) -> None:
        """Take two steps from made-up states. A graph may rightly refuse those, unless their
        shapes are the only ones that it takes."""
        variable = any(-1 in spec.shape[1:] for spec in self.states.values())
        rows = self.fixed_rows or 1
        fault: Exception | None = None
        for ones in made_up(self.states, [(rows, length) for length in _TRIAL_LENGTHS]):
            for states in ones, {name: np.zeros_like(x) for name, x in ones.items()}:
                try:
                    logits, following = self.first_step(states)
                    self.first_step(following)
                except _MisfitError as error:
                    fault = error
                except (InvalidValueError, ModelFaultError) as error:
                    fault = fault if variable or self.session.unranked & ones.keys() else error
                else:
                    if not variable or self.vocabulary:
                        self.vocabulary = int(np.prod(logits.shape)) // rows
                    return
        if fault:
            raise ModelError(f"it cannot decode: {fault}")
