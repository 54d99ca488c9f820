"""Routes that carry tensors. FastAPI's own would validate bodies that are not its to read."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tensorserve.codecs import json_writer
from tensorserve.codecs.json_document import parse_object
from tensorserve.dataplane.codec import Call, Codec
from tensorserve.dataplane.inference import Inference
from tensorserve.errors import DisconnectedError, SlowTransferError
from tensorserve.http.body import check_json_size, inflate, receive_body
from tensorserve.http.exchange import SCOPE_KEY, Exchange
from tensorserve.http.reply import EventReply, Reply
from tensorserve.kernels.arrays import Array
from tensorserve.kernels.errors import InvalidValueError
from tensorserve.kernels.operation import Job, Results
from tensorserve.models.repository.served import ServedModel
from tensorserve.protocol.codec import WORK_PER_BINARY_BYTE, WORK_PER_TEXT_BYTE

WORK_PER_PARSED_BYTE = 3000
WORK_PER_PACKED_BYTE = 1e6
"""Compressed data may expand a thousandfold."""


class HttpCodec(Codec[Reply]):
    """Made from a request's headers. Subclasses say how its bytes are read and written."""

    all_json = True
    """Whether the whole body is JSON."""
    aligned_at = 0
    json_reply = True
    _json_bytes_written = 0

    def __init__(self, exchange: Exchange, inference: Inference, scope: Scope) -> None:
        self._inference, self._settings = inference, inference.settings
        self._encoding = exchange.header(b"content-encoding").lower().removeprefix("identity")

    def take(self, model: ServedModel, body: memoryview) -> None:
        self._model, self._body = model, body
        size = len(body)
        self.reading_work = size * WORK_PER_PACKED_BYTE if self._encoding else self._work_of(size)

    @abstractmethod
    def _work_of(self, body_bytes: int) -> float: ...

    @abstractmethod
    def _decode(self, body: memoryview) -> Call: ...

    @abstractmethod
    def _encode(self, job: Job, results: Results) -> Reply: ...

    def read(self) -> Call:
        body = self._body
        return self._decode(
            inflate(body, self._encoding, self._inference) if self._encoding else body
        )

    def expect(self, result_bytes: int) -> float:
        if not self.json_reply:
            return result_bytes * WORK_PER_BINARY_BYTE
        # Numbers take about as many characters as bytes at the least.
        check_json_size("the result as JSON", result_bytes, self._settings)
        return result_bytes * WORK_PER_TEXT_BYTE

    def write(self, job: Job, results: Results) -> Reply:
        return with_seed(self._encode(job, results), job)

    def _parse_json(self, content: memoryview) -> dict[str, Any]:
        check_json_size("the request's JSON", len(content), self._settings)
        return parse_object(content, self._settings.max_nesting, self._inference.reserve)

    def _json_data(self, array: Array) -> Any:
        before = self._json_bytes_written

        def allow(text_bytes: int, memory_bytes: int) -> None:
            self._json_bytes_written = max(self._json_bytes_written, before + text_bytes)
            check_json_size("the result as JSON", self._json_bytes_written, self._settings)
            self._inference.reserve(memory_bytes)

        return json_writer.write_data(array, allow)

    def _json_text(self, document: Any) -> bytes:
        text = json_writer.dumps(document)
        check_json_size("the result as JSON", len(text), self._settings)
        return text


def with_seed(reply: Reply, job: Job) -> Reply:
    if "seed" in job.scalars:
        reply.headers["tensorserve-seed"] = job.scalars["seed"]
    return reply


MakeCodec = Callable[[Exchange, Inference, Scope], HttpCodec]


async def _client_left(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class _Endpoint:
    def __init__(self, make_codec: MakeCodec, model: ServedModel | None) -> None:
        self._make_codec, self._model = make_codec, model

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange: Exchange = scope[SCOPE_KEY]
        path, model = scope["path_params"], self._model
        reply = None
        try:
            with exchange.begin(model.name if model else path["name"]) as inference:
                inference.model = model
                if seconds := exchange.header(b"tensorserve-timeout"):
                    if not seconds.replace(".", "", 1).isdecimal():
                        raise InvalidValueError("Tensorserve-Timeout must be a number of seconds")
                    inference.shorten_deadline(float(seconds))
                codec = self._make_codec(exchange, inference, scope)
                body = await receive_body(
                    exchange, inference, receive, codec.all_json, codec.aligned_at
                )
                inference.client_left = partial(_client_left, receive)
                codec.take(
                    model or await inference.find_model(path["name"], path.get("version")), body
                )
                reply = await inference.answer(codec)
                if not reply.is_short:
                    await reply.send_in_slices(scope, send, inference)
                    return
        except (DisconnectedError, SlowTransferError):
            raise
        except Exception:
            if not (isinstance(reply, EventReply) and exchange.status and inference.failure):
                raise
            # The status has been sent, but events can still say what went wrong.
            exchange.failure = inference.failure
            await reply.end_with(inference.failure, send)
            return
        del codec, body
        # By now it holds no place, however long its client takes to read it.
        await reply.send_whole(send)


def tensor_route(path: str, make_codec: MakeCodec, model: ServedModel | None = None) -> Route:
    """Without a `model`, the path names one."""
    return Route(path, _Endpoint(make_codec, model), methods=["POST"])
