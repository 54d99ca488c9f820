"""Bounding what is in flight, by count and by memory."""

import threading
import time
from collections import Counter

from tensorserve.dataplane.ticket import Ticket
from tensorserve.errors import BusyError, SlowTransferError
from tensorserve.kernels.errors import LimitError
from tensorserve.settings import Settings

_GRACE_SECONDS = 1
"""How far a transfer may lag before a full server gives its place to another request."""


def _full(what: str, setting: str) -> BusyError:
    return BusyError(
        f"the server is at its limit of {what} (TENSORSERVE_{setting.upper()}); try again"
    )


def _too_slow() -> SlowTransferError:
    return SlowTransferError(
        "the transfer stalled or was too slow "
        "(TENSORSERVE_TRANSFER_TIMEOUT, TENSORSERVE_MIN_TRANSFER_RATE)"
    )


class Budget:
    """Memory that requests reserve before they use it, from any thread."""

    def __init__(self, what: str, setting: str, limit: int) -> None:
        self._what, self._setting, self.limit = what, setting, limit
        self.used = 0
        self._lock = threading.Lock()

    def check(self, held: int, more: int) -> None:
        """A request that could never fit is over a limit; one that might later finds us busy."""
        if self.used + more <= self.limit:
            return
        if held + more > self.limit:
            what = f"the request's {self._what} in bytes"
            raise LimitError(what, held + more, self._setting, self.limit)
        raise _full(f"{self._what} in use", self._setting)

    def take(self, held: int, more: int) -> int:
        """Give what the request then holds."""
        with self._lock:
            self.check(held, more)
            self.used += more
        return held + more

    def give_back(self, size: int) -> None:
        with self._lock:
            self.used -= size


class Admission:
    def __init__(self, settings: Settings, device_bytes: int | None = None) -> None:
        self._settings = settings
        self.memory = Budget("memory", "max_bytes_in_flight", settings.max_bytes_in_flight)
        self.device_memory = Budget("device memory", "gpu_memory_bytes", device_bytes or 0)
        self.tickets: set[Ticket] = set()
        self._placed: set[Ticket] = set()
        """Those that count against `max_requests`. The others only wait to be read or to end."""
        self.closed = False

    def admit(self, model: str = "") -> Ticket:
        if self.closed:
            raise BusyError("the server is shutting down; try again")
        if len(self._placed) >= self._settings.max_requests:
            self._push_out(model)
        ticket = Ticket(model)
        self.tickets.add(ticket)
        self._placed.add(ticket)
        return ticket

    def _push_out(self, newcomer: str) -> None:
        """Nobody can keep others out by stalling, or by filling the server with one queue."""
        late = time.monotonic() - _GRACE_SECONDS
        stalled = next((each for each in self._placed if each.lags_since < late), None)
        if stalled:
            self._placed.remove(stalled)
            stalled.stop(_too_slow())
            return
        shares = Counter(each.model for each in self._placed)
        fair = shares[newcomer] + 1
        queued = [each for each in self._placed if each.queued_at and shares[each.model] > fair]
        if not queued:
            raise _full("requests", "max_requests")
        newest = max(queued, key=lambda each: (shares[each.model], each.queued_at))
        self._placed.remove(newest)
        newest.stop(_full("requests", "max_requests"))

    def mark_long(self, ticket: Ticket) -> None:
        """Long requests get only some of the places, so that short ones always find one."""
        if ticket.is_long:
            return
        if sum(other.is_long for other in self._placed) >= self._settings.max_long_requests:
            raise _full("long requests", "max_long_requests")
        ticket.is_long = True

    def interrupt_slow_transfers(self) -> None:
        """One sweep from time to time costs far less than a timer for every read and write."""
        late = time.monotonic() - self._settings.transfer_timeout
        for ticket in [
            each for each in self.tickets if each.lags_since + each.more_patience < late
        ]:
            ticket.stop(_too_slow())

    def vacate(self, ticket: Ticket) -> None:
        """A finished reply needs only its memory, so a slow reader keeps nobody out."""
        self._placed.discard(ticket)

    def release(self, ticket: Ticket) -> None:
        self._placed.discard(ticket)
        self.tickets.discard(ticket)
        self.memory.give_back(ticket.reserved_bytes)
        if ticket.device_bytes:
            self.device_memory.give_back(ticket.device_bytes)
