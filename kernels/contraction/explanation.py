"""A contraction's order and cost, for people to read."""

import math
from collections.abc import Sequence
from typing import Annotated, TypedDict

import numpy as np
from pydantic import Field

from tensorserve.kernels.arrays import FLOAT32, MAX_RANK
from tensorserve.kernels.contraction.operation import (
    MAX_OPERANDS,
    EinsumParameters,
    plan_contraction,
)
from tensorserve.kernels.contraction.plan import ONES

_Shape = Annotated[list[Annotated[int, Field(ge=0, lt=2**63)]], Field(max_length=MAX_RANK)]


class PlanParameters(EinsumParameters):
    shapes: list[_Shape] = Field(
        min_length=1, max_length=MAX_OPERANDS, description="One for each operand."
    )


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
    """Of one loop over every label."""


def explain(parameters: PlanParameters) -> EinsumPlan:
    row_major = [
        (tuple(shape), tuple(range(len(shape), 0, -1)), FLOAT32) for shape in parameters.shapes
    ]
    contraction = plan_contraction(parameters.equation, tuple(row_major))
    inputs, output, sizes = contraction.equation
    steps = [
        PlannedStep(
            equation=f"{','.join(step.terms[: 1 if ONES in step.operands else 2])}->{step.result}",
            operands=[operand for operand in step.operands if operand != ONES],
            shape=[sizes[label] for label in step.result],
            flops=step.work,
        )
        for step in contraction.steps
    ]
    per_element = len(inputs) - 1 + (len(sizes) > len(output))
    return EinsumPlan(
        shape=list(contraction.shape),
        steps=steps,
        flops=sum(step["flops"] for step in steps),
        naive_flops=math.prod(sizes.values()) * per_element,
    )


def einsum_plan(equation: str, *shapes: Sequence[int]) -> EinsumPlan:
    """How `einsum` would contract float32 operands of these shapes. Nothing is computed."""
    listed = [np.asarray(shape).tolist() for shape in shapes]
    return explain(PlanParameters.check({"equation": equation, "shapes": listed}))
