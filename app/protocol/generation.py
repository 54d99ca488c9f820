"""Inference requests for text, which may also use the names of Triton's language models."""

from collections.abc import Callable, Iterator
from typing import Any

from tensorserve.dataplane.codec import Call
from tensorserve.kernels.arrays import Array
from tensorserve.kernels.errors import InvalidValueError
from tensorserve.kernels.operation import Job, Operation, Results
from tensorserve.models.generation.declaration import GENERATE
from tensorserve.models.repository.served import ServedModel
from tensorserve.protocol.codec import Request
from tensorserve.protocol.envelope import Envelope

TEXT_INPUT, TEXT_OUTPUT = "text_input", "text_output"


def open_request(
    envelope: Envelope, model: ServedModel, reserve: Callable[[int], object]
) -> Request:
    can = GENERATE.name in model.operations or GENERATE.name in model.refusals
    return (_GenerateRequest if can and _is_for_text(envelope, model) else Request)(
        envelope, model, reserve
    )


def _is_for_text(envelope: Envelope, model: ServedModel) -> bool:
    """A decoder's default task is `infer`, which needs the cache as well as the tokens."""
    if (task := envelope.parameters.get("task")) is not None:
        return bool(task == GENERATE.name)
    default = model.default_operation
    given = {tensor.name for tensor in envelope.inputs} - GENERATE.parameter_types.keys()
    needed = {name for name, spec in default.named_inputs.items() if spec.required}
    is_prompt = len(given) == 1 and given <= {TEXT_INPUT, *GENERATE.named_inputs}
    return default.name == GENERATE.name or (is_prompt and not needed <= given)


class _GenerateRequest(Request):
    def _choose_operation(self) -> Operation[Any]:
        self._parameters.pop("task", None)
        return self._model.operation(GENERATE.name)

    def _output_names(self) -> tuple[str, ...]:
        named = {*self._envelope.outputs, *(tensor.name for tensor in self._envelope.inputs)}
        as_triton = "text" not in named and named & {TEXT_INPUT, TEXT_OUTPUT}
        return tuple(
            TEXT_OUTPUT if as_triton and name == "text" else name for name in GENERATE.output_names
        )

    def call(self, tensors: dict[str, Array]) -> Call:
        """Any parameter may travel as a tensor."""
        parameters = self._parameters
        for name in tensors.keys() & GENERATE.parameter_types.keys():
            if name in parameters:
                raise InvalidValueError(f"{name} is both a parameter and an input", name)
            given = tensors.pop(name)
            parameters[name] = given.item() if given.size == 1 else given.ravel().tolist()
        if TEXT_INPUT in tensors and "prompt" not in tensors:
            tensors["prompt"] = tensors.pop(TEXT_INPUT)
        envelope = self._envelope
        return Call(
            self._operation, tensors, parameters, envelope.timeout_seconds, envelope.priority
        )

    def outputs(self, job: Job, results: Results) -> Iterator[tuple[str, Array, bool]]:
        return super().outputs(job, results and results | {TEXT_OUTPUT: results["text"]})
