"""The runtime that the Python functions use. A server has its own."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tensorserve.kernels.runtime.config import RuntimeConfig
from tensorserve.kernels.runtime.engine import Runtime

_lock = threading.Lock()
_runtime: Runtime | None = None
_make_runtime: Callable[[], Runtime] = lambda: Runtime(RuntimeConfig())  # noqa: E731


def configure(make_runtime: Callable[[], Runtime]) -> None:
    """Say how to make the default runtime, which happens on first use."""
    global _runtime, _make_runtime
    with _lock:
        _runtime, _make_runtime = None, make_runtime


def get_runtime() -> Runtime:
    global _runtime
    if _runtime is None:
        with _lock:
            if _runtime is None:
                _runtime = _make_runtime()
    return _runtime


@contextmanager
def use_runtime(runtime: Runtime) -> Iterator[Runtime]:
    """Replace the default runtime for a while."""
    global _runtime
    previous, _runtime = _runtime, runtime
    try:
        yield runtime
    finally:
        _runtime = previous


def _unlock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock)
