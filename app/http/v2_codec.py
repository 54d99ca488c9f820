"""Inference requests and responses of /v2: JSON, with Triton's binary tensors after it."""

import marshal
import math
from functools import lru_cache
from typing import Any

from starlette.types import Scope

from tensorserve.codecs import json_tensors
from tensorserve.codecs.json_document import plain
from tensorserve.codecs.npy import Buffer
from tensorserve.codecs.protocol_tensors import DATATYPES, read_binary, write_binary
from tensorserve.dataplane.codec import Call
from tensorserve.dataplane.inference import Inference
from tensorserve.errors import UnreadableError
from tensorserve.http.exchange import Exchange
from tensorserve.http.reply import Reply
from tensorserve.http.tensor_route import WORK_PER_PARSED_BYTE, HttpCodec
from tensorserve.kernels.arrays import Array
from tensorserve.kernels.errors import InvalidValueError
from tensorserve.kernels.operation import Job, Results
from tensorserve.protocol import schema
from tensorserve.protocol.codec import work_per_input_byte
from tensorserve.protocol.envelope import REMEMBERED_BYTES, Envelope, read_envelope
from tensorserve.protocol.generation import open_request

HEADER_LENGTH = "inference-header-content-length"


def _open(document: dict[str, Any]) -> tuple[Envelope, str, list[Any]]:
    """Take a parsed request apart into its envelope, its id, and each input's `data` or None."""
    request_id = document.pop("id") if type(document.get("id")) is str else ""
    entries = document.get("inputs")
    data = [
        entry.pop("data", None) if type(entry) is dict else None
        for entry in (entries if type(entries) is list else ())
    ]
    try:
        # Unlike JSON text or a tuple, this key keeps apart 1, 1.0 and true, and infinity and null.
        key = marshal.dumps(document, 2)
    except ValueError:  # It holds a long list, still in the parser's form.
        key = b""
    short = 0 < len(key) <= REMEMBERED_BYTES
    return _remembered(key) if short else read_envelope(plain(document)), request_id, data


@lru_cache(maxsize=256)
def _remembered(key: bytes) -> Envelope:
    return read_envelope(marshal.loads(key))


class V2Codec(HttpCodec):
    _header_bytes: int | None = None

    def __init__(self, exchange: Exchange, inference: Inference, scope: Scope) -> None:
        super().__init__(exchange, inference, scope)
        # Clients' content types say nothing; this header alone marks binary tensors.
        if length := exchange.header(HEADER_LENGTH.encode()):
            if not (length.isdecimal() and len(length) < 20):
                raise UnreadableError("Inference-Header-Content-Length must be a number of bytes")
            self._header_bytes = self.aligned_at = int(length)
            self.all_json = False

    def _work_of(self, body_bytes: int) -> float:
        if self._header_bytes is None:
            return body_bytes * WORK_PER_PARSED_BYTE
        tensors = body_bytes * work_per_input_byte(self._model)
        return self._header_bytes * WORK_PER_PARSED_BYTE + tensors

    def _decode(self, body: memoryview) -> Call:
        split = len(body) if self._header_bytes is None else self._header_bytes
        if split > len(body):
            raise UnreadableError(
                f"Inference-Header-Content-Length is {split}, but the body has {len(body)} bytes"
            )
        raw = self._header_bytes == 0
        document = self._raw_request(len(body)) if raw else self._parse_json(body[:split])
        envelope, self._id, data = _open(document)
        self._request = request = open_request(envelope, self._model, self._inference.reserve)
        self.json_reply = not request.has_binary_outputs
        return request.call(self._read_inputs(envelope, data, body[split:]))

    def _raw_request(self, size: int) -> dict[str, Any]:
        """The request that a body of one input's bytes, with no JSON, stands for."""
        model = self._model
        specs = [spec for spec in model.default_operation.named_inputs.values() if spec.required]
        spec = specs[0] if len(specs) == 1 else None
        shape = list(spec.shape) if spec else []
        if model.max_batch_size and shape:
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

    def _read_inputs(
        self, envelope: Envelope, data: list[Any], binary: memoryview
    ) -> dict[str, Array]:
        tensors = {}
        for (name, dtype, shape, size), values in zip(envelope.inputs, data, strict=True):
            shown = name[:80]
            if (size is None) == (values is None):
                raise InvalidValueError(f"{shown} needs either `data` or `binary_data_size`", shown)
            if size is None:
                tensors[name] = json_tensors.read_data(values, dtype, shape, shown)
                continue
            if not 0 <= size <= len(binary):
                raise InvalidValueError(
                    f"{shown} has a binary_data_size beyond the {len(binary)} bytes left", shown
                )
            tensors[name] = read_binary(binary[:size], dtype, shape, shown, self._inference.reserve)
            binary = binary[size:]
        if len(binary):
            raise InvalidValueError(f"{len(binary)} bytes follow the last binary input")
        return tensors

    def expect(self, result_bytes: int) -> float:
        if self._request.classifies:
            return self._request.writing_work(result_bytes)
        return max(super().expect(result_bytes), self._request.writing_work(result_bytes))

    def _encode(self, job: Job, results: Results) -> Reply:
        document = schema.InferResponse(
            model_name=self._model.name, model_version=self._model.version, outputs=[]
        )
        parts: list[Buffer] = []
        for name, array, binary in self._request.outputs(job, results):
            output = schema.ResponseOutput(
                name=name, datatype=DATATYPES[array.dtype], shape=array.shape
            )
            if binary:
                parts.append(write_binary(array, self._inference.reserve))
                output["parameters"] = {"binary_data_size": len(parts[-1])}
            else:
                output["data"] = self._json_data(array.reshape(-1))
            document["outputs"].append(output)
        if self._id:
            document["id"] = self._id.encode(errors="replace").decode()
        if job.scalars:
            document["parameters"] = dict(job.scalars)
        text = self._json_text(document)
        if not parts:
            return Reply([text])
        return Reply([text, *parts], "application/octet-stream", {HEADER_LENGTH: len(text)})
