"""From steps of a contraction to the graph that computes them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tensorserve.kernels.arrays import DType, Shape
from tensorserve.kernels.contraction.labels import Sizes, without
from tensorserve.kernels.contraction.layout import Factor
from tensorserve.kernels.contraction.moves import Move
from tensorserve.kernels.contraction.number_types import narrow
from tensorserve.kernels.contraction.plan import ONES, Step
from tensorserve.kernels.runtime import Graph, Program, Value
from tensorserve.kernels.sums import ones, sum_middle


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


class _Tensor(NamedTuple):
    value: Value
    shape: Shape


def lower(
    steps: Sequence[Step], sizes: Sizes, compute: DType, dtypes: Mapping[int, DType]
) -> Lowered:
    """`dtypes` is by slot. A step that takes an earlier one's result must need no copy of it."""
    lowering = _Lowering(sizes, compute, dtypes)
    for step in steps:
        lowering.add(step)
    made = lowering.made
    outputs = [
        Port(step.slot, step.result, step.choice.moves[2].staged, made[step.slot].shape)
        for step in steps
        if step.slot in made
    ]
    program = lowering.graph.finish(*[made[port.slot].value for port in outputs])
    return Lowered(program, lowering.inputs, outputs)


class _Lowering:
    def __init__(self, sizes: Sizes, compute: DType, dtypes: Mapping[int, DType]) -> None:
        self.sizes, self.compute, self.dtypes = sizes, compute, dtypes
        self.graph = Graph()
        self.inputs: list[Port] = []
        self.made: dict[int, _Tensor] = {}

    def add(self, step: Step) -> None:
        value, shape = self._matmul(step) if step.choice.layout.is_matmul else self._multiply(step)
        product = _Tensor(narrow(self.graph, value, self.compute, self.dtypes[step.slot]), shape)
        if swap := step.choice.moves[2].swap:
            outer, first, second = self.sizes.shape(swap)
            product = self._swap(self._reshape(product, (outer, second, first)))
        self.made[step.slot] = product

    def _matmul(self, step: Step) -> _Tensor:
        layout, moves = step.choice[:2]
        factors = self._load(step, layout.left, moves[0]), self._load(step, layout.right, moves[1])
        if layout.left.transposed or layout.right.transposed:
            flags = {"transA": int(layout.left.transposed), "transB": int(layout.right.transposed)}
            value = self.graph.op("FusedMatMul", *factors, **flags)
        else:
            value = self.graph.op("MatMul", *factors)
        return _Tensor(value, self.sizes.shape(layout.product))

    def _multiply(self, step: Step) -> _Tensor:
        layout, moves = step.choice[:2]
        summed = without("".join(layout.left.groups), step.result)
        value = self._load(step, layout.left, moves[0])
        if step.operands[1] != ONES or not summed:
            value = self.graph.op("Mul", value, self._load(step, layout.right, moves[1]))
        if not summed:
            return _Tensor(value, self.sizes.shape(layout.product))
        outer, length, inner = self.sizes.shape("".join(layout.left.groups).partition(summed))
        return _Tensor(*sum_middle(self.graph, value, outer, length, inner, self.compute))

    def _load(self, step: Step, factor: Factor, move: Move) -> Value:
        slot, term = step.operands[factor.operand], step.terms[factor.operand]
        shape = tuple([self.sizes[group] if group[:1] in term else 1 for group in factor.groups])
        if slot == ONES:
            return ones(self.graph, shape, self.compute)
        staged = self.sizes.shape(move.swap) if move.swap else shape
        if slot in self.made:
            tensor = self._reshape(self.made.pop(slot), staged)
        else:
            self.inputs.append(Port(slot, term, move.staged, staged))
            tensor = _Tensor(self.graph.input(self.dtypes[slot]), staged)
        if move.swap:
            tensor = self._reshape(self._swap(tensor), shape)
        value = self.graph.cast(tensor.value, self.dtypes[slot], self.compute)
        if factor.repeated:
            rows = self.graph.constant(self.sizes.shape(factor.groups[-2:]))
            return self.graph.op("Expand", value, rows)
        return value

    def _swap(self, tensor: _Tensor) -> _Tensor:
        outer, first, second = tensor.shape
        value = self.graph.op("Transpose", tensor.value, perm=[0, 2, 1])
        return _Tensor(value, (outer, second, first))

    def _reshape(self, tensor: _Tensor, shape: Shape) -> _Tensor:
        if tensor.shape == shape:
            return tensor
        return _Tensor(self.graph.reshape(tensor.value, *shape), shape)
