"""Carrying on in a forked process, which has its parent's objects but none of its threads."""

import ctypes
import os
import weakref
from typing import Protocol


class _Restartable(Protocol):
    def restart(self) -> None: ...


_abandoned: weakref.WeakSet[object] = weakref.WeakSet()
_restarted: weakref.WeakSet[_Restartable] = weakref.WeakSet()


def abandon_in_child(owner: object) -> None:
    """A child must never destroy this: it would wait for ever on threads that are not there."""
    _abandoned.add(owner)


def restart_in_child(owner: _Restartable) -> None:
    _restarted.add(owner)


def _carry_on() -> None:
    for owner in _abandoned:
        # Unlike a reference from a global, this one outlasts the interpreter's exit.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    for restartable in list(_restarted):
        restartable.restart()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_carry_on)
