"""Errors that only a server raises, and what any error means to a caller."""

from typing import NamedTuple

from tensorserve.kernels.errors import (
    InvalidValueError,
    LimitError,
    ModelError,
    NotFoundError,
    TensorserveError,
)


class UnreadableError(TensorserveError, ValueError):
    """The body is not what it claims to be."""


class UnauthorizedError(TensorserveError):
    """The API key is missing or wrong."""


class ForbiddenError(TensorserveError):
    """The request comes from a page, or names a host, that is not allowed."""


class SwitchedOffError(TensorserveError):
    """The route is not allowed with these settings."""


class SlowTransferError(TensorserveError):
    """The client sends or reads too slowly."""


class BusyError(TensorserveError):
    """The server is full or draining; the same request may succeed later."""


class DeadlineError(TensorserveError):
    """The request ran out of time."""


class DisconnectedError(TensorserveError):
    """The client has gone."""


class Failure(NamedTuple):
    status: int
    """HTTP's, which the metrics use for every transport."""
    reason: str
    """One of a few fixed words."""
    message: str
    field: str | None = None


_KINDS: dict[type[BaseException], tuple[int, str]] = {
    UnreadableError: (400, "unreadable"),
    ModelError: (400, "model"),
    UnauthorizedError: (401, "unauthorized"),
    ForbiddenError: (403, "forbidden"),
    SwitchedOffError: (403, "switched_off"),
    NotFoundError: (404, "not_found"),
    SlowTransferError: (408, "slow_transfer"),
    LimitError: (413, "limit"),
    MemoryError: (413, "limit"),
    InvalidValueError: (422, "invalid"),
    DisconnectedError: (499, "disconnected"),
    BusyError: (503, "busy"),
    DeadlineError: (504, "deadline"),
}


def release_frames(error: BaseException | None) -> None:
    """An error that has been answered is often in a cycle with its frames, which would keep the
    request's tensors until the next full collection."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        error.__traceback__, error = None, error.__context__


def _text(value: str) -> str:
    # A caller's text may hold lone surrogates, which neither JSON nor protobuf can.
    return value.encode(errors="replace").decode()


def describe_failure(error: BaseException, request_id: str, invalid_status: int = 422) -> Failure:
    status, reason = next(
        (_KINDS[kind] for kind in type(error).__mro__ if kind in _KINDS), (500, "internal")
    )
    if isinstance(error, TensorserveError):
        message, field = str(error), error.field
    elif isinstance(error, MemoryError):
        message, field = "the request needs more memory than the server has; ask for less", None
    else:
        message, field = "internal error", None
    if status == 500:
        message += f"; the server's log has the details under the id {request_id}"
    status = invalid_status if status == 422 else status
    return Failure(status, reason, _text(message), field and _text(field))
