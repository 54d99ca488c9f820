"""Inference requests and responses of the Open Inference Protocol."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from starlette.requests import Request

from tensorserve.codecs import json_tensors
from tensorserve.codecs.npy import Buffer
from tensorserve.codecs.protocol_tensors import DATATYPES, read_binary, write_binary
from tensorserve.codecs.text_parameters import from_text
from tensorserve.errors import UnreadableError
from tensorserve.http.body import check_json_size
from tensorserve.http.exchange import SCOPE_KEY, Reply
from tensorserve.http.inference import IN_PLACE_BYTES, Decoded, Inference
from tensorserve.http.v2_envelope import Envelope, open_envelope
from tensorserve.kernels.arrays import Array
from tensorserve.kernels.errors import InvalidValueError, excerpt
from tensorserve.kernels.operation import Job, Operation, Results
from tensorserve.models.repository.served import ServedModel

HEADER_LENGTH = "inference-header-content-length"


class V2Inference(Inference):
    def __init__(self, request: Request, model: ServedModel) -> None:
        super().__init__(request.scope[SCOPE_KEY], model, request.receive)
        # Clients' content types say nothing; this header alone marks binary tensors.
        length = self.exchange.header(HEADER_LENGTH.encode())
        if length and not (length.isdecimal() and len(length) < 20):
            raise UnreadableError("Inference-Header-Content-Length must be a number of bytes")
        self.json_bytes = int(length) if length else None
        if self.json_bytes is not None:
            self.all_json, self.aligned_at = False, self.json_bytes
            # Numbers are read in place, but strings one at a time.
            if self.json_bytes <= self.brief_bytes and not model.default_operation.takes_strings:
                self.brief_bytes = IN_PLACE_BYTES
        self.request_id = ""
        self.binary_outputs: Mapping[str, bool] = {}
        """The outputs to send, and whether each is binary."""

    def decode(self, body: memoryview) -> Decoded:
        split = len(body) if self.json_bytes is None else self.json_bytes
        if split > len(body):
            raise UnreadableError(
                f"Inference-Header-Content-Length is {split}, but the body has {len(body)} bytes"
            )
        document = (
            self._raw_request(len(body)) if self.json_bytes == 0 else self.parse_json(body[:split])
        )
        envelope, self.request_id, data = open_envelope(document)
        if 0 < envelope.timeout_microseconds < self.timeout * 1e6:
            self.timeout = envelope.timeout_microseconds / 1e6
        parameters = dict(envelope.parameters)
        operation = self._choose_operation(parameters)
        self._choose_outputs(envelope, operation)

        tensors = self._read_inputs(envelope, data, body[split:])
        types = operation.parameter_types
        for name, value in parameters.items():
            if isinstance(value, str) and "array" in types.get(name, ()):
                parameters[name] = from_text(value, types[name])
        # A long list, such as a permutation, may also travel as a tensor.
        for name in (tensors.keys() & types.keys()) - parameters.keys():
            if "array" in types[name]:
                parameters[name] = tensors.pop(name)
        return Decoded(operation, tensors, parameters)

    def _raw_request(self, size: int) -> dict[str, Any]:
        """The request that a body of one input's bytes, with no JSON, stands for."""
        specs = [
            spec for spec in self.model.default_operation.named_inputs.values() if spec.required
        ]
        spec = specs[0] if len(specs) == 1 else None
        shape = list(spec.shape) if spec else []
        if self.model.max_batch_size and shape:
            shape[0] = 1
        if spec is None or spec.dtype is None or spec.dtype.hasobject or shape.count(-1) > 1:
            raise InvalidValueError(
                "a raw request needs a model with one numeric input and at most one variable axis"
            )
        fixed = max(1, abs(math.prod(shape)) * spec.dtype.itemsize)
        entry = {
            "name": spec.name,
            "datatype": DATATYPES[spec.dtype],
            "shape": [size // fixed if length == -1 else length for length in shape],
            "parameters": {"binary_data_size": size},
        }
        return {"inputs": [entry], "parameters": {"binary_data_output": True}}

    def _choose_operation(self, parameters: dict[str, Any]) -> Operation[Any]:
        operations = self.model.operations
        task = parameters.pop("task", None) if len(operations) > 1 else None
        if task is None:
            return self.model.default_operation
        if not isinstance(task, str) or task not in operations:
            raise InvalidValueError(f"task must be one of: {', '.join(operations)}", "task")
        return operations[task]

    def _choose_outputs(self, envelope: Envelope, operation: Operation[Any]) -> None:
        names = operation.output_names
        for name in envelope.outputs:
            if name not in names:
                raise InvalidValueError(
                    f"unknown output {excerpt(name)}; the outputs are: {', '.join(names)}",
                    name[:80],
                )
        self.binary_outputs = envelope.outputs or dict.fromkeys(names, envelope.binary_by_default)
        self.json_reply = not any(self.binary_outputs.values())

    def _read_inputs(
        self, envelope: Envelope, data: list[Any], binary: memoryview
    ) -> dict[str, Array]:
        tensors = {}
        for (name, dtype, shape, size), values in zip(envelope.inputs, data, strict=True):
            shown = name[:80]
            if dtype.hasobject and not self.model.default_operation.takes_strings:
                raise InvalidValueError(f"{shown} is BYTES, but this model takes no strings", shown)
            if (size is None) == (values is None):
                raise InvalidValueError(f"{shown} needs either `data` or `binary_data_size`", shown)
            if size is None:
                tensors[name] = json_tensors.read_data(values, dtype, shape, shown)
                continue
            if not 0 <= size <= len(binary):
                raise InvalidValueError(
                    f"{shown} has a binary_data_size beyond the {len(binary)} bytes left",
                    shown,
                )
            tensors[name], binary = read_binary(binary[:size], dtype, shape, shown), binary[size:]
        if len(binary):
            raise InvalidValueError(f"{len(binary)} bytes follow the last binary input")
        return tensors

    def check(self, job: Job) -> None:
        if job.stream:
            raise InvalidValueError("the protocol has no streams; use /v1", "stream")

    def encode(self, job: Job, results: Results) -> Reply:
        outputs = []
        parts: list[Buffer] = []
        for name, binary in self.binary_outputs.items():
            if name not in results and name not in job.scalars:
                continue
            array = results[name] if name in results else np.array([job.scalars[name]], np.int64)
            output: dict[str, Any] = {
                "name": name,
                "datatype": DATATYPES[array.dtype],
                "shape": array.shape,
            }
            if binary:
                parts.append(write_binary(array))
                output["parameters"] = {"binary_data_size": len(parts[-1])}
            else:
                check_json_size("the result as JSON", 2 * array.size, self.settings)
                output["data"] = json_tensors.write_data(array.reshape(-1))
            outputs.append(output)
        document: dict[str, Any] = {
            "model_name": self.model.name,
            "model_version": self.model.version,
            "outputs": outputs,
        }
        if self.request_id:
            document["id"] = self.request_id
        if job.scalars:
            document["parameters"] = dict(job.scalars)
        text = json_tensors.dumps(document)
        check_json_size("the result as JSON", len(text), self.settings)
        if not parts:
            return Reply([text])
        return Reply([text, *parts], "application/octet-stream", {HEADER_LENGTH: len(text)})
