"""Stopping work from another thread."""

from contextvars import ContextVar

import onnxruntime as ort

from tensorserve.kernels.errors import CancelledError


class Cancellation:
    """A flag that long work checks between tiles and steps, and ONNX Runtime between nodes."""

    def __init__(self) -> None:
        self._cancelled = False
        self._run_options: ort.RunOptions | None = None

    @property
    def run_options(self) -> ort.RunOptions:
        if self._run_options is None:
            self._run_options = ort.RunOptions()
            # A failed run raises; ONNX Runtime would also print it.
            self._run_options.log_severity_level = 4
        if self._cancelled:
            self._run_options.terminate = True
        return self._run_options

    def cancel(self) -> None:
        self._cancelled = True
        if self._run_options is not None:
            self._run_options.terminate = True

    def check(self) -> None:
        if self._cancelled:
            raise CancelledError("the work was cancelled")


_NEVER = Cancellation()
current_cancellation: ContextVar[Cancellation] = ContextVar("cancellation", default=_NEVER)


def check_cancelled() -> None:
    current_cancellation.get().check()
