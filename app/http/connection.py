"""One client's connection: uvicorn's handling, with limits on what comes before a request."""

import asyncio
from collections.abc import Callable
from typing import Any, ClassVar, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 2**20
_JOINED_BYTES = 2**14


class _JoiningTransport:
    """Holds short writes until the event loop's turn ends, so that a response is one packet."""

    def __init__(self, transport: asyncio.Transport, soon: Callable[..., object]) -> None:
        self._transport, self._soon = transport, soon
        self._held = b""
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if len(self._held) + len(data) > _JOINED_BYTES:
            self._flush()
            self._transport.write(data)
            return
        if not self._held:
            self._soon(self._flush)
        self._held += data

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        held, self._held = self._held, b""
        if held and not self.is_closing():
            self._transport.write(held)


class Connection(HttpToolsProtocol):
    """Left alone, uvicorn would wait forever for a request's headers, and keep any amount."""

    patience: ClassVar[float]
    """Seconds in which headers must be complete once begun, and that a refused body may stall."""
    _deadline: asyncio.TimerHandle | None = None
    _head_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        joining = _JoiningTransport(transport, self.loop.call_soon)
        self.transport = cast(asyncio.Transport, joining)
        # uvicorn counts a connection as idle only from its first response on.
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        self._unset_keepalive_if_required()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        before = self.cycle
        super().data_received(data)
        if (cycle := self.cycle) is not before or (cycle and not cycle.response_complete):
            # The application has the request, and its own limits.
            if self._deadline:
                self._stop_waiting()
            return
        if cycle and cycle.scope is self.scope:
            # What comes after the response is the rest of a body that was refused.
            self._stop_waiting()
        else:
            self._head_bytes += len(data)
        if self._head_bytes > MAX_HEAD_BYTES:
            self.send_400_response(f"The request's headers are over {MAX_HEAD_BYTES} bytes.")
        elif not self._deadline:
            self._deadline = self.loop.call_later(self.patience, self.transport.close)

    def _stop_waiting(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline, self._head_bytes = None, 0
