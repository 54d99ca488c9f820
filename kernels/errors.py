"""The errors that callers see."""


class TensorserveError(Exception):
    """An error whose message is safe to show to the caller."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class InvalidValueError(TensorserveError, ValueError):
    """An argument breaks a documented constraint."""


class InvalidTypeError(InvalidValueError, TypeError):
    """An argument has the wrong type or dtype."""


class LimitError(TensorserveError, ValueError):
    """A request is over a limit that a setting controls."""

    def __init__(self, what: str, amount: float, setting: str, limit: float) -> None:
        super().__init__(
            f"{what} ({_figure(amount)}) is over the limit of {_figure(limit)}; "
            f"ask for less or raise TENSORSERVE_{setting.upper()}"
        )


class ModelError(TensorserveError, ValueError):
    """A checkpoint or a stored model cannot be used."""


class ModelFaultError(TensorserveError, RuntimeError):
    """A model failed on a request that was valid, through no fault of the caller."""


class NotFoundError(TensorserveError, LookupError):
    """There is no such model, version or task."""


class DeviceError(TensorserveError, RuntimeError):
    """The chosen device cannot run the work."""


class DeviceMemoryError(TensorserveError, MemoryError):
    """The device has too little free memory for the work."""


class CancelledError(TensorserveError):
    """The work was stopped before it finished."""


def _figure(amount: float) -> str:
    return f"{amount:,.0f}" if amount < 1e13 else f"{min(amount, 1e300):.2g}"


def excerpt(value: object, length: int = 80) -> str:
    """Quote a caller's value in a message, however long the value is."""
    text = repr(value[: length + 1] if isinstance(value, str) else value)
    return text if len(text) <= length else f"{text[:length]}..."
