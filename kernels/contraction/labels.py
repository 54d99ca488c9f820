"""Strings of axis labels, and their sizes."""

import itertools
import math
from collections.abc import Container, Iterator, Mapping

GAP = "|"
"""Among a tensor's labels, where its memory is not contiguous."""


def among(labels: str, wanted: str) -> str:
    return "".join([label for label in labels if label in wanted])


def without(labels: str, unwanted: str) -> str:
    return "".join([label for label in labels if label not in unwanted])


def runs_among(labels: str, wanted: str) -> list[str]:
    """The stretches of `labels` that hold only wanted ones."""
    marked = "".join([label if label in wanted else GAP for label in labels])
    return [run for run in marked.split(GAP) if run]


def shared_runs(labels: str, other: str) -> list[str]:
    """`labels` in the fewest stretches that are each contiguous in `other` too."""
    runs: list[str] = []
    for label in labels:
        if runs and runs[-1][-1] + label in other:
            runs[-1] += label
        else:
            runs.append(label)
    return runs


def unused_labels(used: Container[str]) -> Iterator[str]:
    """Labels for axes that the caller did not name, beginning with the Greek letters."""
    letters = map(chr, itertools.count(ord("\N{GREEK SMALL LETTER ALPHA}")))
    return (letter for letter in letters if letter not in used)


class Sizes(dict[str, int]):
    """The length of each label, and the product of the lengths for any string of them."""

    def __missing__(self, labels: str) -> int:
        self[labels] = size = math.prod([self.lengths[c] for c in labels if c != GAP])
        return size

    def __init__(self, lengths: Mapping[str, int]) -> None:
        self.lengths = lengths

    def shape(self, labels: str | tuple[str, ...]) -> tuple[int, ...]:
        return tuple([self[each] for each in labels])

    def replace(self, lengths: Mapping[str, int]) -> "Sizes":
        return Sizes({**self.lengths, **lengths})
