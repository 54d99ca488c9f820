"""Choosing how one pair of tensors is contracted: which operator, and with its axes in what order.

Transposing a large tensor often costs more than multiplying it, and so do very many tiny
matrices. Each candidate below avoids one of those costs; the cheapest estimate wins.
"""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tensorserve.kernels import costs
from tensorserve.kernels.arrays import DType

LONG_SUM = 2**16
"""With more terms than this, a running float32 sum can drift by over one part in 10,000."""


class Factor(NamedTuple):
    operand: int
    """Which of the pair."""
    groups: tuple[str, ...]
    """The labels merged into each axis. One that the operand lacks is a broadcast axis."""
    transposed: bool = False
    """Whether the last two groups are swapped, which a matrix product absorbs."""


class Layout(NamedTuple):
    kind: str
    """`matmul`, or a broadcast product: `mul`, `mul_sum_first`, `mul_sum_last`, or
    `mul_sum_wide`, which sums the last axis in float64."""
    left: Factor
    right: Factor
    product: tuple[str, ...]
    """The groups of the result, in the order in which they come out."""


def among(labels: str, wanted: str) -> str:
    return "".join([label for label in labels if label in wanted])


def without(labels: str, unwanted: str) -> str:
    return "".join([label for label in labels if label not in unwanted])


