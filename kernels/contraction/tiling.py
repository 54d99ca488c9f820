"""Where to cut a long step, so that threads share it and each piece stays in cache."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tensorserve.kernels.arrays import DType
from tensorserve.kernels.contraction.labels import Sizes, among, without
from tensorserve.kernels.contraction.layout import Pair
from tensorserve.kernels.contraction.plan import ONES, Step
from tensorserve.kernels.runtime import costs

_LONGEST_PIECE_NANOSECONDS = 50e6
"""A cancelled step stops after the pieces in progress."""
_MOST_TEMPORARY_TILES = 8


class Tiling(NamedTuple):
    parts: dict[str, int]
    """Into how many parts each cut label goes. There is a piece for every combination."""
    step: Step
    """As a piece does it. A term that differs from the whole step's is copied beforehand."""
    nanoseconds: float
    excess: float
    """Above 1 if a piece takes too much time or memory."""


def temporary_bytes(step: Step, sizes: Sizes, compute: DType, dtypes: Mapping[int, DType]) -> int:
    """What a step makes and discards."""
    layout, moves = step.choice[:2]
    tensors = [
        (step.operands[f.operand], step.terms[f.operand]) for f in (layout.left, layout.right)
    ]
    elements = 0
    for (slot, stored), move in zip([*tensors, (step.slot, step.result)], moves, strict=True):
        cast = dtypes.get(slot, compute) != compute
        elements += sizes[stored] * (move.copies + bool(move.swap) + cast)
    summed = without(step.terms[0], step.result)
    if summed and not layout.is_matmul and ONES not in step.operands:
        elements += sizes[step.result + summed]
    if layout.left.repeated or layout.right.repeated:
        elements += sizes["".join(layout.left.groups[-2:])]
    return elements * compute.itemsize


def staged_elements(step: Step, sizes: Sizes) -> int:
    """About how much of its operands a step copies whole, before its pieces run.

    That is what several pieces read, and a much larger operand is the one that gets cut.
    """
    moved = [
        sizes[step.terms[factor.operand]] for factor, move in step.choice.loads if move.nanoseconds
    ]
    return min(sum(moved), 2 * min(sizes[term] for term in step.terms))


def spill_nanoseconds(temporary: int) -> float:
    """The time lost as temporaries outgrow one cache after another."""
    return 0.012 * temporary * min(5, math.log2(max(1, temporary / costs.TILE_BYTES)))


def _next_factor(pieces: int, threads: int) -> int:
    """What brings the count of pieces closer to a multiple of the threads, and then doubles it."""
    missing = threads // math.gcd(pieces, threads)
    return next((factor for factor in range(2, missing + 1) if missing % factor == 0), 2)


class Tiler(NamedTuple):
    step: Step
    sizes: Sizes
    compute: DType
    dtypes: Mapping[int, DType]
    threads: int

    def best(self) -> Tiling:
        whole = self.estimate({})
        tiling = min(self._greedy(whole), self._square(whole), key=_within_bounds_and_quick)
        # A piece's proportions may favour another layout than the whole's.
        return min(tiling, self.estimate(tiling.parts, anew=True), key=_within_bounds_and_quick)

    def _greedy(self, tiling: Tiling) -> Tiling:
        """Keep cutting the label that helps most, for as long as that helps or is needed."""
        while finer := [self.estimate(parts) for parts in self._refinements(tiling.parts)]:
            if tiling.excess > 1:
                smaller = [each for each in finer if each.excess < 0.9 * tiling.excess]
                finer = smaller or finer
            quickest = min(finer, key=lambda each: each.nanoseconds)
            needed = tiling.excess > 1 and quickest.excess < tiling.excess
            if not needed and quickest.nanoseconds >= tiling.nanoseconds:
                break
            tiling = quickest
        return tiling

    def _square(self, tiling: Tiling) -> Tiling:
        """Keep cutting a piece's longest side, until the piece is within bounds.

        Cutting a huge product's columns pays only after many cuts, so the greedy search
        ends in thin strips of rows, each of which reads the whole other matrix.
        """

        def sides(parts: dict[str, int]) -> list[float]:
            return sorted(
                (self.sizes[label] / parts.get(label, 1) for label in labels), reverse=True
            )

        labels = set("".join(self.step.terms))
        while tiling.excess > 1 and (finer := list(self._refinements(tiling.parts))):
            tiling = self.estimate(min(finer, key=sides))
        return tiling

    def _refinements(self, parts: dict[str, int]) -> Iterator[dict[str, int]]:
        sizes, step = self.sizes, self.step
        factor = _next_factor(math.prod(parts.values()), self.threads)
        summed = without(step.terms[0], step.result)
        # Every cut through a summed label adds a whole partial result. The room is in elements.
        room = max(*(sizes[term] / 4 for term in step.terms), costs.TILE_BYTES)
        for label in step.result + summed:
            finer = {**parts, label: min(sizes[label], parts.get(label, 1) * factor)}
            partial_sums = math.prod([finer.get(each, 1) for each in summed])
            if finer != parts and (partial_sums == 1 or partial_sums * sizes[step.result] <= room):
                yield finer

    def estimate(self, parts: dict[str, int], anew: bool = False) -> Tiling:
        step, whole, cut = self.step, self.sizes, "".join(parts)
        sizes = whole.replace({label: -(-whole[label] // parts[label]) for label in cut})
        terms, before = list(step.terms), 0.0
        for factor, move in step.choice.loads:
            term = terms[factor.operand]
            large = whole[term] * self.compute.itemsize > costs.TILE_BYTES
            if move.nanoseconds and large and without(cut, term):
                terms[factor.operand] = among("".join(factor.groups), term)
                before += move.nanoseconds / self.threads + costs.PARALLEL_NANOSECONDS
        pair = Pair(
            (terms[0], terms[1]), step.result, True, sizes, self.compute, ONES in step.operands, cut
        )
        choice = pair.cheapest()[0] if anew else pair.estimate(step.choice.layout)
        piece = step._replace(terms=pair.terms, choice=choice)
        temporary = temporary_bytes(piece, sizes, self.compute, self.dtypes)
        each = choice.nanoseconds + spill_nanoseconds(temporary) + costs.PIECE_NANOSECONDS
        partial_sums = math.prod([parts[label] for label in among(cut, pair.summed)])
        after = 0.3 * partial_sums * whole[step.result] * (partial_sums > 1)
        rounds = -(-math.prod(parts.values()) // self.threads)
        excess = max(
            each / _LONGEST_PIECE_NANOSECONDS,
            temporary / (_MOST_TEMPORARY_TILES * costs.TILE_BYTES),
        )
        return Tiling(parts, piece, before + rounds * each + after, excess)


def _within_bounds_and_quick(tiling: Tiling) -> tuple[float, float]:
    return max(1, tiling.excess), tiling.nanoseconds
