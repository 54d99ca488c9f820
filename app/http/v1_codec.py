"""Requests and responses of /v1: JSON, .npy, .npz and audio."""

import io
import math
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qs

import numpy as np
from starlette.requests import Request

from tensorserve.codecs import json_tensors, npy
from tensorserve.codecs.json_document import Numbers, plain
from tensorserve.codecs.protocol_tensors import DTYPES
from tensorserve.codecs.shapes import declared_shape
from tensorserve.codecs.text_parameters import from_text
from tensorserve.http.body import check_inflated_size, check_json_size
from tensorserve.http.exchange import JSON, SCOPE_KEY, Reply
from tensorserve.http.inference import IN_PLACE_BYTES, Decoded, Inference
from tensorserve.kernels.arrays import Array, DType
from tensorserve.kernels.errors import InvalidTypeError, InvalidValueError, excerpt
from tensorserve.kernels.operation import Job, Operation, Results, TensorSpec
from tensorserve.models.audio import read_audio, wav_bytes
from tensorserve.models.repository.served import ServedModel

NPY, NPZ, WAV = "application/x-npy", "application/x-npz", "audio/wav"
DTYPE_NAMES = {("string" if dtype.hasobject else dtype.name): dtype for dtype in DTYPES.values()}
_NAMES = {dtype: name for name, dtype in DTYPE_NAMES.items()}
_FORMS = {
    NPY: NPY,
    NPZ: NPZ,
    WAV: WAV,
    "audio/x-wav": WAV,
    "audio/wave": WAV,
    "audio/*": WAV,
    JSON: JSON,
    "*/*": JSON,
}


@lru_cache(maxsize=64)
def _preferred_form(accept: str) -> str:
    options = [(0.0, False, JSON)]
    for item in accept.lower().replace(" ", "").split(","):
        name, _, quality = item.partition(";q=")
        weight = from_text(quality or "1", {"number"})
        if (name := name.partition(";")[0]) in _FORMS and isinstance(weight, float) and weight > 0:
            options.append((weight, name != "*/*", _FORMS[name]))
    return max(options, key=lambda option: option[:2])[2]


@lru_cache(maxsize=64)
def _query_texts(query: bytes) -> tuple[tuple[str, str], ...]:
    """A repeated name continues a list."""
    parsed = parse_qs(query.decode(errors="replace"), keep_blank_values=True)
    return tuple([(name, ",".join(texts)) for name, texts in parsed.items()])


def _read_tensor(value: Any, name: str, wanted: DType | None) -> Array:
    if not isinstance(value, dict):
        return json_tensors.read_data(value, wanted, None, name)
    if "data" not in value or value.keys() - {"dtype", "shape", "data"}:
        raise InvalidValueError(
            f"{name} must be a nested array, or an object with dtype, shape and data; "
            f"it has the keys {excerpt(list(value))}",
            name,
        )
    if "dtype" in value:
        wanted = DTYPE_NAMES.get(value["dtype"]) if isinstance(value["dtype"], str) else None
        if wanted is None:
            raise InvalidTypeError(
                f"the dtype of {name} must be one of: {', '.join(DTYPE_NAMES)}", name
            )
    shape = declared_shape(plain(value["shape"]), name) if "shape" in value else None
    return json_tensors.read_data(value["data"], wanted, shape, name)


def _read_input(value: Any, spec: TensorSpec) -> dict[str, Array]:
    if spec.group == "list":
        items = value.rows() if isinstance(value, Numbers) and value.shape[0] <= 256 else value
        if not isinstance(items, list) or len(items) > 256:
            raise InvalidTypeError(f"{spec.name} must be a short list of tensors", spec.name)
        return {str(i): _read_tensor(item, spec.name, spec.dtype) for i, item in enumerate(items)}
    if spec.group == "dict":
        if not isinstance(value, dict):
            raise InvalidTypeError(f"{spec.name} must be an object of tensors by name", spec.name)
        dtypes = {member.name: member.dtype for member in spec.members}
        return {
            name: _read_tensor(item, name[:80], dtypes.get(name)) for name, item in value.items()
        }
    return {spec.name: _read_tensor(value, spec.name, spec.dtype)}


