"""Every failure as a status, a bounded reason and the one error form."""

import logging

from starlette.exceptions import HTTPException

from tensorserve import errors
from tensorserve.http.exchange import Exchange, Reply
from tensorserve.kernels import errors as kernel_errors

logger = logging.getLogger("tensorserve")

_KINDS: dict[type[BaseException], tuple[int, str]] = {
    errors.UnreadableError: (400, "unreadable"),
    kernel_errors.ModelError: (400, "model"),
    errors.UnauthorizedError: (401, "unauthorized"),
    errors.SwitchedOffError: (403, "switched_off"),
    kernel_errors.NotFoundError: (404, "not_found"),
    errors.SlowTransferError: (408, "slow_transfer"),
    kernel_errors.LimitError: (413, "limit"),
    MemoryError: (413, "limit"),
    kernel_errors.InvalidValueError: (422, "invalid"),
    errors.DisconnectedError: (499, "disconnected"),
    errors.BusyError: (503, "busy"),
    errors.DeadlineError: (504, "deadline"),
}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    503: {"retry-after": "1"},
}


def _text(value: str) -> str:
    # A caller's text may hold lone surrogates, which JSON cannot.
    return value.encode(errors="replace").decode()


def failure_reply(error: BaseException, exchange: Exchange, path: str) -> Reply:
    status, reason = next(
        (_KINDS[kind] for kind in type(error).__mro__ if kind in _KINDS), (500, "internal")
    )
    message, headers = str(error), _HEADERS.get(status, {})
    if isinstance(error, HTTPException):
        status, reason, headers = error.status_code, "no_route", dict(error.headers or {})
        message = f"{error.detail}; /docs lists the routes"
    elif isinstance(error, MemoryError):
        message = "the request needs more memory than the server has; ask for less"
    elif status == 500:
        logger.error("Request %s failed", exchange.request_id, exc_info=error)
        message = (
            f"internal error; the server's log has the details under the id {exchange.request_id}"
        )
    elif status == 422 and path.startswith("/v2"):
        status = 400
    exchange.failure = reason
    field = getattr(error, "field", None)
    reply = Reply.json({"error": _text(message), "field": field and _text(field)}, status)
    reply.headers |= headers
    return reply
