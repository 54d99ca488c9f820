"""A contraction's order and cost, for people to read."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from typing_extensions import TypedDict

from tensorserve.kernels.arrays import FLOAT32, MAX_RANK
from tensorserve.kernels.contraction.arguments import read_path
from tensorserve.kernels.contraction.contraction import (
    MAX_OPERANDS,
    Contraction,
    TooLarge,
    plan_contraction,
)
from tensorserve.kernels.contraction.operation import EinsumParameters, planning_work
from tensorserve.kernels.contraction.order import Path
from tensorserve.kernels.contraction.plan import ONES
from tensorserve.kernels.errors import InvalidValueError
from tensorserve.kernels.runtime import Runtime, get_runtime

_Shape = Annotated[list[Annotated[int, Field(ge=0, lt=2**63)]], Field(max_length=MAX_RANK)]
_MOST_FLOPS = 10**300
"""Any reader of JSON can hold this, at least as a float."""
_MOST_AXES = 1024
"""Only those of size 1 can be so many. The description would grow with their square."""


class PlanParameters(EinsumParameters):
    shapes: list[_Shape] = Field(
        min_length=1, max_length=MAX_OPERANDS, description="One for each operand."
    )

    @property
    def work(self) -> float:
        """The most that `explain` may cost, in the units of `Cost.work`."""
        return planning_work(len(self.shapes))


class PlannedStep(TypedDict):
    equation: str
    operands: list[int]
    """Inputs are numbered from 0, and each step's result takes the next number."""
    shape: list[int]
    flops: int


class EinsumPlan(TypedDict):
    shape: list[int]
    steps: list[PlannedStep]
    flops: int
    naive_flops: int
    """Of one loop over every label, up to 10**300."""


def explain(
    parameters: PlanParameters, runtime: Runtime | None = None, path: Path | None = None
) -> EinsumPlan:
    row_major = [
        (tuple(shape), tuple(range(len(shape), 0, -1)), FLOAT32) for shape in parameters.shapes
    ]
    target = (runtime or get_runtime()).target
    plan = plan_contraction(parameters.equation, tuple(row_major), path, target)
    if isinstance(plan, TooLarge):
        raise _too_large("2**128 elements")
    equation = plan.equation
    steps = list(_described(plan)) if isinstance(plan, Contraction) else []
    per_element = len(equation.inputs) - 1 + (len(equation.sizes) > len(equation.output))
    return EinsumPlan(
        shape=[equation.sizes[label] for label in equation.output],
        steps=steps,
        flops=sum(step["flops"] for step in steps),
        naive_flops=min(math.prod(equation.sizes.values()) * per_element, _MOST_FLOPS),
    )


def _described(contraction: Contraction) -> Iterator[PlannedStep]:
    """The steps, with the repeats and the axes of size 1 that the planner never sees."""
    equation, steps = contraction.equation, contraction.route.steps
    terms = list(equation.inputs)
    uses = Counter("".join(terms) + equation.output)
    for step in steps:
        operands = [slot for slot in step.operands if slot != ONES]
        given = "".join([terms[slot] for slot in operands])
        uses.subtract(given)
        labels = list(step.result)
        for place, label in enumerate([c for c in dict.fromkeys(given) if uses[c]]):
            if label not in step.terms[0] + step.terms[1]:
                labels.insert(place, label)
        if len(labels) > _MOST_AXES:
            raise _too_large(f"{_MOST_AXES:,} axes")
        terms.append(equation.output if step is steps[-1] else "".join(labels))
        uses.update(terms[-1])
        yield PlannedStep(
            equation=f"{','.join([terms[slot] for slot in operands])}->{terms[-1]}",
            operands=operands,
            shape=[equation.sizes[c] if c in step.result else 1 for c in terms[-1]],
            flops=step.work,
        )


def _too_large(limit: str) -> InvalidValueError:
    return InvalidValueError(
        f"with these shapes an operand, or the result of a step, has more than {limit}", "shapes"
    )


def einsum_plan(equation: str, *shapes: Sequence[int], optimize: Any = True) -> EinsumPlan:
    """How `einsum` would contract float32 operands of these shapes. Nothing is computed."""
    listed = [np.asarray(shape).tolist() for shape in shapes]
    parameters = PlanParameters.check({"equation": equation, "shapes": listed})
    return explain(parameters, path=read_path(optimize, len(shapes)))
