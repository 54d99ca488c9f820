"""From an envelope and its tensors to a call, and from results to the outputs asked for."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tensorserve.codecs.text_parameters import from_text
from tensorserve.dataplane.codec import Call
from tensorserve.kernels.arrays import Array
from tensorserve.kernels.errors import InvalidValueError, excerpt
from tensorserve.kernels.operation import Job, Operation, Results
from tensorserve.models.generation.declaration import GENERATE
from tensorserve.models.repository.served import ServedModel
from tensorserve.protocol import classification
from tensorserve.protocol.envelope import Envelope

INVALID_STATUS = 400
WORK_PER_BINARY_BYTE = 10
WORK_PER_TEXT_BYTE = 1000
"""Of whatever is taken an element at a time."""


def work_per_input_byte(model: ServedModel) -> float:
    """Numbers are read in place, but strings one at a time."""
    strings = model.default_operation.takes_strings or GENERATE.name in model.operations
    return WORK_PER_TEXT_BYTE if strings else WORK_PER_BINARY_BYTE


class Request:
    """An envelope, checked against the model that it is for."""

    classifies = False

    def __init__(
        self, envelope: Envelope, model: ServedModel, reserve: Callable[[int], object]
    ) -> None:
        self._envelope, self._model, self._reserve = envelope, model, reserve
        self._parameters = dict(envelope.parameters)
        self._operation = operation = self._choose_operation()
        if not operation.parameter_types and operation is model.default_operation:
            # Clients send parameters of their own to any model, and here none is a misspelling.
            self._parameters.clear()
        elif envelope.tensor_parameters:
            name = envelope.tensor_parameters[0]
            raise InvalidValueError(
                f"the parameter {excerpt(name)} of a tensor is not supported", name[:80]
            )
        for tensor in envelope.inputs:
            if tensor.dtype.hasobject and not operation.takes_strings:
                shown = tensor.name[:80]
                raise InvalidValueError(f"{shown} is BYTES, but this model takes no strings", shown)
        self._choose_outputs()

    def _choose_operation(self) -> Operation[Any]:
        operations = self._model.operations
        task = self._parameters.pop("task", None) if len(operations) > 1 else None
        if task is None:
            return self._model.default_operation
        if not isinstance(task, str) or task not in operations:
            raise InvalidValueError(f"task must be one of: {', '.join(operations)}", "task")
        return operations[task]

    def _output_names(self) -> tuple[str, ...]:
        return self._operation.output_names

    def _choose_outputs(self) -> None:
        names, asked = self._output_names(), self._envelope.outputs
        self.has_binary_outputs = not asked and self._envelope.default_output.binary
        for name, output in asked.items():
            if name not in names:
                raise InvalidValueError(
                    f"unknown output {excerpt(name)}; the outputs are: {', '.join(names)}",
                    name[:80],
                )
            self.has_binary_outputs |= output.binary
            self.classifies |= output.classes > 0
        self._outputs = asked or dict.fromkeys(names, self._envelope.default_output)

    def call(self, tensors: dict[str, Array]) -> Call:
        parameters, types = self._parameters, self._operation.parameter_types
        for name, value in parameters.items():
            if isinstance(value, str) and "array" in types.get(name, ()):
                parameters[name] = from_text(value, types[name])
        # A long list, such as a permutation, may also travel as a tensor.
        for name in (tensors.keys() & types.keys()) - parameters.keys():
            if "array" in types[name]:
                parameters[name] = tensors.pop(name)
        envelope = self._envelope
        return Call(
            self._operation, tensors, parameters, envelope.timeout_seconds, envelope.priority
        )

    def writing_work(self, result_bytes: int) -> float:
        """Of the outputs in binary form."""
        one_by_one = self.classifies or self._operation.gives_strings
        return result_bytes * (WORK_PER_TEXT_BYTE if one_by_one else WORK_PER_BINARY_BYTE)

    def outputs(self, job: Job, results: Results) -> Iterator[tuple[str, Array, bool]]:
        """Each one's name and tensor, and whether it is to be binary."""
        for name, (binary, classes) in self._outputs.items():
            if name not in results:
                if name in job.scalars:
                    yield name, np.array([job.scalars[name]], np.int64), binary
                continue
            array = results[name]
            if array.dtype.kind == "c":
                raise InvalidValueError("the protocol has no complex type; use /v1", name)
            yield name, self._classified(name, array, classes) if classes else array, binary

    def _classified(self, name: str, scores: Array, count: int) -> Array:
        batched = bool(self._model.max_batch_size and scores.ndim)
        rows = classification.rows_of(scores, batched, name)
        self._reserve(classification.memory(rows, count))
        classes = classification.classify(rows, count, self._model.labels.get(name, ()))
        return classes if batched else classes[0]