class Pair:
    """Two terms, each in its memory order, and the labels to keep."""

    def __init__(
        self,
        terms: tuple[str, str],
        kept: str,
        ordered: bool,
        sizes: Mapping[str, int],
        dtype: DType,
    ) -> None:
        self.terms, self.kept, self.sizes, self.dtype = terms, kept, sizes, dtype
        self.ordered = ordered
        """Whether the result must be stored in the order of `kept`."""
        self._known_sizes: dict[str, int] = {}
        self.large = int(self.size(terms[1]) > self.size(terms[0]))
        self.summed = without(terms[self.large], kept)

    def size(self, labels: str) -> int:
        if labels not in self._known_sizes:
            self._known_sizes[labels] = math.prod([self.sizes[label] for label in labels])
        return self._known_sizes[labels]

    def best(self) -> Layout:
        if self._is_long_dot():
            large, small = self.terms[self.large], self.terms[1 - self.large]
            return self._broadcast(among(large + without(small, large), self.kept), "mul_sum_wide")
        return min(dict.fromkeys(self.candidates()), key=self.nanoseconds)

    def _is_long_dot(self) -> bool:
        """Whether MatMul would use a vector kernel, which keeps only a few running sums."""
        if self.dtype.kind != "f" or self.size(self.summed) <= LONG_SUM:
            return False
        both_have_own = without(*self.terms) and without(*self.terms[::-1])
        return self.terms[self.large][-1] in self.summed and not both_have_own

    def plain(self) -> Layout:
        """One batched matrix product, whatever it takes to transpose."""
        if not self.summed:
            return self._broadcast(self.kept, "mul")
        return self._grouped(0, self.kept, self.summed)

    def candidates(self) -> Iterator[Layout]:
        large, small = self.terms[self.large], self.terms[1 - self.large]
        as_stored = among(large + without(small, large), self.kept)
        shared = among(as_stored, among(large, small))
        for order in (self.kept, as_stored, without(as_stored, shared) + shared):
            for kind in ("mul_sum_last", "mul_sum_first") if self.summed else ("mul",):
                yield self._broadcast(order, kind)
        if not self.summed and self.size(large) * 4 > self.size(self.kept):
            return
        for left in (0, 1):
            for summed in {self.summed, among(small, self.summed)}:
                yield self._grouped(left, as_stored, summed)
                if self.ordered:
                    yield self._grouped(left, self.kept, summed)
                    yield self._in_order(left, self.kept, summed)
            # Leave the large operand where it is, and loop over what precedes its summed axes.
            start = large.index(self.summed[0]) if self.summed else 0
            order = large[:start] + without(small, large) + large[start:]
            yield self._in_order(left, among(order, self.kept), self.summed)

    def nanoseconds(self, layout: Layout) -> float:
        return self.moving_time(layout) + self.arithmetic_time(layout)

    def moving_time(self, layout: Layout) -> float:
        time = self._move_time("".join(layout.product), self.kept) if self.ordered else 0.0
        for factor in (layout.left, layout.right):
            term = self.terms[factor.operand]
            time += self._move_time(term, among("".join(factor.groups), term))
        return time

    def arithmetic_time(self, layout: Layout) -> float:
        time = 0.0
        inner, outputs = self.size(self.summed), self.size(self.kept)
        if layout.kind == "matmul":
            rows, columns = map(self.size, layout.product[-2:])
            batch = outputs // (rows * columns)
            if layout.right.transposed and rows > 1:
                time += 0.15 * batch * inner * columns
            if layout.left.transposed and columns > 1:
                time += 0.3 * outputs * inner / min(columns, 128)
            return time + costs.matmul_time(batch, rows, inner, columns, self.dtype)
        last = "".join(layout.left.groups[-1:])
        if layout.kind == "mul_sum_last" and self._role(layout.product[-1:]) == (True, True):
            last += layout.product[-1]
        time += outputs * inner * (costs.pass_time(self.dtype) + costs.INNER_LOOP / self.size(last))
        if layout.kind == "mul_sum_last":
            time += costs.matmul_time(1, outputs, inner, 1, self.dtype)
        elif layout.kind == "mul_sum_wide":
            time += 1.3 * outputs * inner
        elif layout.kind == "mul_sum_first":
            time += costs.matmul_time(1, 1, inner, outputs, self.dtype)
        return time

    def _move_time(self, source: str, target: str) -> float:
        if source == target:
            return 0.0
        start = len(target) - 1
        while start and target[start - 1 :] in source:
            start -= 1
        strided = source[-1] != target[-1]
        each = costs.pass_time(self.dtype) + 0.4 * strided
        return costs.NODE + self.size(source) * (
            each + costs.INNER_LOOP / self.size(target[start:])
        )

    def _role(self, labels: str | tuple[str, ...]) -> tuple[bool, bool]:
        label = "".join(labels)[:1] or "?"
        return label in self.terms[0], label in self.terms[1]

    def _runs(self, labels: str) -> tuple[str, ...]:
        """Merge neighbours that belong to the same operands."""
        return tuple("".join(run) for _, run in itertools.groupby(labels, self._role))

    def _broadcast(self, order: str, kind: str) -> Layout:
        groups = product = self._runs(order)
        if self.summed:
            groups = (self.summed, *product) if kind == "mul_sum_first" else (*product, self.summed)
        return Layout(kind, Factor(0, groups), Factor(1, groups), product)

    def _grouped(self, left: int, order: str, summed: str) -> Layout:
        """The fewest and largest matrices."""
        rows, columns = without(order, self.terms[1 - left]), without(order, self.terms[left])
        return self._matmul(left, without(order, rows + columns), rows, summed, columns)

    def _in_order(self, left: int, order: str, summed: str) -> Layout:
        """The largest matrices whose products come out in `order`."""
        rest = order.rstrip(without(order, self.terms[left]))
        batch = rest.rstrip(without(order, self.terms[1 - left]))
        return self._matmul(left, batch, rest[len(batch) :], summed, order[len(rest) :])

    def _matmul(self, left: int, batch: str, rows: str, summed: str, columns: str) -> Layout:
        stacks = self._runs(batch)

        def factor(operand: int, first: str, second: str) -> Factor:
            term = self.terms[operand]
            # ONNX Runtime reads transposed matrices in place for floats only.
            flip = self.dtype.kind == "f" and bool(first) and term.endswith(first[-1])
            flip &= bool(second) or operand != left
            return Factor(operand, (*stacks, *((second, first) if flip else (first, second))), flip)

        left_factor, right_factor = factor(left, rows, summed), factor(1 - left, summed, columns)
        if rows and not columns:
            right_factor = Factor(1 - left, (*stacks, summed, columns))
        return Layout("matmul", left_factor, right_factor, (*stacks, rows, columns))
