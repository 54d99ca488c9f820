"""Text over HTTP: /v1's `generate`, and Triton's generate extension."""

from abc import abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any
from urllib.parse import parse_qs

import numpy as np
from starlette.types import Scope

from tensorserve.codecs.json_document import plain
from tensorserve.dataplane.codec import Call
from tensorserve.dataplane.inference import Inference
from tensorserve.http.exchange import Exchange
from tensorserve.http.reply import EventReply, Reply
from tensorserve.http.tensor_route import WORK_PER_PARSED_BYTE, HttpCodec, with_seed
from tensorserve.http.v1_codec import V1Codec
from tensorserve.kernels.errors import InvalidTypeError, InvalidValueError
from tensorserve.kernels.operation import Job, Results
from tensorserve.models.generation.declaration import GENERATE
from tensorserve.protocol.envelope import read_envelope
from tensorserve.protocol.generation import TEXT_INPUT, TEXT_OUTPUT


class _TextCodec(HttpCodec):
    """An event has the form of the whole reply."""

    @abstractmethod
    def _document(self, job: Job, results: Results) -> dict[str, Any]: ...

    def _encode(self, job: Job, results: Results) -> Reply:
        return Reply([self._json_text(self._document(job, results))])

    def write_stream(self, job: Job, length: int | None, pieces: AsyncGenerator[Results]) -> Reply:
        async def documents() -> AsyncGenerator[bytes]:
            async with aclosing(pieces):
                async for piece in pieces:
                    yield self._json_text(self._document(job, piece))

        return with_seed(EventReply(documents()), job)


class V1GenerateCodec(_TextCodec, V1Codec):
    def _decode(self, body: memoryview) -> Call:
        call = super()._decode(body)
        # Unlike other lists in a query, these may hold commas.
        if stops := parse_qs(self._query.decode(errors="replace")).get("stop"):
            call.parameters["stop"] = stops
        return call

    def _encode(self, job: Job, results: Results) -> Reply:
        if self.json_reply:
            return super()._encode(job, results)
        return V1Codec._encode(self, job, {"ids": results["ids"]})

    def _document(self, job: Job, results: Results) -> dict[str, Any]:
        return {
            "text": results["text"].item(),
            "ids": self._json_tensor(results["ids"]),
            "finish_reason": results["finish_reason"].item() or None,
            "seed": job.scalars.get("seed"),
        }


class TritonGenerateCodec(_TextCodec):
    def __init__(
        self, exchange: Exchange, inference: Inference, scope: Scope, streams: bool
    ) -> None:
        super().__init__(exchange, inference, scope)
        self._streams = streams

    def _work_of(self, body_bytes: int) -> float:
        return body_bytes * WORK_PER_PARSED_BYTE

    def _decode(self, body: memoryview) -> Call:
        operation = self._model.operation(GENERATE.name)
        document = plain(self._parse_json(body))
        text, self._id = document.pop(TEXT_INPUT, None), document.pop("id", "")
        nested = document.pop("parameters", None) or {}
        for name, value, kind in (
            (TEXT_INPUT, text, str),
            ("id", self._id, str),
            ("parameters", nested, dict),
        ):
            if not isinstance(value, kind):
                what = "a string" if kind is str else "an object"
                raise InvalidTypeError(f"{name} must be {what}", name)
        # The extension lets parameters stand beside the text as well.
        if twice := document.keys() & nested.keys():
            name = min(twice)[:80]
            raise InvalidValueError(f"{name} is both in `parameters` and beside it", name)
        envelope = read_envelope({"inputs": [], "parameters": document | nested})
        parameters = {**envelope.parameters, "stream": self._streams}
        tensors = {"prompt": np.array([text], object)}
        return Call(operation, tensors, parameters, envelope.timeout_seconds, envelope.priority)

    def _document(self, job: Job, results: Results) -> dict[str, Any]:
        return {
            **({"id": self._id.encode(errors="replace").decode()} if self._id else {}),
            "model_name": self._model.name,
            "model_version": self._model.version,
            TEXT_OUTPUT: results["text"].item(),
            "ids": results["ids"].tolist(),
            "finish_reason": results["finish_reason"].item() or None,
            **job.scalars,
        }
