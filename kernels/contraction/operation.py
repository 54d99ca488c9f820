"""einsum as an operation, which every interface serves."""

from dataclasses import replace
from functools import partial

from pydantic import Field

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.contraction.contraction import Contraction, Plan, plan_contraction
from tensorserve.kernels.contraction.number_types import promoted, real_dtype
from tensorserve.kernels.contraction.order import Path, planning_nanoseconds
from tensorserve.kernels.operation import Job, Operation, Tensors, TensorSpec
from tensorserve.kernels.parameters import Parameters
from tensorserve.kernels.runtime import Runtime, Target
from tensorserve.kernels.runtime.costs import contraction as tuning


class EinsumParameters(Parameters):
    equation: str = Field(max_length=2**15, description="As for numpy.einsum, such as `ij,jk->ik`.")


def planning_work(operands: int) -> float:
    """The most that planning may cost, in the units of `Cost.work`."""
    return planning_nanoseconds(operands) * tuning.WORK_PER_NANOSECOND


def _computing(runtime: Runtime, operands: list[Array]) -> Runtime:
    """Integers among floats are cast as they arrive, and have no say in the place."""
    dtypes = [array.dtype for array in operands]
    result = promoted(dtypes)
    floats = [real_dtype(dtype) for dtype in dtypes if dtype.kind in "fc"]
    return runtime.computing(real_dtype(result), *floats)


def _is_beyond(plan: Plan, target: Target) -> bool:
    """Whether a tensor has more elements than the device's kernels can count."""
    return isinstance(plan, Contraction) and plan.route.largest_elements() > target.max_elements


def _plan(
    tensors: Tensors, parameters: EinsumParameters, runtime: Runtime, path: Path | None = None
) -> Job:
    operands = list(tensors.values())
    signature = tuple([(array.shape, array.strides, array.dtype) for array in operands])
    if runtime.host is not runtime and operands:
        runtime = _computing(runtime, operands)
    plan = plan_contraction(parameters.equation, signature, path, runtime.target)
    if runtime.host is not runtime and _is_beyond(plan, runtime.target):
        runtime = runtime.host
        plan = plan_contraction(parameters.equation, signature, path, runtime.target)
    return Job(plan.cost, lambda: {"output": plan.run(runtime, operands)})


EINSUM = Operation(
    name="einsum",
    summary="Contract tensors as numpy.einsum does",
    parameters=EinsumParameters,
    inputs=(TensorSpec("operands", "One tensor for each term of the equation.", group="list"),),
    outputs=(TensorSpec("output", "In the operands' promoted dtype."),),
    planner=_plan,
    planning_work=lambda tensors: planning_work(len(tensors)),
    example={"equation": "ij,jk->ik", "operands": [[[1, 2], [3, 4]], [[5, 6], [7, 8]]]},
)


def along(path: Path | None) -> Operation[EinsumParameters]:
    """einsum, in the order that the caller chose."""
    return EINSUM if path is None else replace(EINSUM, planner=partial(_plan, path=path))
