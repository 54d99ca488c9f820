"""Strings of axis labels, and their sizes."""

import math
from collections.abc import Mapping

GAP = "|"
"""Among a tensor's labels, where its memory is not contiguous."""


def among(labels: str, wanted: str) -> str:
    return "".join([label for label in labels if label in wanted])


def without(labels: str, unwanted: str) -> str:
    return "".join([label for label in labels if label not in unwanted])


def runs_among(labels: str, wanted: str) -> list[str]:
    """The stretches of `labels` that hold only wanted ones."""
    return "".join([label if label in wanted else " " for label in labels]).split()


class Sizes(dict[str, int]):
    """The length of each label, and the product of the lengths for any string of them."""

    def __missing__(self, labels: str) -> int:
        self[labels] = size = math.prod([self._lengths[c] for c in labels if c != GAP])
        return size

    def __init__(self, lengths: Mapping[str, int]) -> None:
        self._lengths = lengths

    def shape(self, labels: str | tuple[str, ...]) -> tuple[int, ...]:
        return tuple([self[each] for each in labels])

    def replace(self, lengths: Mapping[str, int]) -> "Sizes":
        return Sizes({**self._lengths, **lengths})
