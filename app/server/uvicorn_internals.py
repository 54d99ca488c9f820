"""Everything that relies on how uvicorn works inside. pyproject.toml caps its version for this.

Left alone, uvicorn would wait forever for a request's headers and for a client to read, keep any
amount of pipelined requests, miss the departure of a client that pipelines, drop the body of a
request that offers an upgrade, and send chunks to a client of HTTP/1.0.
"""

import asyncio
import select
import weakref
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, cast

import httptools
import uvicorn
from starlette.types import ASGIApp
from uvicorn.loops.auto import auto_loop_factory
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from tensorserve.http.reply import SLICE_BYTES
from tensorserve.settings import Settings

MAX_HEAD_BYTES = 2**20
FLUSH_SECONDS = 3
"""After the drain, for the last responses to leave."""
_JOINED_BYTES = 2**14
_PEEK_SECONDS = 0.25


def run(main: Coroutine[Any, Any, None]) -> None:
    """On uvloop, where there is one."""
    with asyncio.Runner(loop_factory=auto_loop_factory()) as runner:
        runner.run(main)


class HttpServer(uvicorn.Server):
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        class Connection(_Connection):
            head_patience = settings.transfer_timeout
            write_patience = settings.transfer_timeout + SLICE_BYTES / settings.min_transfer_rate

        config = uvicorn.Config(
            app,
            http=Connection,
            ws="none",
            lifespan="on",
            workers=settings.workers,
            ssl_certfile=settings.tls_cert_file,
            ssl_keyfile=settings.tls_key_file,
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=settings.keep_alive_timeout,
            timeout_graceful_shutdown=FLUSH_SECONDS,
        )
        super().__init__(config)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would close the port at once, before the drain."""
        yield


class _JoiningTransport:
    """Holds short writes until the event loop's turn ends, so that a response is one packet."""

    def __init__(
        self, transport: asyncio.Transport, soon: Callable[..., object], linger: Callable[[], None]
    ) -> None:
        self._transport, self._soon, self._linger = transport, soon, linger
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
        if not self.is_closing():
            self._flush()
            self._transport.close()
            self._linger()

    def _flush(self) -> None:
        held, self._held = self._held, b""
        if held and not self.is_closing():
            self._transport.write(held)


class _PipelineFlow(FlowControl):
    """Reads no more requests while some that were read still wait for their turn."""

    def __init__(self, transport: asyncio.Transport, pipeline: object) -> None:
        super().__init__(transport)
        self._pipeline = pipeline

    def resume_reading(self) -> None:
        if self.read_paused and not self._pipeline:
            super().resume_reading()


def _without_chunks(cycle: RequestResponseCycle) -> None:
    """In HTTP/1.0, a body of unknown length ends with the connection."""
    # A cycle that held itself would keep its request until the next collection.
    own, open_ended = weakref.proxy(cycle), False

    async def send(message: Any) -> None:
        nonlocal open_ended
        if not own.response_started:
            names = (name.lower() for name, _ in message.get("headers", ()))
            if open_ended := b"content-length" not in names:
                own.chunked_encoding = own.keep_alive = False
        elif open_ended:
            own.expected_content_length = len(message.get("body", b""))
        await RequestResponseCycle.send(own, message)

    cycle.send = send  # type: ignore[method-assign]


class _Connection(HttpToolsProtocol):
    head_patience: float
    """Seconds in which headers must be complete once begun, and that a refused body may stall."""
    write_patience: float
    _head_deadline: asyncio.TimerHandle | None = None
    _write_deadline: asyncio.TimerHandle | None = None
    _peek: asyncio.TimerHandle | None = None
    _answering: RequestResponseCycle | None = None
    _head_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = _PipelineFlow(transport, self.pipeline)
        joining = _JoiningTransport(transport, self.loop.call_soon, self._limit_writing)
        self.transport = cast(asyncio.Transport, joining)
        # uvicorn counts a connection as idle only from its first response on.
        self.timeout_keep_alive_task = self.loop.call_later(
            self.timeout_keep_alive, self.timeout_keep_alive_handler
        )

    def connection_lost(self, exc: Exception | None) -> None:
        self._unset_keepalive_if_required()
        # uvicorn tells only the last request that it read, which need not be the one in progress.
        self.cycle = self._answering or self.cycle
        self.pipeline.clear()
        super().connection_lost(exc)
        for timer in (self._head_deadline, self._write_deadline, self._peek):
            if timer:
                timer.cancel()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle
        if cycle.scope["http_version"] == "1.0":
            _without_chunks(cycle)
        super()._start_asgi_task(cycle, app)

    def _should_upgrade(self) -> bool:
        """Makes uvicorn pass over a request that offers any upgrade. `_feed` parses it again."""
        return True

    def data_received(self, data: bytes | memoryview) -> None:
        before = self.cycle
        self._unset_keepalive_if_required()
        self._feed(data)
        if self.pipeline and not self._peek:
            self._peek_for_hangup()
        if (cycle := self.cycle) is not before or (cycle and not cycle.response_complete):
            # The application has the request, and its own limits.
            if cycle is not before and (self._head_bytes or self._head_deadline):
                self._stop_waiting()
            if cycle.scope is not self.scope:
                self._count_head(len(data))
            return
        if cycle and cycle.scope is self.scope:
            # What comes after the response is the rest of a body that was refused.
            self._stop_waiting()
        else:
            self._count_head(len(data))
        if not self._head_deadline:
            self._head_deadline = self.loop.call_later(self.head_patience, self.transport.close)

    def _count_head(self, size: int) -> None:
        self._head_bytes += size
        if self._head_bytes > MAX_HEAD_BYTES:
            self.send_400_response(f"The request's headers are over {MAX_HEAD_BYTES} bytes.")

    def _stop_waiting(self) -> None:
        if self._head_deadline:
            self._head_deadline.cancel()
        self._head_deadline, self._head_bytes = None, 0

    def _feed(self, data: bytes | memoryview) -> None:
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as stop:
                if self.parser.get_method() == b"CONNECT":
                    break
                data = self._head_without_upgrade() + data[stop.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
            except httptools.HttpParserError:
                break
        self.send_400_response("Invalid HTTP request received.")

    def _head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        lines = [b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, version)]
        lines += [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([*lines, b"", b""])

    def _peek_for_hangup(self) -> None:
        """While reading is paused, the event loop would not notice that the client has closed."""
        self._peek = None
        if not self.pipeline or self.transport.is_closing() or not hasattr(select, "POLLRDHUP"):
            return
        poll = select.poll()
        poll.register(self.transport.get_extra_info("socket").fileno(), select.POLLRDHUP)
        if poll.poll(0):
            self.transport.abort()
        else:
            self._peek = self.loop.call_later(_PEEK_SECONDS, self._peek_for_hangup)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._limit_writing()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_deadline and not self.transport.is_closing():
            self._write_deadline.cancel()
            self._write_deadline = None

    def _limit_writing(self) -> None:
        """Closing would wait for the client to read what is buffered, so this aborts."""
        if not self._write_deadline:
            self._write_deadline = self.loop.call_later(self.write_patience, self.transport.abort)
