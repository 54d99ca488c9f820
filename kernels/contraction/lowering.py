"""From steps of a contraction to the graph that computes them."""

from collections.abc import Sequence
from typing import NamedTuple

from tensorserve.kernels.arrays import Shape
from tensorserve.kernels.contraction.arrangements import Factor
from tensorserve.kernels.contraction.labels import shared_runs, without
from tensorserve.kernels.contraction.moves import Move
from tensorserve.kernels.contraction.number_types import narrow
from tensorserve.kernels.contraction.plan import ONES, Context, PairStep
from tensorserve.kernels.runtime import Graph, Program
from tensorserve.kernels.sums import Tensor, matmul, ones, sum_middle


class Port(NamedTuple):
    """Where a tensor enters or leaves a graph."""

    slot: int
    stored: str
    staged: str
    """The order of its labels outside the graph, and at the graph's edge."""
    shape: Shape
    """At the graph's edge, where neighbouring labels are merged."""


class Lowered(NamedTuple):
    program: Program
    inputs: list[Port]
    outputs: list[Port]


def lower(steps: Sequence[PairStep], context: Context) -> Lowered:
    """A step that takes an earlier one's result must need no copy of it by NumPy."""
    lowering = _Lowering(context)
    for step in steps:
        lowering.add(step)
    made = lowering.made
    outputs = [
        Port(step.slot, step.result, step.choice.product_move.staged, made[step.slot].shape)
        for step in steps
        if step.slot in made
    ]
    program = lowering.graph.finish(*[made[port.slot].value for port in outputs])
    return Lowered(program, lowering.inputs, outputs)


def _groups(source: str, target: str) -> list[str]:
    """The axes of one transpose. The first stays in place, and may hold no label."""
    runs = shared_runs(source, target)
    return runs if target.startswith(runs[0]) else ["", *runs]


def _waypoint(source: str, target: str, max_rank: int) -> str:
    """The order nearest to `target` that one transpose can reach."""
    runs = shared_runs(target, source)
    while len(_groups(source, order := (head := "".join(runs)) + without(source, head))) > max_rank:
        runs.pop()
    return order


class _Lowering:
    def __init__(self, context: Context) -> None:
        self.sizes, self.dtypes, self.target = context.sizes, context.dtypes, context.target
        self.compute = context.compute
        self.graph = Graph()
        self.inputs: list[Port] = []
        self.made: dict[int, Tensor] = {}

    def add(self, step: PairStep) -> None:
        is_matmul, move = step.choice.arrangement.is_matmul, step.choice.product_move
        value, shape = self._matmul(step) if is_matmul else self._multiply(step)
        product = Tensor(narrow(self.graph, value, self.dtypes[step.slot]), shape)
        self.made[step.slot] = self._transpose(product, move.used, move.staged)

    def _matmul(self, step: PairStep) -> Tensor:
        left, right = (self._load(step, *load) for load in step.choice.loads)
        transposed = step.choice.arrangement.transposed
        return matmul(self.graph, left, right, transposed, self.target.tiled)

    def _multiply(self, step: PairStep) -> Tensor:
        arrangement, (left, right) = step.choice.arrangement, step.choice.loads
        order = "".join(arrangement.left.groups)
        summed = without(order, step.result)
        value = self._load(step, *left).value
        if step.operands[1] != ONES or not summed:
            value = self.graph.op("Mul", value, self._load(step, *right).value)
        if not summed:
            return Tensor(value, self.sizes.shape(arrangement.product))
        outer, length, inner = self.sizes.shape(order.partition(summed))
        return sum_middle(self.graph, value, outer, length, inner, self.compute)

    def _load(self, step: PairStep, factor: Factor, move: Move) -> Tensor:
        slot, term = step.operands[factor.operand], step.terms[factor.operand]
        shape = tuple([self.sizes[group] if group[:1] in term else 1 for group in factor.groups])
        if slot == ONES:
            return Tensor(ones(self.graph, shape, self.compute), shape)
        if slot in self.made:
            tensor = self.made.pop(slot)
        else:
            staged = shape
            if move.staged != move.used:
                first = _waypoint(move.staged, move.used, self.target.max_rank)
                staged = self.sizes.shape(tuple(_groups(move.staged, first)))
            self.inputs.append(Port(slot, term, move.staged, staged))
            tensor = Tensor(self.graph.input(self.dtypes[slot]), staged)
        tensor = self._reshape(self._transpose(tensor, move.staged, move.used), shape)
        value = self.graph.cast(tensor.value, self.compute)
        if factor.repeated:
            rows = self.graph.constant(self.sizes.shape(factor.groups[-2:]))
            value = self.graph.op("Expand", value, rows)
        return Tensor(value, shape)

    def _transpose(self, tensor: Tensor, source: str, target: str) -> Tensor:
        while source != target:
            order = _waypoint(source, target, self.target.max_rank)
            groups = _groups(source, order)
            perm = sorted(range(len(groups)), key=lambda axis: order.find(groups[axis]))
            value, shape = self._reshape(tensor, self.sizes.shape(tuple(groups)))
            value = self.graph.op("Transpose", value, perm=perm)
            tensor, source = Tensor(value, tuple([shape[axis] for axis in perm])), order
        return tensor

    def _reshape(self, tensor: Tensor, shape: Shape) -> Tensor:
        if tensor.shape == shape:
            return tensor
        return Tensor(self.graph.reshape(tensor.value, *shape), shape)
