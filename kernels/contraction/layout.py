"""Choosing how one pair of tensors is contracted: which operator, and with its axes in what order.

Transposing a large tensor often costs more than multiplying it, and so do very many tiny
matrices. Each candidate below avoids one of those costs; the cheapest estimate wins.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from tensorserve.kernels.arrays import DType
from tensorserve.kernels.contraction.labels import GAP, Sizes, among, without
from tensorserve.kernels.contraction.moves import Move, cheapest_move
from tensorserve.kernels.runtime import costs
from tensorserve.kernels.sums import LONG_SUM


class Factor(NamedTuple):
    operand: int
    """Which of the pair."""
    groups: tuple[str, ...]
    """The labels merged into each axis. One that the operand lacks is a broadcast axis."""
    transposed: bool = False
    """Whether the last two groups are swapped, which a matrix product absorbs."""
    repeated: bool = False
    """Whether this short row is first repeated along the last group but one."""


class Layout(NamedTuple):
    is_matmul: bool
    """Otherwise a broadcast product, followed by a sum if one group is not in `product`."""
    left: Factor
    right: Factor
    product: tuple[str, ...]
    """The groups of the result, in the order in which they come out."""


class Choice(NamedTuple):
    layout: Layout
    moves: tuple[Move, Move, Move]
    """Of the left factor, the right factor and the product."""
    arithmetic_nanoseconds: float
    moving_nanoseconds: float

    @property
    def nanoseconds(self) -> float:
        return self.arithmetic_nanoseconds + self.moving_nanoseconds

    @property
    def loads(self) -> tuple[tuple[Factor, Move], tuple[Factor, Move]]:
        """Each factor with the move that brings it in."""
        return (self.layout.left, self.moves[0]), (self.layout.right, self.moves[1])


class Pair:
    """Two terms, each in its memory order, and the labels to keep."""

    def __init__(
        self,
        terms: tuple[str, str],
        kept: str,
        ordered: bool,
        sizes: Sizes,
        dtype: DType,
        only_sums: bool = False,
        cut: str = "",
    ) -> None:
        self.terms, self.kept, self.sizes, self.dtype = terms, kept, sizes, dtype
        self.ordered = ordered
        """Whether the result must be stored in the order of `kept`."""
        self.only_sums = only_sums
        """Whether the second term stands for ones."""
        self.cut = cut
        """The labels of which the pair is only a part, when it is one piece of a larger one."""
        larger = int(sizes[terms[1]] > sizes[terms[0]])
        self.large, self.small = terms[larger], terms[1 - larger]
        self.summed = without(self.large, kept)
        self._as_stored = among(self.large + without(self.small, self.large), kept)
        self._moves: dict[tuple[str, str, bool], Move] = {}

    def cheapest(self) -> list[Choice]:
        """The best layout found for each order of the result, the cheapest first."""
        if self.is_long_dot():
            return [self.estimate(self._broadcast(self._as_stored + self.summed))]
        good_enough = 1.3 * self._least_time()
        # A result that later steps use is wanted in more than one order.
        wanted = 1 if self.ordered or good_enough < 4 * costs.NODE else 2
        best: dict[str, Choice] = {}
        seen, good = set(), set()
        for layout in self.candidates():
            if layout in seen:
                continue
            seen.add(layout)
            choice, order = self.estimate(layout), "" if self.ordered else "".join(layout.product)
            if order not in best or choice.nanoseconds < best[order].nanoseconds:
                best[order] = choice
            if choice.nanoseconds <= good_enough and not choice.moving_nanoseconds:
                good.add(order)
                if len(good) == wanted:
                    break
        return sorted(best.values(), key=lambda choice: choice.nanoseconds)

    def plain(self) -> Choice:
        """One batched matrix product, whatever it takes to transpose."""
        if not self.summed:
            return self.estimate(self._broadcast(self.kept))
        return self.estimate(self._absorbing(self._grouped(0, self.kept, self.summed)))

    def candidates(self) -> Iterator[Layout]:
        sizes = self.sizes
        if self.summed or sizes[self.large] * 4 <= sizes[self.kept]:
            for layout in self._matrix_products():
                left, right = (absorbing := self._absorbing(layout))[1:3]
                yield absorbing
                if left.transposed:
                    yield layout._replace(right=right)
                if right.transposed:
                    yield layout._replace(left=left)
        for layout in map(self._broadcast, self._broadcast_orders()):
            yield layout
            if layout.left.groups[1:] and layout.left.groups[-1] == self.small != self.large:
                side = "right" if self.small == self.terms[1] else "left"
                yield layout._replace(**{side: getattr(layout, side)._replace(repeated=True)})

    def estimate(self, layout: Layout) -> Choice:
        natural = "".join(layout.product)
        left, right = (
            self._move(term, among("".join(factor.groups), term), storing=False)
            for factor in (layout.left, layout.right)
            for term in [self.terms[factor.operand]]
        )
        product = self._move(self.kept if self.ordered else natural, natural, storing=True)
        moving = left.nanoseconds + right.nanoseconds + product.nanoseconds
        return Choice(layout, (left, right, product), self._arithmetic_time(layout), moving)

    def is_long_dot(self) -> bool:
        """Whether MatMul would use a vector kernel, which keeps only a few running sums."""
        if self.dtype.kind != "f" or self.sizes[self.summed] <= LONG_SUM:
            return False
        both_have_own = without(self.large, self.small) and without(self.small, self.large)
        return self.large[-1] in self.summed and not both_have_own

    def _least_time(self) -> float:
        sizes = self.sizes
        products = sizes[self.kept] * sizes[self.summed] * costs.multiply_add_time(self.dtype)
        elements = sizes[self.large] + sizes[self.small] + sizes[self.kept]
        return costs.NODE + products + elements * costs.pass_time(self.dtype) / 3

    def _arithmetic_time(self, layout: Layout) -> float:
        sizes, dtype = self.sizes, self.dtype
        length, outputs = sizes[self.summed], sizes[self.kept]
        if layout.is_matmul:
            rows, columns = sizes.shape(layout.product[-2:])
            flags = layout.left.transposed, layout.right.transposed
            batch = outputs // (rows * columns)
            return costs.NODE + costs.matmul_time(batch, rows, length, columns, dtype, flags)
        order = "".join(layout.left.groups)
        repeated = layout.left.repeated or layout.right.repeated
        span = sizes["".join(self._runs(order)[-1 - repeated :])]
        each = costs.pass_time(dtype) * (1 + repeated / 2) + costs.INNER_LOOP / span
        time = 0.0 if self.only_sums else costs.NODE * (1 + repeated) + outputs * length * each
        if self.summed:
            outer, _, inner = sizes.shape(order.partition(self.summed))
            time += 2 * costs.NODE + costs.sum_time(outer, length, inner, dtype)
        return time

    def _move(self, stored: str, used: str, storing: bool) -> Move:
        if (key := (stored, used, storing)) not in self._moves:
            last_cut = max([stored.find(label) for label in self.cut], default=0)
            if last_cut > 0 and self.sizes[stored[:last_cut]] > 1:
                stored = stored[:last_cut] + GAP + stored[last_cut:]
            self._moves[key] = cheapest_move(stored, used, self.sizes, self.dtype, storing)
        return self._moves[key]

    def _role(self, label: str) -> tuple[bool, bool]:
        return label in self.terms[0], label in self.terms[1]

    def _runs(self, labels: str) -> tuple[str, ...]:
        """Merge neighbours that belong to the same operands."""
        return tuple(["".join(run) for _, run in itertools.groupby(labels, self._role)])

    def _broadcast_orders(self) -> Iterator[str]:
        """Orders of all labels, in which the summed ones lie together."""
        stored, summed = self._as_stored, self.summed
        shared = among(stored, among(self.large, self.small))
        before = len(self.large.partition(summed[:1] or "?")[0])
        for order in dict.fromkeys([self.kept, stored]):
            yield order[:before] + summed + order[before:]
            yield order + summed
            yield summed + order
            # With the batch last, the runs are long however small its items are.
            items = without(order, shared)
            at = len(without(self.large[:before], shared))
            yield items[:at] + summed + items[at:] + shared
            yield summed + items + shared

    def _broadcast(self, order: str) -> Layout:
        before, summed, after = order.partition(self.summed or "?")
        groups = (*self._runs(before), *filter(None, [summed]), *self._runs(after))
        product = tuple([group for group in groups if group != summed])
        return Layout(False, Factor(0, groups), Factor(1, groups), product)

    def _matrix_products(self) -> Iterator[Layout]:
        large, small = self.large, self.small
        for summed in dict.fromkeys([self.summed, among(small, self.summed)]):
            for left in (0, 1):
                yield self._grouped(left, self._as_stored, summed)
                if self.ordered:
                    yield self._in_order(left, self.kept, summed)
                    yield self._grouped(left, self.kept, summed)
        # Leave the large operand where it is, and loop over what precedes its summed axes.
        start = large.index(self.summed[0]) if self.summed else 0
        order = among(large[:start] + without(small, large) + large[start:], self.kept)
        for left in (0, 1):
            yield self._in_order(left, order, self.summed)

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
        factors = (
            Factor(left, (*stacks, rows, summed)),
            Factor(1 - left, (*stacks, summed, columns)),
        )
        return Layout(True, *factors, (*stacks, rows, columns))

    def _absorbing(self, layout: Layout) -> Layout:
        """Read a matrix as transposed where that keeps its innermost axis in place."""
        if self.dtype.kind != "f":
            # ONNX Runtime can do so for floats only.
            return layout

        def absorb(factor: Factor, is_vector: bool) -> Factor:
            *stacks, first, second = factor.groups
            if is_vector or not first or not self.terms[factor.operand].endswith(first[-1]):
                return factor
            return Factor(factor.operand, (*stacks, second, first), True)

        rows, columns = layout.product[-2:]
        left = absorb(layout.left, not layout.left.groups[-1])
        return layout._replace(left=left, right=absorb(layout.right, bool(rows and not columns)))
