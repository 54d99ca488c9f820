"""Which tensors are contracted with which, found in a time that is bounded for any network."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from opt_einsum import paths

from tensorserve.kernels.cancellation import check_cancelled
from tensorserve.kernels.contraction.labels import Sizes
from tensorserve.kernels.runtime.costs import contraction as tuning

MOST_ELEMENTS = 2**128
"""Far beyond any memory. Below it every cost fits a float, and no tensor has very many axes."""

Path: TypeAlias = tuple[tuple[int, ...], ...]
"""As in NumPy: the places in a list from which tensors are taken. Results go to its end."""
_Labels: TypeAlias = frozenset[str]


class TooLargeError(Exception):
    """A tensor on the way would have more than `MOST_ELEMENTS`."""


class _SearchTooLongError(Exception):
    pass


class Join(NamedTuple):
    """Operands are numbered from 0, and each join's result takes the next number."""

    first: int
    second: int
    sizes: tuple[int, int, int]
    """The elements of the two, and of their result."""
    axes: int
    """Of the two together."""


class Network(NamedTuple):
    """Terms that have no repeated label and no axis of size 1, and the order of their joins."""

    terms: Sequence[str]
    output: str
    sizes: Sizes
    joins: Sequence[Join]


class _Joiner:
    def __init__(self, terms: Sequence[str], output: str, lengths: Mapping[str, int]) -> None:
        self._lengths = lengths
        self._uses = uses = Counter("".join(terms) + output)
        # What only one operand has is summed before any join.
        self._tensors = [frozenset([c for c in term if uses[c] > 1]) for term in terms]
        self._elements = list(map(self._count, self._tensors))
        self.joins: list[Join] = []

    def join_all(self, numbers: Sequence[int]) -> int:
        """Join some of the tensors in a cheap order, and give the number of their result."""
        path: Sequence[Sequence[int]] = [range(len(numbers))]
        if len(numbers) > 2:
            tensors = [self._tensors[number] for number in numbers]
            inside = Counter(itertools.chain(*tensors))
            kept = frozenset([c for c, count in inside.items() if count < self._uses[c]])
            path = _search(tensors, kept, inside, self._lengths)
        live = list(numbers)
        for places in path:
            *others, result = _take(live, places)
            for other in reversed(others):
                result = self._join(other, result)
            live.append(result)
        return live[0]

    def _join(self, first: int, second: int) -> int:
        left, right = self._tensors[first], self._tensors[second]
        self._uses.subtract(left & right)
        result = frozenset([label for label in left | right if self._uses[label] > 1])
        self._tensors.append(result)
        self._elements.append(self._count(result))
        sizes = self._elements[first], self._elements[second], self._elements[-1]
        self.joins.append(Join(first, second, sizes, len(left) + len(right)))
        return len(self._tensors) - 1

    def _count(self, labels: _Labels) -> int:
        if (elements := math.prod([self._lengths[label] for label in labels])) > MOST_ELEMENTS:
            raise TooLargeError
        return elements


def _take(live: list[int], places: Sequence[int]) -> list[int]:
    return [live.pop(place) for place in sorted(places, reverse=True)][::-1]


def _search(
    tensors: list[_Labels], kept: _Labels, uses: Mapping[str, int], lengths: Mapping[str, int]
) -> Sequence[Sequence[int]]:
    lengths = {label: lengths[label] for label in uses}
    if len(tensors) <= tuning.EXHAUSTIVE_OPERANDS:
        return list(paths.optimal(tensors, kept, lengths))
    if len(tensors) <= tuning.SEARCH_OPERANDS and math.prod(lengths.values()) > tuning.SEARCH_WORK:
        return list(paths.dynamic_programming(tensors, kept, lengths))
    weighed = itertools.count()

    def growth(result: int, first: int, second: int, *labels: _Labels) -> int:
        check_cancelled()
        if next(weighed) > tuning.GREEDY_PAIRS or first > MOST_ELEMENTS:
            raise _SearchTooLongError
        return result - first - second

    # The search looks for pairs only along labels that it may sum.
    hubs = {label for label, count in uses.items() if count > tuning.HUB_OPERANDS}
    try:
        return list(paths.greedy(tensors, kept | hubs, lengths, cost_fn=growth))
    except _SearchTooLongError:
        return [range(len(tensors))]


def order_network(terms: Sequence[str], output: str, sizes: Sizes, path: Path | None) -> Network:
    """A `path` must be complete. Where it joins more than two at once, those are ordered here."""
    if len(terms) <= 2 and max(sizes.shape((*terms, output))) <= MOST_ELEMENTS:
        pair = (sizes[terms[0]], sizes[terms[-1]], sizes[output])
        joins = [Join(0, 1, pair, len("".join(terms)))]
        return Network(terms, output, sizes, joins[: len(terms) - 1])
    if max(sizes.shape(tuple(terms))) > MOST_ELEMENTS:
        raise TooLargeError
    joiner, live = _Joiner(terms, output, sizes.lengths), list(range(len(terms)))
    for places in path or [range(len(terms))]:
        live.append(joiner.join_all(_take(live, places)))
    return Network(terms, output, sizes, joiner.joins)


def planning_nanoseconds(operands: int) -> float:
    """About the most that planning a new equation takes."""
    searched = operands > tuning.EXHAUSTIVE_OPERANDS
    pairs = searched * min(operands**3, tuning.GREEDY_PAIRS)
    return operands * tuning.PLANNING_OPERAND + pairs * tuning.PLANNING_PAIR
