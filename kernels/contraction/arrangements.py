"""Choosing how one pair of tensors is contracted: which operator, and with its axes in what order.

Transposing a large tensor often costs more than multiplying it, and so do very many tiny
matrices. Each candidate below avoids one of those costs; the cheapest estimate wins.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from tensorserve.kernels.arrays import DType
from tensorserve.kernels.contraction.labels import GAP, Sizes, among, without
from tensorserve.kernels.contraction.moves import Move, cheapest_move, move_in_graph
from tensorserve.kernels.runtime import Target, costs
from tensorserve.kernels.runtime.costs import contraction as tuning
from tensorserve.kernels.sums import BLOCK, DOT_SUM, RUNNING_SUM, product_blocks, sum_is_padded


class Factor(NamedTuple):
    operand: int
    """Which of the pair."""
    groups: tuple[str, ...]
    """The labels merged into each axis. One that the operand lacks is a broadcast axis."""
    transposed: bool = False
    """Whether the last two groups are swapped, which a matrix product absorbs."""
    repeated: bool = False
    """Whether this short row is first repeated along the last group but one."""


class Arrangement(NamedTuple):
    is_matmul: bool
    """Otherwise a broadcast product, followed by a sum if one group is not in `product`."""
    left: Factor
    right: Factor
    product: tuple[str, ...]
    """The groups of the result, in the order in which they come out."""

    @property
    def transposed(self) -> tuple[bool, bool]:
        return self.left.transposed, self.right.transposed


class Choice(NamedTuple):
    """An arrangement, with the moves that it needs and what it all takes."""

    arrangement: Arrangement
    left_move: Move
    right_move: Move
    product_move: Move
    arithmetic_nanoseconds: float
    moving_nanoseconds: float
    copied_for_blocks: int
    """The elements that are padded or reordered so that a long sum does not drift."""

    @property
    def nanoseconds(self) -> float:
        return self.arithmetic_nanoseconds + self.moving_nanoseconds

    @property
    def moves(self) -> tuple[Move, Move, Move]:
        return self.left_move, self.right_move, self.product_move

    @property
    def loads(self) -> tuple[tuple[Factor, Move], tuple[Factor, Move]]:
        """Each factor with the move that brings it in."""
        return (self.arrangement.left, self.left_move), (self.arrangement.right, self.right_move)


class Pair:
    """Two terms, each in its memory order, and the labels to keep."""

    def __init__(
        self,
        terms: tuple[str, str],
        kept: str,
        ordered: bool,
        sizes: Sizes,
        dtype: DType,
        target: Target,
        only_sums: bool = False,
        cut: str = "",
    ) -> None:
        self.terms, self.kept, self.sizes = terms, kept, sizes
        self.target, self.dtype = target, dtype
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
        self._is_long = sizes[self.summed] > RUNNING_SUM
        # A plain sum in blocks needs ones for one block only.
        self._is_product = not (only_sums and sizes[self.summed] > DOT_SUM)
        self._moves: dict[tuple[str, str, bool], Move] = {}

    def cheapest(self) -> list[Choice]:
        """The best arrangement found for each order of the result, the cheapest first."""
        good_enough = tuning.GOOD_ENOUGH * self._least_time()
        # A result that later steps use is wanted in more than one order.
        wanted = 1 if self.ordered or good_enough < tuning.TRIVIAL_NODES * costs.NODE else 2
        best: dict[str, Choice] = {}
        seen, good = set(), set()
        for arrangement in self.candidates():
            if arrangement in seen:
                continue
            seen.add(arrangement)
            choice, order = (
                self.estimate(arrangement),
                "" if self.ordered else "".join(arrangement.product),
            )
            if order not in best or choice.nanoseconds < best[order].nanoseconds:
                best[order] = choice
            if choice.nanoseconds <= good_enough and not choice.moving_nanoseconds:
                good.add(order)
                if len(good) == wanted:
                    break
        return sorted(best.values(), key=lambda choice: choice.nanoseconds)

    def direct(self) -> Choice:
        """With no search: one batched matrix product or broadcast, whatever it must transpose."""
        order = self.kept if self.ordered else self._as_stored
        if self.only_sums:
            in_place = self.summed in self.large and order == self._as_stored
            return self.estimate(self._broadcast(self.large if in_place else order + self.summed))
        if self.summed:
            return self.estimate(self._absorbing(self._grouped(0, order, self.summed)))
        if len(self._runs(order)) > self.target.max_rank:
            order = "".join(sorted(order, key=self._role))
        return self.estimate(self._broadcast(order))

    def candidates(self) -> Iterator[Arrangement]:
        sizes = self.sizes
        grows = sizes[self.large] * tuning.OUTER_PRODUCT_GROWTH <= sizes[self.kept]
        if self._is_product and (self.summed or grows):
            for arrangement in self._matrix_products():
                yield (absorbing := self._absorbing(arrangement))
                if absorbing.left.transposed:
                    yield arrangement._replace(right=absorbing.right)
                if absorbing.right.transposed:
                    yield arrangement._replace(left=absorbing.left)
        for arrangement in map(self._broadcast, self._broadcast_orders()):
            yield arrangement
            if (
                arrangement.left.groups[1:]
                and arrangement.left.groups[-1] == self.small != self.large
            ):
                side = "right" if self.small == self.terms[1] else "left"
                yield arrangement._replace(
                    **{side: getattr(arrangement, side)._replace(repeated=True)}
                )

    def estimate(self, arrangement: Arrangement) -> Choice:
        natural = "".join(arrangement.product)
        left, right = (
            self._move(term, among("".join(factor.groups), term), storing=False)
            for factor in (arrangement.left, arrangement.right)
            for term in [self.terms[factor.operand]]
        )
        product = self._move(self.kept if self.ordered else natural, natural, storing=True)
        moving = left.nanoseconds + right.nanoseconds + product.nanoseconds
        arithmetic, copied = self._arithmetic_time(arrangement), 0
        if self._is_long:
            time, copied = self._blocks_cost(arrangement)
            arithmetic += time
            # Where the copies would take longer, the step is cut so that it needs none.
            moving += min(copied * costs.pass_time(self.dtype), costs.PARALLEL_NANOSECONDS)
        return Choice(arrangement, left, right, product, arithmetic, moving, copied)

    def _blocks_cost(self, arrangement: Arrangement) -> tuple[float, int]:
        """The time that summing in blocks adds, and the elements that it copies."""
        sizes, dtype, length = self.sizes, self.dtype, self.sizes[self.summed]
        if not arrangement.is_matmul:
            inner = sizes["".join(arrangement.left.groups).partition(self.summed)[2]]
            copied = sum_is_padded(length, inner) * sizes[self.kept] * length
            return tuning.BLOCK_NODES * costs.NODE, copied
        rows, columns = sizes.shape(arrangement.product[-2:])
        blocks = product_blocks(
            rows, length, columns, dtype, arrangement.transposed, self.target.tiled
        )
        if not blocks:
            return 0.0, 0
        elements = (
            sizes[self.terms[arrangement.left.operand]],
            sizes[self.terms[arrangement.right.operand]],
        )
        copied = blocks.copies[0] * elements[0] + blocks.copies[1] * elements[1]
        return tuning.BLOCK_NODES * costs.NODE, copied

    def _least_time(self) -> float:
        sizes = self.sizes
        products = sizes[self.kept] * sizes[self.summed] * costs.multiply_add_time(self.dtype)
        elements = sizes[self.large] + sizes[self.small] + sizes[self.kept]
        touching = elements * costs.pass_time(self.dtype) * tuning.LEAST_PASS_SHARE
        return costs.NODE + products + touching

    def _arithmetic_time(self, arrangement: Arrangement) -> float:
        sizes, dtype = self.sizes, self.dtype
        length, outputs = sizes[self.summed], sizes[self.kept]
        if arrangement.is_matmul:
            rows, columns = sizes.shape(arrangement.product[-2:])
            batch, flags = outputs // (rows * columns), arrangement.transposed
            return costs.NODE + costs.matmul_time(batch, rows, length, columns, dtype, flags)
        order = "".join(arrangement.left.groups)
        repeated = arrangement.left.repeated or arrangement.right.repeated
        span = sizes["".join(self._runs(order)[-1 - repeated :])]
        passes = 1 + repeated * tuning.REPEAT_PASS_SHARE
        each = costs.pass_time(dtype) * passes + costs.INNER_LOOP / span
        time = 0.0 if self.only_sums else costs.NODE * (1 + repeated) + outputs * length * each
        if self.summed:
            outer, _, inner = sizes.shape(order.partition(self.summed))
            if self._is_long:
                outer, length = outer * length // BLOCK, BLOCK
            time += 2 * costs.NODE + costs.sum_time(outer, length, inner, dtype)
        return time

    def _move(self, stored: str, used: str, storing: bool) -> Move:
        if not self.target.tiled:
            return move_in_graph(stored, used, self.sizes, self.dtype)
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
            # With the batch last, the runs are long however small its items are.
            items = without(order, shared)
            at = len(without(self.large[:before], shared))
            yield items[:at] + summed + items[at:] + shared

    def _broadcast(self, order: str) -> Arrangement:
        before, summed, after = order.partition(self.summed or "?")
        groups = (*self._runs(before), *filter(None, [summed]), *self._runs(after))
        product = tuple([group for group in groups if group != summed])
        return Arrangement(False, Factor(0, groups), Factor(1, groups), product)

    def _matrix_products(self) -> Iterator[Arrangement]:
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
        # With very few columns, the large operand times one vector after another is quicker.
        own = without(small, large)
        if self.summed and self.sizes[own] == 2:
            order = among(large[:start], small) + own
            order += without(self._as_stored, order)
            yield self._in_order(self.terms.index(large), order, self.summed)

    def _grouped(self, left: int, order: str, summed: str) -> Arrangement:
        """The fewest and largest matrices."""
        rows, columns = without(order, self.terms[1 - left]), without(order, self.terms[left])
        return self._matmul(left, without(order, rows + columns), rows, summed, columns)

    def _in_order(self, left: int, order: str, summed: str) -> Arrangement:
        """The largest matrices whose products come out in `order`."""
        rest = order.rstrip(without(order, self.terms[left]))
        batch = rest.rstrip(without(order, self.terms[1 - left]))
        return self._matmul(left, batch, rest[len(batch) :], summed, order[len(rest) :])

    def _matmul(self, left: int, batch: str, rows: str, summed: str, columns: str) -> Arrangement:
        stacks = self._runs(batch)
        factors = (
            Factor(left, (*stacks, rows, summed)),
            Factor(1 - left, (*stacks, summed, columns)),
        )
        return Arrangement(True, *factors, (*stacks, rows, columns))

    def _absorbing(self, arrangement: Arrangement) -> Arrangement:
        """Read a matrix as transposed where that keeps its innermost axis in place."""
        if self.dtype.kind != "f" or not self.target.fused_matmul:
            # ONNX Runtime can do so for floats only.
            return arrangement

        def absorb(factor: Factor, is_vector: bool) -> Factor:
            *stacks, first, second = factor.groups
            if is_vector or not first or not self.terms[factor.operand].endswith(first[-1]):
                return factor
            return Factor(factor.operand, (*stacks, second, first), True)

        rows, columns = arrangement.product[-2:]
        left = absorb(arrangement.left, not arrangement.left.groups[-1])
        return arrangement._replace(
            left=left, right=absorb(arrangement.right, bool(rows and not columns))
        )
