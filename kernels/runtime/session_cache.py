"""The sessions that are kept for reuse."""

import itertools
import threading
from collections.abc import Callable
from dataclasses import dataclass

from tensorserve.kernels.runtime.graph import Program
from tensorserve.kernels.runtime.sessions import Session

# Resident memory of a session that holds no weights, measured on ONNX Runtime 1.32.
_SESSION_BYTES = 96 * 1024
_NODE_BYTES = 6 * 1024


@dataclass(slots=True)
class _Entry:
    session: Session
    size: int
    last_use: int


class SessionCache:
    """Drops the least recently used session when over a bound.

    A hit takes no lock. cachetools' locked lookup took as long as a small run does.
    """

    def __init__(self, build: Callable[[Program], Session], count: int, size: int) -> None:
        self._build, self._max_count, self._max_size = build, count, size
        self._entries: dict[str, _Entry] = {}
        self._uses = itertools.count(1)
        self._lock = threading.Lock()
        self._misses = self._size = self._last_use = 0

    def get(self, program: Program) -> Session:
        entry = self._entries.get(program.structure) or self._add(program)
        entry.last_use = self._last_use = next(self._uses)
        return entry.session

    def statistics(self) -> dict[str, int]:
        return {
            "hits": max(0, self._last_use - self._misses),
            "misses": self._misses,
            "sessions": len(self._entries),
            "bytes": self._size,
        }

    def _add(self, program: Program) -> _Entry:
        entries = self._entries
        with self._lock:
            if entry := entries.get(program.structure):
                return entry
            size = _SESSION_BYTES + _NODE_BYTES * len(program.nodes)
            entry = _Entry(self._build(program), size, self._last_use)
            while entries and (
                len(entries) >= self._max_count or self._size + size > self._max_size
            ):
                oldest = min(entries, key=lambda structure: entries[structure].last_use)
                self._size -= entries.pop(oldest).size
            entries[program.structure] = entry
            self._size += size
            self._misses += 1
            return entry
