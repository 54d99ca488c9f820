"""What every request passes through: its id, the API key, error replies, metrics and the log."""

import hmac
import logging
import random
import re
import time
from collections.abc import Sequence

from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorserve.errors import DisconnectedError, UnauthorizedError
from tensorserve.http.exchange import SCOPE_KEY, Exchange
from tensorserve.http.failures import failure_reply
from tensorserve.service import Service

logger = logging.getLogger("tensorserve")

_PUBLIC = re.compile(
    r"/|/docs|/openapi\.json|/v2/health/(live|ready)|/(static|docs-static)/[\w.-]+"
)
_SAFE_ID = re.compile(rb"[\w.:-]{1,128}")


class BrokenResponseError(Exception):
    """Makes the server drop the connection, so that a response cut short cannot look whole."""


class Gateway:
    def __init__(self, app: ASGIApp, service: Service, direct: Sequence[Route]) -> None:
        """A POST to one of the `direct` routes skips the framework's inner layers."""
        self._direct = direct
        self._app, self._service = app, service
        key = service.settings.api_key
        self._key = key.get_secret_value().strip().encode() if key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = dict(scope["headers"])
        given_id = headers.get(b"x-request-id", b"")
        request_id = (
            given_id.decode() if _SAFE_ID.fullmatch(given_id) else f"{random.getrandbits(64):016x}"
        )
        scope[SCOPE_KEY] = exchange = Exchange(self._service, headers, request_id)
        started = False

        async def send_with_headers(message: Message) -> None:
            nonlocal started
            if not started:
                started, exchange.status = True, message["status"]
                message["headers"] = [*message["headers"], *_own_headers(exchange)]
            await send(message)

        try:
            if self._key is not None and not _PUBLIC.fullmatch(scope["path"]):
                self._authorize(headers.get(b"authorization", b""), self._key)
            await self._handler(scope)(scope, receive, send_with_headers)
        except Exception as error:
            reply = failure_reply(error, exchange, scope["path"])
            if not started:
                await reply(scope, receive, send_with_headers)
            elif not isinstance(error, DisconnectedError):
                raise BrokenResponseError(f"request {request_id} was cut short: {error}") from None
        finally:
            self._finish(exchange, scope)

    def _handler(self, scope: Scope) -> ASGIApp:
        for route in self._direct if scope["method"] == "POST" else ():
            if match := route.path_regex.match(scope["path"]):
                scope["path_params"] = match.groupdict()
                return route.app
        return self._app

    @staticmethod
    def _authorize(authorization: bytes, key: bytes) -> None:
        scheme, _, token = authorization.partition(b" ")
        if not (hmac.compare_digest(token.strip(), key) and scheme.lower() == b"bearer"):
            raise UnauthorizedError("send the API key as `Authorization: Bearer KEY`")

    def _finish(self, exchange: Exchange, scope: Scope) -> None:
        service, model, ticket = self._service, exchange.model, exchange.ticket
        seconds = time.perf_counter() - exchange.started
        if ticket:
            service.admission.release(ticket)
            service.note_memory_used(ticket.reserved_bytes)
        if model and ticket:
            timing = seconds, ticket.queue_seconds, ticket.compute_seconds
            service.metrics.count_inference(
                model.name, model.version, bool(exchange.failure), *timing, exchange.rows
            )
        if model or exchange.failure:
            service.metrics.count_request(
                model.name if model else "", exchange.status, exchange.failure
            )
        if service.settings.access_log:
            fields = {
                "request_id": exchange.request_id,
                "method": scope["method"],
                "path": scope["path"][:200],
                "status": exchange.status,
                "milliseconds": round(seconds * 1e3, 2),
            }
            logger.info("%s %s %r %d %.2f ms", *fields.values(), extra={"fields": fields})


def _own_headers(exchange: Exchange) -> list[tuple[bytes, bytes]]:
    headers = [(b"x-request-id", exchange.request_id.encode())]
    if ticket := exchange.ticket:
        total = time.perf_counter() - exchange.started
        times = ticket.queue_seconds * 1e3, ticket.compute_seconds * 1e3, total * 1e3
        headers.append(
            (b"server-timing", b"queue;dur=%.2f, compute;dur=%.2f, total;dur=%.2f" % times)
        )
    if exchange.service.draining:
        headers.append((b"connection", b"close"))
    return headers
