"""A response whose parts are sent as they are, with no copy to join them."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

import orjson
from starlette.types import Scope, Send

from tensorserve.codecs.npy import Buffer
from tensorserve.dataplane.inference import Inference
from tensorserve.errors import Failure
from tensorserve.http.exchange import JSON

SLICE_BYTES = 2**20
EVENTS = "text/event-stream"
_SHORT_BYTES = 2**16


class Reply:
    def __init__(
        self,
        parts: Sequence[Buffer],
        media_type: str = JSON,
        headers: dict[str, Any] | None = None,
    ) -> None:
        self._parts, self._size = parts, sum(map(len, parts))
        self.headers = {"content-type": media_type, **(headers or {})}
        self.is_short = self._size <= _SHORT_BYTES

    def _start(self) -> dict[str, Any]:
        headers = [(name.encode(), str(value).encode()) for name, value in self.headers.items()]
        return {"type": "http.response.start", "status": 200, "headers": headers}

    async def send_whole(self, send: Send) -> None:
        self.headers["content-length"] = self._size
        await send(self._start())
        await send({"type": "http.response.body", "body": b"".join(self._parts)})

    async def send_in_slices(self, scope: Scope, send: Send, inference: Inference) -> None:
        """Slices keep the request's memory counted until the client has really taken it."""
        self.headers["content-length"] = self._size
        await inference.send(send(self._start()), SLICE_BYTES)
        await self._send_parts(self._parts, send, inference)
        await inference.send(send({"type": "http.response.body"}), SLICE_BYTES)

    async def _send_parts(self, parts: Sequence[Buffer], send: Send, inference: Inference) -> None:
        for part in parts:
            for start in range(0, len(part), SLICE_BYTES):
                body = part[start : start + SLICE_BYTES]
                message = {"type": "http.response.body", "body": body, "more_body": True}
                await inference.send(send(message), SLICE_BYTES)


class StreamedReply(Reply):
    def __init__(
        self, head: bytes, rest: AsyncGenerator[bytes], size: int, media_type: str
    ) -> None:
        super().__init__([head], media_type)
        self._rest, self._size, self.is_short = rest, size, False

    async def send_in_slices(self, scope: Scope, send: Send, inference: Inference) -> None:
        if scope["http_version"] == "1.0":
            # It has no chunks. nginx speaks it to its upstreams by default.
            self.headers["content-length"] = self._size
        async with aclosing(self._rest) as rest:
            # The first piece is made before the status is sent, so most failures are proper errors.
            first = await anext(rest)
            await inference.send(send(self._start()), SLICE_BYTES)
            await self._send_parts([*self._parts, first], send, inference)
            async for piece in rest:
                await self._send_parts([piece], send, inference)
        await inference.send(send({"type": "http.response.body"}), SLICE_BYTES)


class EventReply(Reply):
    """Server-sent events, each of one JSON document."""

    def __init__(self, documents: AsyncGenerator[bytes]) -> None:
        # The second keeps nginx from holding events back until its buffer is full.
        unbuffered = {"cache-control": "no-cache", "x-accel-buffering": "no"}
        super().__init__([], f"{EVENTS}; charset=utf-8", unbuffered)
        self._documents, self.is_short = documents, False

    async def send_in_slices(self, scope: Scope, send: Send, inference: Inference) -> None:
        async with aclosing(self._documents) as documents:
            first = await anext(documents)
            await inference.send(send(self._start()), SLICE_BYTES)
            await self._send_parts([_event(first)], send, inference)
            async for document in documents:
                await self._send_parts([_event(document)], send, inference)
        await inference.send(send({"type": "http.response.body"}), SLICE_BYTES)

    @staticmethod
    async def end_with(failure: Failure, send: Send) -> None:
        document = orjson.dumps({"error": failure.message, "field": failure.field})
        await send({"type": "http.response.body", "body": _event(document)})


def _event(document: bytes) -> bytes:
    return b"data: %s\n\n" % document