class V1Inference(Inference):
    def __init__(self, request: Request, model: ServedModel, operation: Operation[Any]) -> None:
        super().__init__(request.scope[SCOPE_KEY], model, request.receive)
        self.operation, self.query = operation, request.scope["query_string"]
        self.given = self.exchange.header(b"content-type").partition(";")[0].strip().lower()
        self.wanted = _preferred_form(self.exchange.header(b"accept")[:500])
        self.json_reply = self.wanted == JSON
        self.all_json = self.given not in (NPY, NPZ) and not self.given.startswith("audio/")
        if not self.all_json:
            # Only a .npy is read in place; the others may expand a thousandfold.
            self.brief_bytes = IN_PLACE_BYTES if self.given == NPY else 0

    def decode(self, body: memoryview) -> Decoded:
        operation = self.operation
        tensors: dict[str, Array] = {}
        parameters: dict[str, Any] = {}
        if self.all_json:
            specs = {spec.name: spec for spec in operation.inputs}
            for name, value in self.parse_json(body).items():
                if name not in specs:
                    parameters[name] = plain(value)
                elif value is not None:
                    tensors |= _read_input(value, specs[name])
        elif self.given == NPZ:
            tensors = npy.read_npz(body, self._allow_inflated)
            for name in tensors.keys() & operation.parameters.model_fields.keys():
                parameters[name] = tensors.pop(name)
        elif self.given == NPY:
            name = next(iter(operation.named_inputs), "input")
            tensors[name] = npy.read_npy(body, name)
        elif operation.inputs and operation.inputs[0].audio:
            tensors["audio"], rate = read_audio(io.BytesIO(body), self._allow_inflated)
            if "sample_rate" in operation.parameters.model_fields:
                parameters["sample_rate"] = rate
        else:
            raise InvalidValueError(
                f"{operation.name} takes no audio file; send JSON, .npy or .npz"
            )
        if self.query:
            self._add_query(parameters)
        return Decoded(operation, tensors, parameters)

    def _allow_inflated(self, total: int, more: int) -> None:
        check_inflated_size(total, self.settings)
        self.ticket.reserve(2 * more)

    def _add_query(self, parameters: dict[str, Any]) -> None:
        types = self.operation.parameter_types
        for name, text in _query_texts(self.query):
            value = from_text(text, types.get(name, set()))
            if name in parameters and not np.array_equal(parameters[name], value):
                raise InvalidValueError(
                    f"the body and the query disagree on {name[:80]}", name[:80]
                )
            parameters[name] = value

    def _audio_output(self) -> str | None:
        return next((spec.name for spec in self.operation.outputs if spec.audio), None)

    def check(self, job: Job) -> None:
        if self.wanted == WAV and not self._audio_output():
            raise InvalidValueError(
                f"{self.operation.name} makes no audio; accept JSON, {NPY} or {NPZ}"
            )

    def encode(self, job: Job, results: Results) -> Reply:
        facts = {name: job.scalars.get(name) for name in self.operation.reports}
        if self.wanted == WAV:
            audio = results[self._audio_output() or ""]
            if audio.ndim == 2 and len(audio) > 1:
                raise InvalidValueError(
                    f"a WAV holds one item, not a batch of {len(audio)}; accept {NPY}"
                )
            return Reply([wav_bytes(audio.ravel(), job.scalars["sample_rate"])], WAV)
        if self.wanted != JSON:
            if any(array.dtype.hasobject for array in results.values()):
                raise InvalidValueError(
                    "strings cannot be written as .npy without pickle; accept JSON"
                )
            if self.wanted == NPY:
                return Reply(npy.write_npy(next(iter(results.values()))), NPY)
            scalars = {name: np.array(fact) for name, fact in facts.items() if fact is not None}
            return Reply(npy.write_npz(results | scalars), NPZ)
        document: dict[str, Any] = {}
        for name, array in results.items():
            # An empty tensor's nested form can still be huge.
            check_json_size(
                "the result as JSON",
                2 * math.prod(array.shape[: (*array.shape, 0).index(0)]),
                self.settings,
            )
            document[name] = {
                "dtype": _NAMES[array.dtype],
                "shape": array.shape,
                "data": json_tensors.write_data(array),
            }
        text = json_tensors.dumps(document | facts)
        check_json_size("the result as JSON", len(text), self.settings)
        return Reply([text])
