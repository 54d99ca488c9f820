"""Receiving a request's body within the limits on size and time."""

import zlib

import numpy as np
from starlette.types import Receive

from tensorserve.dataplane.inference import Inference
from tensorserve.errors import DisconnectedError, UnreadableError
from tensorserve.http.exchange import Exchange
from tensorserve.kernels.errors import LimitError, excerpt
from tensorserve.settings import Settings

_ALIGNMENT = 64
_SMALL_BYTES = 2**17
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
    exchange: Exchange, inference: Inference, receive: Receive, all_json: bool, aligned_at: int = 0
) -> memoryview:
    """The byte at `aligned_at` lands on an aligned address, so a tensor there is used in place.

    Memory is reserved as the bytes arrive, so a length that is only declared takes none.
    """
    settings = inference.settings

    def check(size: int) -> None:
        if size > settings.max_body_bytes:
            raise LimitError("the body in bytes", size, "max_body_bytes", settings.max_body_bytes)
        if all_json:
            check_json_size("the request's JSON", size, settings)

    declared = int(exchange.headers.get(b"content-length", 0))
    check(declared)
    inference.check_room(declared)
    received = 0
    buffer: memoryview | None = None
    chunks = []
    while True:
        message = await inference.receive(receive(), received)
        if message["type"] == "http.disconnect":
            raise DisconnectedError("the client left during the upload")
        chunk = message.get("body", b"")
        inference.reserve(len(chunk) * (1 if declared else 2))
        if 0 < len(chunk) == declared <= _SMALL_BYTES and not message.get("more_body"):
            return memoryview(chunk)
        if declared:
            buffer = buffer or _aligned_buffer(declared, aligned_at)
            buffer[received : received + len(chunk)] = chunk
        else:
            check(received + len(chunk))
            chunks.append(chunk)
        received += len(chunk)
        if not message.get("more_body"):
            return buffer[:received] if buffer else memoryview(b"".join(chunks))


def _aligned_buffer(size: int, aligned_at: int) -> memoryview:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    # An allocation starts on a multiple of 16, which is enough for every dtype.
    offset = -aligned_at % _ALIGNMENT
    return memory.data[offset : offset + size]


def inflate(body: memoryview, encoding: str, inference: Inference) -> memoryview:
    """Inflate twice: first only to count, so that a bomb is refused without taking memory."""
    if encoding not in _WINDOW_BITS:
        raise UnreadableError(f"the Content-Encoding {excerpt(encoding)} is not gzip or deflate")
    inflater, size = zlib.decompressobj(_WINDOW_BITS[encoding]), 0
    try:
        for start in range(0, len(body), _INFLATE_STEP):
            size += len(inflater.decompress(body[start : start + _INFLATE_STEP]))
            check_inflated_size(size, inference.settings)
            if inflater.unused_data:
                break
    except zlib.error as error:
        raise UnreadableError(f"the body is not valid {encoding}: {error}") from None
    if not inflater.eof or inflater.unused_data or start + _INFLATE_STEP < len(body):
        raise UnreadableError(f"the body is not one whole {encoding} stream")
    inference.reserve(size)
    return memoryview(zlib.decompress(body, _WINDOW_BITS[encoding], max(size, 1)))
