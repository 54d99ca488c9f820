"""The steps that contract a real network in one type, and what they hold and cost."""

import itertools
from collections.abc import Sequence

from tensorserve.kernels.arrays import Array, DType
from tensorserve.kernels.cancellation import check_cancelled
from tensorserve.kernels.contraction.cuts import temporary_bytes
from tensorserve.kernels.contraction.execution import Stage, TiledStep, schedule
from tensorserve.kernels.contraction.order import Network
from tensorserve.kernels.contraction.plan import Context, plan_steps
from tensorserve.kernels.runtime import Runtime, Target, costs
from tensorserve.kernels.runtime.costs import contraction as tuning

_CACHED_PIECES = 256
_FEWEST_HELD = 3
"""A step's two factors and its result."""


class Route:
    def __init__(
        self,
        network: Network,
        given: Sequence[DType],
        compute: DType,
        result: DType,
        target: Target,
    ) -> None:
        self.steps = steps = plan_steps(network, compute, target)
        between = result if result.kind == "b" else compute
        dtypes = dict(enumerate([*given, *[between] * (len(steps) - 1), result]))
        self._context = Context(network.sizes, compute, dtypes, target)
        self._terms = network.terms
        self._temporaries = [temporary_bytes(step, self._context) for step in steps]
        self._stages: list[Stage] | None = None
        self.made = [network.sizes[step.result] for step in steps]
        """The elements of each step's result."""
        self.work = sum([step.work for step in steps])

    def scratch_bytes(self, itemsize: int) -> int:
        """A step whose temporaries are larger than the threads' pieces hold is cut."""
        in_pieces = tuning.MOST_TEMPORARY_TILES * costs.TILE_BYTES * self._context.target.threads
        return min(max(self._temporaries), in_pieces) + self._held_elements() * itemsize

    def device_bytes(self) -> int:
        context, operands = self._context, enumerate(self._terms)
        if context.target.tiled:
            return 0
        given = sum(context.sizes[term] * context.dtypes[slot].itemsize for slot, term in operands)
        made = (self._held_elements() + self.made[-1]) * context.compute.itemsize
        return given + made + max(self._temporaries)

    def largest_elements(self) -> int:
        """Padding a long sum adds less than one part in a thousand."""
        largest = max(*self._context.sizes.shape(tuple(self._terms)), *self.made)
        return largest + largest // 1000

    def _held_elements(self) -> int:
        """A bound on the results that wait for later steps at any one time."""
        if len(self.steps) <= _FEWEST_HELD:
            return sum(self.made[:-1])
        first = len(self._terms)
        changes = [1 - sum([slot >= first for slot in step.operands]) for step in self.steps]
        held = max(_FEWEST_HELD, 1 + max(itertools.accumulate(changes)))
        return sum(sorted(self.made[:-1])[-held:])

    def run(self, runtime: Runtime, operands: Sequence[Array]) -> Array:
        # Not made before a run, since a plan that is over a limit may have endless tiles.
        if (stages := self._stages) is None:
            stages = schedule(self.steps, self._temporaries, self._context)
            pieces = sum(len(stage.pieces) for stage in stages if isinstance(stage, TiledStep))
            self._stages = stages if pieces <= _CACHED_PIECES else None
        values = dict(enumerate(operands))
        for stage in stages:
            stage.run(runtime, values)
            if len(values) > 1:
                check_cancelled()
        return values.popitem()[1]
