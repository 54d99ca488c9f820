"""Requests and responses of /v1: JSON, .npy, .npz and audio."""

import io
from collections.abc import AsyncGenerator
from functools import lru_cache
from typing import Any
from urllib.parse import parse_qs

import numpy as np
from starlette.types import Scope

from tensorserve.codecs import json_tensors, npy
from tensorserve.codecs.dtypes import DTYPE_NAMES, DTYPES_BY_NAME
from tensorserve.codecs.json_document import Numbers, plain
from tensorserve.codecs.shapes import declared_shape
from tensorserve.codecs.text_parameters import from_text
from tensorserve.dataplane.codec import Call
from tensorserve.dataplane.inference import Inference
from tensorserve.http.body import check_inflated_size
from tensorserve.http.exchange import JSON, Exchange
from tensorserve.http.reply import Reply, StreamedReply
from tensorserve.http.tensor_route import (
    WORK_PER_PACKED_BYTE,
    WORK_PER_PARSED_BYTE,
    HttpCodec,
    with_seed,
)
from tensorserve.kernels.arrays import Array, DType
from tensorserve.kernels.errors import InvalidTypeError, InvalidValueError, excerpt
from tensorserve.kernels.operation import Job, Results, TensorSpec
from tensorserve.models.audio import pcm16, read_audio, wav_bytes, wav_header
from tensorserve.models.repository.served import ServedModel
from tensorserve.protocol.codec import WORK_PER_BINARY_BYTE

NPY, NPZ, WAV = "application/x-npy", "application/x-npz", "audio/wav"
_MAX_LISTED = 4096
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
        wanted = DTYPES_BY_NAME.get(value["dtype"]) if isinstance(value["dtype"], str) else None
        if wanted is None:
            raise InvalidTypeError(
                f"the dtype of {name} must be one of: {', '.join(DTYPES_BY_NAME)}", name
            )
    shape = declared_shape(plain(value["shape"]), name) if "shape" in value else None
    return json_tensors.read_data(value["data"], wanted, shape, name)


def _read_input(value: Any, spec: TensorSpec) -> dict[str, Array]:
    if spec.group == "list":
        items = (
            value.rows() if isinstance(value, Numbers) and value.shape[0] <= _MAX_LISTED else value
        )
        if not isinstance(items, list) or len(items) > _MAX_LISTED:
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


class V1Codec(HttpCodec):
    def __init__(self, exchange: Exchange, inference: Inference, scope: Scope) -> None:
        super().__init__(exchange, inference, scope)
        self._task, self._query = scope["path_params"].get("task"), scope["query_string"]
        self._given = exchange.header(b"content-type").partition(";")[0].strip().lower()
        self._wanted = _preferred_form(exchange.header(b"accept")[:500])
        self.json_reply = self._wanted == JSON
        self.all_json = self._given not in (NPY, NPZ) and not self._given.startswith("audio/")

    def take(self, model: ServedModel, body: memoryview) -> None:
        super().take(model, body)
        self._operation = model.operation(self._task)
        if self._wanted == WAV and not self._audio_output():
            raise InvalidValueError(
                f"{self._operation.name} makes no audio; accept JSON, {NPY} or {NPZ}"
            )

    def _work_of(self, body_bytes: int) -> float:
        if self.all_json:
            return body_bytes * WORK_PER_PARSED_BYTE
        return body_bytes * (WORK_PER_BINARY_BYTE if self._given == NPY else WORK_PER_PACKED_BYTE)

    def _decode(self, body: memoryview) -> Call:
        operation = self._operation
        tensors: dict[str, Array] = {}
        parameters: dict[str, Any] = {}
        if self.all_json:
            specs = {spec.name: spec for spec in operation.inputs}
            for name, value in self._parse_json(body).items():
                if name not in specs:
                    parameters[name] = plain(value)
                elif value is not None:
                    tensors |= _read_input(value, specs[name])
        elif self._given == NPZ:
            tensors = npy.read_npz(body, self._allow_inflated)
            for name in tensors.keys() & operation.parameters.model_fields.keys():
                parameters[name] = tensors.pop(name)
        elif self._given == NPY:
            name = next(iter(operation.named_inputs), "input")
            tensors[name] = npy.read_npy(body, name)
        elif operation.inputs and operation.inputs[0].audio:
            name = operation.inputs[0].name
            tensors[name], rate = read_audio(io.BytesIO(body), self._allow_inflated)
            if "sample_rate" in operation.parameters.model_fields:
                parameters["sample_rate"] = rate
        else:
            raise InvalidValueError(
                f"{operation.name} takes no audio file; send JSON, .npy or .npz"
            )
        if self._query:
            self._add_query(parameters)
        return Call(operation, tensors, parameters)

    def _allow_inflated(self, total: int, more: int) -> None:
        check_inflated_size(total, self._settings)
        self._inference.reserve(2 * more)

    def _add_query(self, parameters: dict[str, Any]) -> None:
        types = self._operation.parameter_types
        for name, text in _query_texts(self._query):
            value = from_text(text, types.get(name, set()))
            if self._given.startswith("audio/") and parameters.get(name, value) != value:
                raise InvalidValueError(
                    f"the audio file and the query disagree on {name[:80]}", name[:80]
                )
            parameters[name] = value

    def _audio_output(self) -> str | None:
        return next((spec.name for spec in self._operation.outputs if spec.audio), None)

    def _json_tensor(self, array: Array) -> dict[str, Any]:
        data = self._json_data(array)
        return {"dtype": DTYPE_NAMES[array.dtype], "shape": array.shape, "data": data}

    def _encode(self, job: Job, results: Results) -> Reply:
        scalars = {name: job.scalars.get(name) for name in self._operation.reports}
        if self._wanted == JSON:
            tensors = {name: self._json_tensor(array) for name, array in results.items()}
            return Reply([self._json_text(tensors | scalars)])
        if self._wanted == WAV:
            audio = results[self._audio_output() or ""]
            if audio.ndim == 2 and len(audio) > 1:
                raise InvalidValueError(
                    f"a WAV holds one item, not a batch of {len(audio)}; accept {NPY}"
                )
            return Reply([wav_bytes(audio.ravel(), job.scalars["sample_rate"])], WAV)
        if any(array.dtype.hasobject for array in results.values()):
            raise InvalidValueError("strings cannot be written as .npy without pickle; accept JSON")
        widened = [array for array in results.values() if array.dtype.kind == "V"]
        self._inference.reserve(sum(2 * array.nbytes for array in widened))
        if self._wanted == NPY:
            return Reply(npy.write_npy(next(iter(results.values()))), NPY)
        self._inference.reserve(sum(array.nbytes for array in results.values()))
        known = {name: np.array(value) for name, value in scalars.items() if value is not None}
        return Reply(npy.write_npz(results | known), NPZ)

    def write_stream(self, job: Job, length: int | None, pieces: AsyncGenerator[Results]) -> Reply:
        if not (name := self._audio_output()) or length is None:
            return super().write_stream(job, length, pieces)
        header = wav_header(length, job.scalars["sample_rate"])
        samples = (pcm16(piece[name]) async for piece in pieces)
        return with_seed(StreamedReply(header, samples, len(header) + 2 * length, WAV), job)
