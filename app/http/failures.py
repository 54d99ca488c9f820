"""Middleware that turns every failure into the one error form."""

import orjson
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from tensorserve.errors import DisconnectedError, Failure, describe_failure, release_frames
from tensorserve.http.exchange import JSON, SCOPE_KEY, Exchange

_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    503: {"retry-after": "1"},
}


class BrokenResponseError(Exception):
    """Makes the server drop the connection, so that a response cut short cannot look whole."""


class ErrorReplies:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self.app(scope, receive, send)
            return
        except Exception as error:
            if scope["type"] != "http":
                raise
            exchange: Exchange = scope[SCOPE_KEY]
            exchange.failure = failure = _describe(error, exchange)
            release_frames(error)
            headers = getattr(error, "headers", None) or _HEADERS.get(failure.status)
            if exchange.status:
                if isinstance(error, DisconnectedError):
                    return
                message = f"request {exchange.request_id} was cut short: {failure.message}"
                raise BrokenResponseError(message) from None
        body = orjson.dumps({"error": failure.message, "field": failure.field})
        await Response(body, failure.status, headers, JSON)(scope, receive, send)


def _describe(error: Exception, exchange: Exchange) -> Failure:
    recorded = exchange.inference.failure if exchange.inference else None
    if isinstance(error, HTTPException):
        failure = Failure(error.status_code, "no_route", f"{error.detail}; /docs lists the routes")
    else:
        failure = describe_failure(error, exchange.request_id, exchange.invalid_status)
    if not recorded:
        exchange.plane.record_failure(failure, error, exchange.request_id)
    return failure
