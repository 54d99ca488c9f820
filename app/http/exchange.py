"""What is known of one request while it is being answered."""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import orjson
from starlette.requests import Request
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from tensorserve.codecs.npy import Buffer
from tensorserve.models.repository.served import ServedModel
from tensorserve.scheduling.admission import Ticket
from tensorserve.service import Service

SCOPE_KEY = "tensorserve"
JSON = "application/json"
_SLICE_BYTES = 2**20


@dataclass
class Exchange:
    service: Service
    headers: dict[bytes, bytes]
    request_id: str
    started: float = field(default_factory=time.perf_counter)
    model: ServedModel | None = None
    ticket: Ticket | None = None
    rows: int = 1
    status: int = 500
    failure: str | None = None

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")


class Reply:
    """A response whose parts are sent as they are, with no copy to join them."""

    def __init__(
        self,
        parts: Sequence[Buffer],
        media_type: str = JSON,
        headers: dict[str, Any] | None = None,
        status: int = 200,
        rest: AsyncGenerator[bytes, None] | None = None,
    ) -> None:
        """With `rest`, the response is chunked and continues with what that yields."""
        self.parts, self.status, self.rest = parts, status, rest
        self.headers = {"content-type": media_type, **(headers or {})}

    @classmethod
    def json(cls, document: Any, status: int = 200) -> "Reply":
        return cls([orjson.dumps(document)], status=status)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = sum(map(len, self.parts))
        if self.rest is None:
            self.headers["content-length"] = size
        headers = [(name.encode(), str(value).encode()) for name, value in self.headers.items()]
        await send({"type": "http.response.start", "status": self.status, "headers": headers})
        if self.rest is None and size <= _SLICE_BYTES // 16:
            await send({"type": "http.response.body", "body": b"".join(self.parts)})
            return
        exchange: Exchange = scope[SCOPE_KEY]
        settings = exchange.service.settings
        patience = settings.transfer_timeout + _SLICE_BYTES / settings.min_transfer_rate

        async def write(part: Buffer) -> None:
            # Slices keep the request's memory counted until the client has really taken it.
            for start in range(0, len(part), _SLICE_BYTES):
                body = part[start : start + _SLICE_BYTES]
                sending = send({"type": "http.response.body", "body": body, "more_body": True})
                ticket = exchange.ticket
                await (ticket.transfer(sending, time.monotonic() + patience) if ticket else sending)

        for part in self.parts:
            await write(part)
        if self.rest is not None:
            async for chunk in self.rest:
                await write(chunk)
        await send({"type": "http.response.body", "body": b""})


class _Endpoint:
    """A bare ASGI endpoint. FastAPI's own would validate bodies that are not its to read."""

    def __init__(self, handler: Callable[[Request], Awaitable[Reply]]) -> None:
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reply = await self._handler(Request(scope, receive))
        await reply(scope, receive, send)


def route(method: str, path: str, handler: Callable[[Request], Awaitable[Reply]]) -> Route:
    return Route(path, _Endpoint(handler), methods=[method], include_in_schema=False)
