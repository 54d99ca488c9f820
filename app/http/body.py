"""Receiving a request's body within the limits on size and time."""

import time
import zlib
from typing import Any

import numpy as np
from starlette.requests import Request
from starlette.types import Receive

from tensorserve.codecs.json_document import parse_object
from tensorserve.errors import DisconnectedError, UnreadableError
from tensorserve.http.exchange import SCOPE_KEY, Exchange
from tensorserve.kernels.errors import LimitError, excerpt
from tensorserve.scheduling.admission import Ticket
from tensorserve.settings import Settings

_ALIGNMENT = 64
_SMALL_JSON_BYTES = 2**17
_INFLATE_STEP = 4096
_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}


class JsonLimitError(LimitError):
    def __init__(self, what: str, size: int, limit: int) -> None:
        super().__init__(f"{what} in bytes", size, "max_json_bytes", limit)
        self.args = (
            f"{self.args[0]}, or use a binary form: .npy or .npz on /v1, binary tensors on /v2",
        )


def check_json_size(what: str, size: int, settings: Settings) -> None:
    if size > settings.max_json_bytes:
        raise JsonLimitError(what, size, settings.max_json_bytes)


def check_inflated_size(size: int, settings: Settings) -> None:
    if size > settings.max_inflated_bytes:
        raise LimitError(
            "the inflated size in bytes", size, "max_inflated_bytes", settings.max_inflated_bytes
        )


async def receive_body(
    exchange: Exchange, ticket: Ticket, receive: Receive, all_json: bool, aligned_at: int = 0
) -> memoryview:
    """The byte at `aligned_at` lands on an aligned address, so a tensor there is used in place."""
    settings = exchange.service.settings

    def allow(total: int, more: int) -> None:
        if total > settings.max_body_bytes:
            raise LimitError("the body in bytes", total, "max_body_bytes", settings.max_body_bytes)
        if all_json:
            check_json_size("the request's JSON", total, settings)
        ticket.reserve(more)

    declared = int(exchange.headers.get(b"content-length", 0))
    allow(declared, declared)
    start, received = time.monotonic(), 0
    buffer: memoryview | None = None
    chunks = []
    while True:
        behind = min(time.monotonic(), start + received / settings.min_transfer_rate)
        message = await ticket.transfer(receive(), behind + settings.transfer_timeout)
        if message["type"] == "http.disconnect":
            raise DisconnectedError("the client left during the upload")
        if ticket.stop_reason:
            raise ticket.stop_reason
        chunk = message.get("body", b"")
        if 0 < len(chunk) == declared <= _SMALL_JSON_BYTES and not message.get("more_body"):
            return memoryview(chunk)
        if declared:
            buffer = buffer or _aligned_buffer(declared, aligned_at)
            buffer[received : received + len(chunk)] = chunk
        else:
            allow(received + len(chunk), 2 * len(chunk))
            chunks.append(chunk)
        received += len(chunk)
        if not message.get("more_body"):
            return buffer[:received] if buffer else memoryview(b"".join(chunks))


def _aligned_buffer(size: int, aligned_at: int) -> memoryview:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    # An allocation starts on a multiple of 16, which is enough for every dtype.
    offset = -aligned_at % _ALIGNMENT
    return memory.data[offset : offset + size]


def inflate(body: memoryview, encoding: str, settings: Settings, ticket: Ticket) -> memoryview:
    """Inflate twice: first only to count, so that a bomb is refused without taking memory."""
    if encoding not in _WINDOW_BITS:
        raise UnreadableError(f"the Content-Encoding {excerpt(encoding)} is not gzip or deflate")
    inflater, size = zlib.decompressobj(_WINDOW_BITS[encoding]), 0
    try:
        for start in range(0, len(body), _INFLATE_STEP):
            size += len(inflater.decompress(body[start : start + _INFLATE_STEP]))
            check_inflated_size(size, settings)
            if inflater.unused_data:
                break
    except zlib.error as error:
        raise UnreadableError(f"the body is not valid {encoding}: {error}") from None
    if not inflater.eof or inflater.unused_data or start + _INFLATE_STEP < len(body):
        raise UnreadableError(f"the body is not one whole {encoding} stream")
    ticket.reserve(size)
    return memoryview(zlib.decompress(body, _WINDOW_BITS[encoding], max(size, 1)))


async def receive_small_json(request: Request) -> dict[str, Any]:
    """The body of a route that takes no tensors. An empty one is an empty object."""
    exchange: Exchange = request.scope[SCOPE_KEY]
    exchange.ticket = exchange.service.admission.admit()
    body = await receive_body(exchange, exchange.ticket, request.receive, all_json=True)
    if len(body) > _SMALL_JSON_BYTES:
        raise UnreadableError(f"this route takes at most {_SMALL_JSON_BYTES} bytes")
    return parse_object(body, exchange.service.settings.max_nesting) if body else {}
