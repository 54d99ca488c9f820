"""The order in which an equation's operands are contracted, and each step's layout."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from opt_einsum import paths

from tensorserve.kernels.arrays import DType
from tensorserve.kernels.contraction.labels import Sizes, among, runs_among, without
from tensorserve.kernels.contraction.layout import Choice, Pair
from tensorserve.kernels.sums import LONG_SUM

_EXHAUSTIVE_OPERANDS = 4
_SEARCH_OPERANDS = 8
_SEARCH_WORK = 2e7
"""Below this a better order saves less time than finding it takes."""
_DRAFTS = 3
"""A step's cheapest layout may leave its result in an order that costs later steps more."""
_DRAFT_NANOSECONDS = 15_000
"""What the steps so far must take for it to be worth keeping more than one draft."""

ONES = -1
"""In place of an operand: a tensor of ones, which makes a sum one more contraction."""


class Step(NamedTuple):
    operands: tuple[int, int]
    """Slots: the inputs are numbered from 0, and each step's result takes the next number."""
    slot: int
    terms: tuple[str, str]
    result: str
    choice: Choice
    work: int
    """Floating-point operations."""


class _Draft(NamedTuple):
    """The start of a plan."""

    live: tuple[tuple[int, str], ...]
    """The slot and term of each tensor still to be used."""
    steps: tuple[Step, ...] = ()
    nanoseconds: float = 0


def _order(terms: Sequence[str], output: str, sizes: Sizes) -> list[tuple[int, ...]]:
    """opt_einsum's path, by a search whose time is bounded by the number of operands."""
    if len(terms) <= 2:
        return [(0, 1)] * (len(terms) - 1)
    lengths = {label: sizes[label] for label in "".join(terms)}
    problem = [frozenset(term) for term in terms], frozenset(output), lengths
    if len(terms) <= _EXHAUSTIVE_OPERANDS:
        return list(paths.optimal(*problem))
    if len(terms) <= _SEARCH_OPERANDS and sizes["".join(lengths)] > _SEARCH_WORK:
        return list(paths.dynamic_programming(*problem))
    return list(paths.greedy(*problem))


class _Planner(NamedTuple):
    inputs: int
    output: str
    sizes: Sizes
    dtype: DType
    tuned: bool

    def contract(self, draft: _Draft, first: int, second: int) -> Iterator[_Draft]:
        """Replace the tensors at two places of `live` by their contraction, at its end."""
        (left, left_term), (right, right_term) = draft.live[first], draft.live[second]
        rest = tuple([each for each in draft.live if each[0] not in (left, right)])
        kept = among(left_term + without(right_term, left_term), self._needed(rest))
        pair = self._pair((left_term, right_term), kept, bool(rest))
        drafts = self._extend(draft, rest, len(rest), (left, right), pair)
        yield from drafts
        if not self.tuned:
            return
        # Summing only some axes now, and the rest after, can save a copy or keep the sums short.
        moves = drafts[0].steps[-1].choice.moving_nanoseconds
        runs = runs_among(pair.large, pair.summed) if moves or pair.is_long_dot() else []
        for run in map(self._short_end, runs):
            more = kept + without(pair.summed, run)
            if run != pair.summed and 2 * self.sizes[more] <= self.sizes[pair.large]:
                partial = self._pair(pair.terms, more, bool(rest))
                begun = self._extend(draft, rest, len(rest), (left, right), partial)[0]
                yield self.sum_own_labels(begun, len(rest))

    def sum_own_labels(self, draft: _Draft, place: int) -> _Draft:
        """Sum the labels that nothing else has, a contiguous run at a time so as not to copy."""
        term = draft.live[place][1]
        runs = runs_among(term, without(term, self._needed(_drop(draft.live, place))))
        if not runs:
            return draft
        longest = self._short_end(max(runs, key=self.sizes.__getitem__))
        return self.sum_own_labels(self.sum(draft, place, longest), place)

    def sum(self, draft: _Draft, place: int, labels: str) -> _Draft:
        (slot, term), rest = draft.live[place], _drop(draft.live, place)
        pair = self._pair((term, labels), without(term, labels), bool(rest), bool(labels))
        return self._extend(draft, rest, place, (slot, ONES), pair)[0]

    def _short_end(self, run: str) -> str:
        while len(run) > 1 and self.sizes[run] > LONG_SUM:
            run = run[1:]
        return run

    def _needed(self, others: Iterable[tuple[int, str]]) -> str:
        return self.output + "".join([term for _, term in others])

    def _pair(
        self, terms: tuple[str, str], kept: str, others_left: bool, only_sums: bool = False
    ) -> Pair:
        last = not others_left and len(kept) == len(self.output)
        return Pair(terms, self.output if last else kept, last, self.sizes, self.dtype, only_sums)

    def _extend(
        self,
        draft: _Draft,
        rest: tuple[tuple[int, str], ...],
        place: int,
        operands: tuple[int, int],
        pair: Pair,
    ) -> list[_Draft]:
        """One draft for each of the pair's good layouts, the cheapest first."""
        slot = self.inputs + len(draft.steps)
        products = self.sizes[pair.kept + pair.summed]
        work = products * (2 if pair.summed and not pair.only_sums else 1)
        drafts = []
        for choice in pair.cheapest()[:_DRAFTS] if self.tuned else [pair.plain()]:
            result = pair.kept if pair.ordered else "".join(choice.layout.product)
            steps = *draft.steps, Step(operands, slot, pair.terms, result, choice, work)
            live = *rest[:place], (slot, result), *rest[place:]
            drafts.append(_Draft(live, steps, draft.nanoseconds + choice.nanoseconds))
        return drafts


def _drop(live: tuple[tuple[int, str], ...], place: int) -> tuple[tuple[int, str], ...]:
    return live[:place] + live[place + 1 :]


def _promising(drafts: Iterable[_Draft], most: int) -> list[_Draft]:
    """The cheapest draft for each arrangement of the live tensors."""
    cheapest: dict[tuple[str, ...], _Draft] = {}
    for draft in sorted(drafts, key=lambda draft: draft.nanoseconds):
        cheapest.setdefault(tuple([term for _, term in draft.live]), draft)
    kept = list(cheapest.values())
    return kept[: most if kept[0].nanoseconds > _DRAFT_NANOSECONDS else 1]


def plan_steps(
    terms: Sequence[str], output: str, sizes: Sizes, dtype: DType, tuned: bool
) -> tuple[Step, ...]:
    """Plan terms that have no repeated label and no axis of size 1."""
    planner = _Planner(len(terms), output, sizes, dtype, tuned)
    start = _Draft(tuple(enumerate(terms)))
    for place in range(len(terms)):
        start = planner.sum_own_labels(start, place)
    drafts, most = [start], _DRAFTS if len(terms) <= _SEARCH_OPERANDS else 1
    for group in _order([term for _, term in start.live], output, sizes):
        *others, second = sorted(group)
        for first in reversed(others):
            drafts = _promising(
                (each for draft in drafts for each in planner.contract(draft, first, second)), most
            )
            second = -1
    # Where only axes of size 1 were summed, the result must still be a new array.
    return drafts[0].steps or planner.sum(start, 0, "").steps
