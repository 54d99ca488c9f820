"""Stopping work from another thread."""

from contextvars import ContextVar

import onnxruntime as ort

from tensorserve.kernels.errors import CancelledError


class Cancellation:
    """A flag that long work checks between tiles and steps, and ONNX Runtime between nodes."""

    def __init__(self) -> None:
        self.run_options = ort.RunOptions()
        # A failed run raises; ONNX Runtime would also print it.
        self.run_options.log_severity_level = 4

    def cancel(self) -> None:
        self.run_options.terminate = True

    def check(self) -> None:
        if self.run_options.terminate:
            raise CancelledError("the work was cancelled")


_NEVER = Cancellation()
current_cancellation: ContextVar[Cancellation] = ContextVar("cancellation", default=_NEVER)


def check_cancelled() -> None:
    current_cancellation.get().check()
