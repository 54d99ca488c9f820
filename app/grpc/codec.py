"""gRPC's inference messages."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from functools import lru_cache
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse

from tensorserve.codecs.npy import Buffer
from tensorserve.codecs.protocol_tensors import DATATYPES, read_binary, write_binary
from tensorserve.dataplane.codec import Call, Codec
from tensorserve.dataplane.inference import Inference
from tensorserve.errors import UnreadableError
from tensorserve.grpc.contents import read_contents
from tensorserve.grpc.wire import field_head
from tensorserve.kernels.arrays import Array
from tensorserve.kernels.errors import InvalidValueError
from tensorserve.kernels.operation import Job, Results
from tensorserve.models.repository.served import ServedModel
from tensorserve.protocol.codec import WORK_PER_TEXT_BYTE, work_per_input_byte
from tensorserve.protocol.envelope import REMEMBERED_BYTES, Envelope, read_envelope
from tensorserve.protocol.generation import open_request

_COPIES = 3
"""Of a request: its bytes, the parsed message, and the tensors taken out of that."""
_MOST_TENSORS = 4096
_MOST_REPLY_BYTES = 2**31 - 2**20
_RAW_OUTPUT = ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER


class Answer(NamedTuple):
    """A ModelInferResponse in parts to be joined. After a stream of those it has no outputs."""

    parts: list[Buffer]
    stream: "AsyncGenerator[list[Buffer]] | None" = None
    interleaves: bool = False
    """Whether the stream may be sent among those of other requests, from which its id tells it."""


def parse_request(content: bytes, inference: Inference) -> ModelInferRequest:
    inference.reserve(_COPIES * len(content))
    try:
        return ModelInferRequest.FromString(content)
    except DecodeError:
        raise UnreadableError("the message is not a ModelInferRequest") from None


def _values(parameters: Mapping[str, Any]) -> dict[str, Any]:
    chosen = {name: each.WhichOneof("parameter_choice") for name, each in parameters.items()}
    return {name: kind and getattr(parameters[name], kind) for name, kind in chosen.items()}


def _envelope(message: ModelInferRequest) -> Envelope:
    inputs = [
        {"name": each.name, "datatype": each.datatype, "shape": list(each.shape[:99])}
        | {"parameters": _values(each.parameters)}
        for each in message.inputs
    ]
    outputs = [
        {"name": each.name, "parameters": _values(each.parameters)} for each in message.outputs
    ]
    parameters = _values(message.parameters)
    return read_envelope({"inputs": inputs, "outputs": outputs, "parameters": parameters})


@lru_cache(maxsize=256)
def _remembered(key: bytes) -> Envelope:
    return _envelope(ModelInferRequest.FromString(key))


@lru_cache(maxsize=256)
def _head(model: str, version: str, outputs: tuple[tuple[str, str, tuple[int, ...]], ...]) -> bytes:
    tensors = [{"name": name, "datatype": kind, "shape": shape} for name, kind, shape in outputs]
    response = ModelInferResponse(model_name=model, model_version=version, outputs=tensors)
    return bytes(response.SerializeToString())


def final_mark(is_final: bool) -> bytes:
    """Messages that follow each other merge, so this can be put after any response."""
    mark = {"triton_final_response": {"bool_param": is_final}}
    return bytes(ModelInferResponse(parameters=mark).SerializeToString())


class GrpcCodec(Codec[Answer]):
    def __init__(
        self, inference: Inference, model: ServedModel, message: ModelInferRequest, size: int
    ) -> None:
        self._inference, self._model, self._message = inference, model, message
        self._id = message.id
        typed = not len(message.raw_input_contents)
        self.reading_work = size * (WORK_PER_TEXT_BYTE if typed else work_per_input_byte(model))

    def read(self) -> Call:
        message, reserve = self._message, self._inference.reserve
        del self._message
        if max(map(len, (message.inputs, message.outputs, message.parameters))) > _MOST_TENSORS:
            raise InvalidValueError(f"a request has at most {_MOST_TENSORS} tensors and parameters")
        raw = message.raw_input_contents[:]
        typed = [each.contents if each.HasField("contents") else None for each in message.inputs]
        if raw and (len(raw) != len(typed) or any(each and each.ListFields() for each in typed)):
            raise InvalidValueError(
                "raw_input_contents must have one entry for each input, and excludes `contents`"
            )
        for each in () if raw else message.inputs:
            each.ClearField("contents")
        message.ClearField("raw_input_contents")
        message.ClearField("id")
        key = message.SerializeToString(deterministic=True)
        self.envelope = _remembered(key) if len(key) <= REMEMBERED_BYTES else _envelope(message)
        self._request = open_request(self.envelope, self._model, reserve)
        tensors: dict[str, Array] = {}
        for index, (name, dtype, shape, _) in enumerate(self.envelope.inputs):
            if raw:
                tensors[name] = read_binary(
                    memoryview(raw[index]), dtype, shape, name[:80], reserve
                )
            else:
                tensors[name] = read_contents(typed[index], dtype, shape, name[:80], reserve)
        return self._request.call(tensors)

    def expect(self, result_bytes: int) -> float:
        if result_bytes > _MOST_REPLY_BYTES:
            raise InvalidValueError("the result is over the 2 GiB that gRPC can carry; use HTTP")
        # The joined message, and gRPC's own copy of it.
        self._inference.reserve(2 * result_bytes)
        return self._request.writing_work(result_bytes)

    def write(self, job: Job, results: Results) -> Answer:
        outputs = [(name, array) for name, array, _ in self._request.outputs(job, results)]
        described = tuple([(name, DATATYPES[array.dtype], array.shape) for name, array in outputs])
        parts: list[Buffer] = [_head(self._model.name, self._model.version, described)]
        if self._id or job.scalars:
            scalars = {name: {"int64_param": value} for name, value in job.scalars.items()}
            parts.append(ModelInferResponse(id=self._id, parameters=scalars).SerializeToString())
        # protobuf would copy each tensor three times on its way into the message's bytes.
        for _, array in outputs:
            data = write_binary(array, self._inference.reserve)
            parts += field_head(_RAW_OUTPUT, len(data)), data
        return Answer(parts)


class StreamingCodec(GrpcCodec):
    def write_stream(self, job: Job, length: int | None, pieces: AsyncGenerator[Results]) -> Answer:
        empty = self.write(job._replace(scalars={}), {}).parts

        async def messages() -> AsyncGenerator[list[Buffer]]:
            async with aclosing(pieces):
                async for piece in pieces:
                    yield self.write(job, piece).parts

        # Requests that share a model's steps would share none if they took turns.
        return Answer(empty, messages(), bool(job.enqueue and self._id))
