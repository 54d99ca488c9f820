"""Middleware that every request passes through, whoever sends it."""

import time
from collections.abc import Awaitable
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tensorserve.access import request_id
from tensorserve.dataplane.plane import DataPlane
from tensorserve.http.exchange import SCOPE_KEY, Exchange

_FIRST_SEGMENTS = {"", "v1", "v2", "metrics", "docs", "openapi.json", "static", "docs-static"}
_TIMED_STEPS = 32
"""Proxies allow a response a few KiB of headers."""


class PathPrefix:
    """Some proxies strip their prefix and some keep it. The router wants it kept."""

    def __init__(self, app: ASGIApp, prefix: str) -> None:
        self.app, self._prefix = app, prefix

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] == "http":
            scope["root_path"], path = self._prefix, f"{scope['path']}/"
            rest = path.removeprefix(f"{self._prefix}/")
            if rest == path or rest.partition("/")[0] not in _FIRST_SEGMENTS:
                scope["path"] = self._prefix + scope["path"]
        return self.app(scope, receive, send)


class Exchanges:
    """Gives each request its `Exchange`, and each response the headers that come from it."""

    def __init__(self, app: ASGIApp, plane: DataPlane) -> None:
        self.app, self._plane = app, plane

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] != "http":
            return self.app(scope, receive, send)
        headers, path = (
            dict(scope["headers"]),
            scope["path"].removeprefix(scope.get("root_path", "")),
        )
        identity = request_id(headers.get(b"x-request-id"))
        scope[SCOPE_KEY] = exchange = Exchange(self._plane, path, headers, identity)

        def send_with_headers(message: Message) -> Awaitable[None]:
            if not exchange.status:
                exchange.status = message["status"]
                message["headers"] = [*message["headers"], *_own_headers(exchange)]
            return send(message)

        return self.app(scope, receive, send_with_headers)


def _own_headers(exchange: Exchange) -> list[tuple[bytes, bytes]]:
    headers = [(b"x-request-id", exchange.request_id.encode())]
    if inference := exchange.inference:
        timing, total = inference.timing, time.monotonic() - inference.started
        times = timing.queue * 1e3, timing.compute * 1e3, total * 1e3
        text = b"queue;dur=%.2f, compute;dur=%.2f, total;dur=%.2f" % times
        for model, seconds in timing.steps[:_TIMED_STEPS]:
            text += b', step;desc="%s";dur=%.2f' % (quote(model[:40]).encode(), seconds * 1e3)
        headers.append((b"server-timing", text))
    if exchange.plane.draining:
        headers.append((b"connection", b"close"))
    return headers


class AccessLog:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.monotonic()
        try:
            await self.app(scope, receive, send)
        finally:
            if exchange := scope.get(SCOPE_KEY):
                fields = {
                    "request_id": exchange.request_id,
                    "method": scope["method"],
                    "path": scope["path"][:200],
                    "status": exchange.status,
                }
                model = exchange.inference and exchange.inference.model
                exchange.plane.log_access(fields, start, model, exchange.failure)
