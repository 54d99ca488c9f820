"""All of an inference request but its id and its tensors' data, checked against the schema."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import ValidationError

from tensorserve.codecs.protocol_tensors import DTYPES
from tensorserve.codecs.shapes import declared_shape
from tensorserve.kernels.arrays import DType, Shape
from tensorserve.kernels.errors import InvalidValueError, excerpt
from tensorserve.protocol import schema

REMEMBERED_BYTES = 4096
"""Clients repeat their envelopes, so each transport remembers those that are this short."""
_MLSERVER_PARAMETERS = {"content_type", "headers"}
_RESERVED = ("sequence_", "triton_", "shared_memory_")
_FINAL_RESPONSE = "triton_enable_empty_final_response"


class Input(NamedTuple):
    name: str
    dtype: DType
    shape: Shape
    binary_size: int | None


class Output(NamedTuple):
    binary: bool
    classes: int = 0


class Envelope(NamedTuple):
    inputs: tuple[Input, ...]
    outputs: Mapping[str, Output]
    """Those asked for by name."""
    default_output: Output
    timeout_seconds: float
    priority: int
    marks_final_response: bool
    parameters: Mapping[str, Any]
    """Without the protocol's own."""
    tensor_parameters: tuple[str, ...]
    """The names of those on inputs and outputs that the protocol does not define."""


def read_envelope(document: dict[str, Any]) -> Envelope:
    try:
        request = schema.InferRequest.model_validate(document)
    except ValidationError as failure:
        raise _explain(failure) from None
    options = request.parameters or schema.RequestParameters()
    parameters = dict(options.model_extra or {})
    marks_final_response = parameters.pop(_FINAL_RESPONSE, None) is True
    binary, outputs = bool(options.binary_data_output), request.outputs or []
    _check_distinct("inputs", request.inputs)
    _check_distinct("outputs", outputs)
    on_tensors = [each.parameters for each in (*request.inputs, *outputs) if each.parameters]  # type: ignore[attr-defined]
    return Envelope(
        tuple(map(_input, request.inputs)),
        {each.name: _output(each.parameters, binary) for each in outputs},
        Output(binary),
        max(options.timeout or 0, 0) / 1e6,
        options.priority or 0,
        marks_final_response,
        _unreserved(parameters),
        tuple(name for each in on_tensors for name in _unreserved(each.model_extra)),
    )


def _explain(failure: ValidationError) -> InvalidValueError:
    error = failure.errors(include_url=False, include_input=False)[0]
    names = [str(part)[:80] for part in error["loc"] if isinstance(part, str)] or ["a name"]
    if error["type"] == "extra_forbidden":
        return InvalidValueError(
            f"unknown key {excerpt(names[0])}; parameters go in `parameters`", names[0]
        )
    problem = "Input should be an object" if error["type"] == "model_type" else error["msg"]
    return InvalidValueError(f"`{'.'.join(names)}`: {problem}", names[-1])


def _unreserved(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """A reserved parameter that is not supported is refused, unless it asks for nothing."""
    own = {}
    for name, value in parameters.items():
        if not name.startswith(_RESERVED):
            own[name] = value
        elif not isinstance(value, int | str | None) or value:
            raise InvalidValueError(f"the parameter {excerpt(name)} is not supported", name[:80])
    return {name: value for name, value in own.items() if name not in _MLSERVER_PARAMETERS}


def _check_distinct(
    key: str, tensors: Sequence[schema.RequestInput | schema.RequestOutput]
) -> None:
    seen = set()
    for tensor in tensors:
        if tensor.name in seen:
            raise InvalidValueError(f"`{key}` has {excerpt(tensor.name)} twice", tensor.name[:80])
        seen.add(tensor.name)


def _input(entry: schema.RequestInput) -> Input:
    shown = entry.name[:80]
    if entry.datatype not in DTYPES:
        hint = "; the protocol has no complex type, so use /v1" * (entry.datatype[:1] in "Cc")
        raise InvalidValueError(
            f"the datatype of {shown} must be one of: {', '.join(DTYPES)}{hint}", shown
        )
    size = entry.parameters.binary_data_size if entry.parameters else None
    return Input(entry.name, DTYPES[entry.datatype], declared_shape(entry.shape, shown), size)


def _output(options: schema.OutputParameters | None, binary: bool) -> Output:
    if not options:
        return Output(binary)
    chosen = binary if options.binary_data is None else options.binary_data
    return Output(chosen, options.classification or 0)
