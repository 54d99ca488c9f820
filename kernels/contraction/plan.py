"""The order in which an equation's operands are contracted."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from opt_einsum import paths

from tensorserve.kernels.arrays import DType
from tensorserve.kernels.contraction.layout import LONG_SUM, Layout, Pair, among, without

_EXHAUSTIVE_OPERANDS = 4
_SEARCH_OPERANDS = 8
_SEARCH_WORK = 2e7
"""Below this a better order saves less time than finding it takes."""

ONES = -1
"""In place of an operand: a tensor of ones. Multiplying by it sums exactly, where ONNX Runtime's
ReduceSum saturates integers and is many times slower."""


class Step(NamedTuple):
    operands: tuple[int, int]
    """Positions in the list of inputs, to which each step appends its result."""
    terms: tuple[str, str]
    result: str
    layout: Layout
    arithmetic_nanoseconds: float
    moving_nanoseconds: float
    work: int
    """Floating-point operations."""


def _order(terms: Sequence[str], output: str, sizes: Mapping[str, int]) -> list[tuple[int, ...]]:
    """opt_einsum's path, by a search whose time is bounded by the number of operands."""
    if len(terms) <= 2:
        return [(0, 1)] * (len(terms) - 1)
    problem = [frozenset(term) for term in terms], frozenset(output), dict(sizes)
    if len(terms) <= _EXHAUSTIVE_OPERANDS:
        return list(paths.optimal(*problem))
    if len(terms) <= _SEARCH_OPERANDS and math.prod(sizes.values()) > _SEARCH_WORK:
        return list(paths.dynamic_programming(*problem))
    return list(paths.greedy(*problem))


def plan_steps(
    terms: Sequence[str], output: str, sizes: Mapping[str, int], dtype: DType, tuned: bool
) -> list[Step]:
    """Plan terms that have no repeated label and no axis of size 1."""
    steps: list[Step] = []
    live = dict(enumerate(terms))

    def contract(first: int, second: int, ones: str = "") -> int:
        pair_terms = live.pop(first), ones if second == ONES else live.pop(second)
        labels = pair_terms[0] + without(pair_terms[1], pair_terms[0])
        kept = without(labels, ones) if ones else among(labels, output + "".join(live.values()))
        last = not live and len(kept) == len(output)
        pair = Pair(pair_terms, output if last else kept, last, sizes, dtype)
        layout = pair.best() if tuned else pair.plain()
        times = pair.arithmetic_time(layout), pair.moving_time(layout)
        result = output if last else "".join(layout.product)
        work = pair.size(labels) * (2 if pair.summed and not ones else 1)
        steps.append(Step((first, second), pair_terms, result, layout, *times, work))
        live[len(terms) + len(steps) - 1] = result
        return len(terms) + len(steps) - 1

    def sum_own_labels(slot: int) -> int:
        """Sum the labels that nothing else has, a contiguous run at a time so as not to copy."""
        needed = output + "".join(term for other, term in live.items() if other != slot)
        while runs := "".join(" " if label in needed else label for label in live[slot]).split():
            longest = max(runs, key=lambda run: math.prod(sizes[label] for label in run))
            while len(longest) > 1 and math.prod(sizes[label] for label in longest) > LONG_SUM:
                longest = longest[1:]
            slot = contract(slot, ONES, longest)
        return slot

    slots = [sum_own_labels(slot) for slot in range(len(terms))]
    remaining = [live[slot] for slot in slots]
    for group in _order(remaining, output, {c: sizes[c] for c in "".join(remaining)}):
        slot, *others = [slots.pop(index) for index in sorted(group, reverse=True)][::-1]
        for other in others:
            slot = contract(slot, other)
        slots.append(slot)
    if not steps:
        # Only axes of size 1 were summed, but the result must still be a new array.
        contract(0, ONES)
    return steps
