"""How codecs tell their caller of the memory that they are about to take."""

from collections.abc import Callable

Reserve = Callable[[int], object]
"""Told of memory before it is taken, in bytes to add. It may raise."""

STRING_BYTES = 96
"""What a Python string in an array takes, beside its characters."""


def unlimited(size: int) -> None:
    """The `Reserve` of a caller that keeps no account of memory."""


class Scratch:
    """Memory that is used for one piece after another, so that only the largest counts."""

    def __init__(self, reserve: Reserve) -> None:
        self._reserve, self._reserved = reserve, 0

    def need(self, size: int) -> None:
        if size > self._reserved:
            self._reserve(size - self._reserved)
            self._reserved = size
