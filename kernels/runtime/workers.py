"""One pool of compute threads for all sessions."""

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from contextvars import Context, copy_context
from queue import SimpleQueue
from typing import TypeAlias, TypeVar

from tensorserve.kernels.cancellation import current_cancellation
from tensorserve.kernels.runtime.forks import restart_in_child

T = TypeVar("T")

_Request: TypeAlias = "tuple[threading.Lock, Context, Callable[[], None]]"


def _help(requests: "SimpleQueue[_Request | None]") -> None:
    while request := requests.get():
        claim, context, work = request
        if claim.acquire(blocking=False):
            context.run(work)
            claim.release()
        # An idle thread must not keep the last call's tensors alive.
        del request, context, work


def _dismiss(requests: "SimpleQueue[_Request | None]", helpers: int) -> None:
    for _ in range(helpers):
        requests.put(None)


class Workers:
    """Bare locks and a queue hand work over in half the time that an executor's futures take."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.restart()
        restart_in_child(self)

    def restart(self) -> None:
        """Threads start when they are first needed, which in a forked child may be never."""
        self._requests: SimpleQueue[_Request | None] = SimpleQueue()
        self._unstarted = threading.Lock()

    def _start(self) -> None:
        # The calling thread works too.
        for _ in range(self.threads - 1):
            threading.Thread(
                target=_help, args=[self._requests], name="tensorserve-compute", daemon=True
            ).start()
        weakref.finalize(self, _dismiss, self._requests, self.threads - 1)

    def for_each(self, function: Callable[[T], object], items: Sequence[T]) -> None:
        """Call `function` on every item, until one fails.

        Items start in order and none is skipped, so one may wait for the result of an earlier one.
        """
        cancellation = current_cancellation.get()
        positions = itertools.count()
        failures: list[BaseException] = []

        def drain() -> None:
            try:
                while not failures and (position := next(positions)) < len(items):
                    function(items[position])
                    cancellation.check()
            except BaseException as failure:
                failures.append(failure)

        claims = [threading.Lock() for _ in range(min(self.threads, len(items)) - 1)]
        if claims and self._unstarted.acquire(blocking=False):
            self._start()
        for claim in claims:
            self._requests.put((claim, copy_context(), drain))
        drain()
        # This waits for a helper that has begun, and keeps one that is still queued from starting.
        for claim in claims:
            claim.acquire()
        try:
            if failures:
                raise failures[0]
        finally:
            # A request that is still queued holds `drain`, and through it the call's tensors.
            failures.clear()
            function = id
