"""Errors that only a server raises."""

from tensorserve.kernels.errors import TensorserveError


class UnreadableError(TensorserveError, ValueError):
    """The body is not what it claims to be."""


class UnauthorizedError(TensorserveError):
    """The API key is missing or wrong."""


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
