"""The steps that contract a network, each with its arrangement."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from tensorserve.kernels.arrays import DType
from tensorserve.kernels.cancellation import check_cancelled
from tensorserve.kernels.contraction.arrangements import Choice, Pair
from tensorserve.kernels.contraction.labels import Sizes, among, runs_among, without
from tensorserve.kernels.contraction.order import Network
from tensorserve.kernels.runtime import Target
from tensorserve.kernels.runtime.costs import contraction as tuning

ONES = -1
"""In place of an operand: a tensor of ones, which makes a sum one more contraction."""


class PairStep(NamedTuple):
    """The contraction of two tensors into one."""

    operands: tuple[int, int]
    """Slots: the inputs are numbered from 0, and each step's result takes the next number."""
    slot: int
    terms: tuple[str, str]
    result: str
    choice: Choice
    work: int
    """Floating-point operations."""

    @property
    def summed(self) -> str:
        return without(self.terms[0], self.result)


class Context(NamedTuple):
    """What all steps of a contraction share."""

    sizes: Sizes
    compute: DType
    dtypes: Mapping[int, DType]
    """In which the tensors are stored, by slot."""
    target: Target

    def with_lengths(self, lengths: Mapping[str, int]) -> "Context":
        return Context(self.sizes.replace(lengths), self.compute, self.dtypes, self.target)


class _Draft(NamedTuple):
    """The start of a plan."""

    live: tuple[tuple[int, str], ...]
    """The slot and term of each tensor still to be used."""
    steps: tuple[PairStep, ...] = ()
    nanoseconds: float = 0


class _Planner(NamedTuple):
    inputs: int
    output: str
    sizes: Sizes
    dtype: DType
    target: Target
    searches: bool
    """Whether to weigh several arrangements for each step."""

    def contract(self, draft: _Draft, first: int, second: int) -> Iterator[_Draft]:
        """Replace the tensors at two places of `live` by their contraction, at its end."""
        (left, left_term), (right, right_term) = draft.live[first], draft.live[second]
        rest = tuple([each for each in draft.live if each[0] not in (left, right)])
        kept = among(left_term + without(right_term, left_term), self._needed(rest))
        pair = self._pair((left_term, right_term), kept, bool(rest))
        drafts = self._extend(draft, rest, len(rest), (left, right), pair)
        yield from drafts
        if not self.searches:
            return
        # Summing only some axes now, and the rest after, can save a copy.
        moves = drafts[0].steps[-1].choice.moving_nanoseconds
        for run in runs_among(pair.large, pair.summed) if moves else []:
            more = kept + without(pair.summed, run)
            shrinks = tuning.PARTIAL_SUM_SHRINKAGE * self.sizes[more] <= self.sizes[pair.large]
            if run != pair.summed and shrinks:
                partial = self._pair(pair.terms, more, bool(rest))
                begun = self._extend(draft, rest, len(rest), (left, right), partial)[0]
                yield self.sum_own_labels(begun, len(rest))

    def sum_own_labels(self, draft: _Draft, place: int) -> _Draft:
        """Sum the labels that nothing else has, a contiguous run at a time so as not to copy."""
        term = draft.live[place][1]
        runs = runs_among(term, without(term, self._needed(_drop(draft.live, place))))
        if not runs:
            return draft
        longest = max(runs, key=self.sizes.__getitem__) if self.searches else "".join(runs)
        return self.sum_own_labels(self.sum(draft, place, longest), place)

    def sum(self, draft: _Draft, place: int, labels: str) -> _Draft:
        (slot, term), rest = draft.live[place], _drop(draft.live, place)
        pair = self._pair((term, labels), without(term, labels), bool(rest), bool(labels))
        return self._extend(draft, rest, place, (slot, ONES), pair)[0]

    def _needed(self, others: Iterable[tuple[int, str]]) -> str:
        return self.output + "".join([term for _, term in others])

    def _pair(
        self, terms: tuple[str, str], kept: str, others_left: bool, only_sums: bool = False
    ) -> Pair:
        last = not others_left and len(kept) == len(self.output)
        kept = self.output if last else kept
        return Pair(terms, kept, last, self.sizes, self.dtype, self.target, only_sums)

    def _extend(
        self,
        draft: _Draft,
        rest: tuple[tuple[int, str], ...],
        place: int,
        operands: tuple[int, int],
        pair: Pair,
    ) -> list[_Draft]:
        """One draft for each of the pair's good arrangements, the cheapest first."""
        slot = self.inputs + len(draft.steps)
        products = self.sizes[pair.kept + pair.summed]
        work = products * (2 if pair.summed and not pair.only_sums else 1)
        drafts = []
        for choice in pair.cheapest()[: tuning.DRAFTS] if self.searches else [pair.direct()]:
            result = pair.kept if pair.ordered else "".join(choice.arrangement.product)
            steps = *draft.steps, PairStep(operands, slot, pair.terms, result, choice, work)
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
    return kept[: most if kept[0].nanoseconds > tuning.DRAFT_NANOSECONDS else 1]


def plan_steps(network: Network, dtype: DType, target: Target) -> tuple[PairStep, ...]:
    terms = network.terms
    axes = sum(map(len, terms)) + sum([join.axes for join in network.joins])
    searches = target.tiled and axes <= tuning.SEARCHED_AXES
    planner = _Planner(len(terms), network.output, network.sizes, dtype, target, searches)
    start = _Draft(tuple(enumerate(terms)))
    for place in range(len(terms)):
        start = planner.sum_own_labels(start, place)
    drafts, most = [start], tuning.DRAFTS if len(terms) <= tuning.SEARCH_OPERANDS else 1
    numbers = list(range(len(terms)))
    for number, join in enumerate(network.joins, len(terms)):
        check_cancelled()
        first, second = sorted((numbers.index(join.first), numbers.index(join.second)))
        drafts = _promising(
            (each for draft in drafts for each in planner.contract(draft, first, second)), most
        )
        del numbers[second], numbers[first]
        numbers.append(number)
    # Where only axes of size 1 were summed, the result must still be a new array.
    return drafts[0].steps or planner.sum(start, 0, "").steps
