"""Where to cut a long step, so that threads share it and each piece stays in cache."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tensorserve.kernels.arrays import DType
from tensorserve.kernels.contraction.arrangements import Choice, Pair
from tensorserve.kernels.contraction.labels import among
from tensorserve.kernels.contraction.plan import ONES, Context, PairStep
from tensorserve.kernels.runtime import costs
from tensorserve.kernels.runtime.costs import contraction as tuning
from tensorserve.kernels.runtime.tiles import even_slices
from tensorserve.kernels.sums import BLOCK, RUNNING_SUM, block_sums


class Cut(NamedTuple):
    parts: dict[str, int]
    """Into how many parts each cut label goes. There is a piece for every combination."""
    step: PairStep
    """As a piece does it."""
    nanoseconds: float
    excess: float
    """Above 1 if a piece takes too much time or memory."""


def label_parts(length: int, count: int, is_summed: bool) -> list[slice]:
    """Long parts of a sum are whole blocks, which need no padding; the rest is one more part."""
    if not is_summed or length // count <= RUNNING_SUM:
        return even_slices(length, count)
    blocks, rest = divmod(length, BLOCK)
    parts = [slice(part.start * BLOCK, part.stop * BLOCK) for part in even_slices(blocks, count)]
    return [*parts, slice(length - rest, length)] if rest else parts


def _longest_part(length: int, count: int, is_summed: bool) -> int:
    unit = BLOCK if is_summed and length // count > RUNNING_SUM else 1
    return -(-(length // unit) // count) * unit


def temporary_bytes(step: PairStep, context: Context) -> int:
    """What a step makes and discards."""
    sizes, compute, choice = context.sizes, context.compute, step.choice
    arrangement = choice.arrangement
    moved = [(step.operands[factor.operand], move) for factor, move in choice.loads]
    elements = choice.copied_for_blocks
    for slot, move in [*moved, (step.slot, choice.product_move)]:
        cast = context.dtypes.get(slot, compute) != compute
        elements += sizes[move.used] * (move.temporaries + cast)
    if not arrangement.is_matmul and (summed := step.summed):
        inner = sizes["".join(arrangement.left.groups).partition(summed)[2]]
        products = 0 if ONES in step.operands else sizes[summed]
        elements += sizes[step.result] * (products + block_sums(sizes[summed], inner))
    if arrangement.left.repeated or arrangement.right.repeated:
        elements += sizes["".join(arrangement.left.groups[-2:])]
    return elements * compute.itemsize


def copying_nanoseconds(choice: Choice, dtype: DType) -> float:
    """What the copies for blocks take, beyond what the choice allows for."""
    return max(0.0, choice.copied_for_blocks * costs.pass_time(dtype) - costs.PARALLEL_NANOSECONDS)


def spill_nanoseconds(temporary: int) -> float:
    """The time lost as temporaries outgrow one cache after another."""
    doublings = math.log2(max(1, temporary / costs.TILE_BYTES))
    return tuning.SPILL * temporary * min(tuning.SPILL_DOUBLINGS, doublings)


def _next_factor(pieces: int, threads: int) -> int:
    """What brings the count of pieces closer to a multiple of the threads, and then doubles it."""
    missing = threads // math.gcd(pieces, threads)
    return next((factor for factor in range(2, missing + 1) if missing % factor == 0), 2)


class CutSearch(NamedTuple):
    step: PairStep
    context: Context

    def best(self, uncut: Cut) -> Cut:
        return min(self._greedy(uncut), self._square(uncut), key=_within_bounds_and_quick)

    def _greedy(self, cut: Cut) -> Cut:
        """Keep cutting the label that helps most, for as long as that helps or is needed."""
        while finer := [self.estimate(parts) for parts in self._refinements(cut.parts)]:
            quickest = min(finer, key=lambda each: each.nanoseconds)
            needed = cut.excess > 1 and quickest.excess < cut.excess
            if not needed and quickest.nanoseconds >= cut.nanoseconds:
                break
            cut = quickest
        return cut

    def _square(self, cut: Cut) -> Cut:
        """Keep cutting a piece's longest side, until the piece is within bounds.

        Cutting a huge product's columns pays only after many cuts, so the greedy search
        ends in thin strips of rows, each of which reads the whole other matrix.
        """

        def sides(parts: dict[str, int]) -> list[float]:
            return sorted((sizes[label] / parts.get(label, 1) for label in labels), reverse=True)

        sizes, labels = self.context.sizes, set("".join(self.step.terms))
        while cut.excess > 1 and (finer := list(self._refinements(cut.parts))):
            cut = self.estimate(min(finer, key=sides))
        return cut

    def _refinements(self, parts: dict[str, int]) -> Iterator[dict[str, int]]:
        sizes, step, summed = self.context.sizes, self.step, self.step.summed
        factor = _next_factor(math.prod(parts.values()), self.context.target.threads)
        # Every cut through a summed label adds a whole partial result. The room is in elements.
        room = max(max(sizes.shape(step.terms)) * tuning.PARTIAL_SUMS_SHARE, costs.TILE_BYTES)
        for label in step.result + summed:
            finer = {**parts, label: min(sizes[label], parts.get(label, 1) * factor)}
            partial_sums = math.prod([finer.get(each, 1) for each in summed])
            if finer != parts and (partial_sums == 1 or partial_sums * sizes[step.result] <= room):
                yield finer

    def estimate(self, parts: dict[str, int]) -> Cut:
        step, whole, cut = self.step, self.context.sizes, "".join(parts)
        context = self.context.with_lengths(
            {c: _longest_part(whole[c], parts[c], c not in step.result) for c in cut}
        )
        sizes, compute, target = context.sizes, context.compute, context.target
        pair = Pair(
            step.terms, step.result, True, sizes, compute, target, ONES in step.operands, cut
        )
        piece = step._replace(choice=(choice := pair.estimate(step.choice.arrangement)))
        temporary = temporary_bytes(piece, context)
        each = choice.nanoseconds + spill_nanoseconds(temporary) + costs.PIECE_NANOSECONDS
        each += copying_nanoseconds(choice, compute)
        partial_sums = math.prod([parts[label] for label in among(cut, pair.summed)])
        after = tuning.PARTIAL_SUM * partial_sums * whole[step.result] * (partial_sums > 1)
        rounds = -(-math.prod(parts.values()) // target.threads)
        excess = max(
            each / tuning.LONGEST_PIECE_NANOSECONDS,
            temporary / (tuning.MOST_TEMPORARY_TILES * costs.TILE_BYTES),
        )
        return Cut(parts, piece, rounds * each + after, excess)


def _within_bounds_and_quick(cut: Cut) -> tuple[float, float]:
    return max(1, cut.excess), cut.nanoseconds
