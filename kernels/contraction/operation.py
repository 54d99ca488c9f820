"""einsum: types, views, and the run of a planned contraction."""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike
from pydantic import Field

from tensorserve.kernels.arrays import FLOAT32, Array, DType, Shape, as_array
from tensorserve.kernels.contraction.equation import parse
from tensorserve.kernels.contraction.execution import TiledStep
from tensorserve.kernels.contraction.layout import among
from tensorserve.kernels.contraction.plan import ONES, Step, plan_steps
from tensorserve.kernels.errors import InvalidTypeError, InvalidValueError
from tensorserve.kernels.operation import (
    WORK_PER_ELEMENT,
    Cost,
    Job,
    Operation,
    Tensors,
    TensorSpec,
)
from tensorserve.kernels.parameters import Parameters
from tensorserve.kernels.runtime import get_runtime

MAX_OPERANDS = 63
_CACHED_PIECES = 256

_Operand = tuple[Shape, Shape, DType]
"""Shape, strides and dtype."""


def _compute_dtype(result: DType) -> DType:
    """The type that MatMul runs in.

    Integers of any width and sign agree in their low bits, so they wrap correctly when cast back.
    Booleans count true products in floats, where a count can never round to zero.
    """
    if result.kind in "iu":
        return np.dtype(np.int64 if result.itemsize == 8 else np.int32)
    return result if result.itemsize == 8 else FLOAT32


def _labelled_view(array: Array, term: str, labels: str) -> Array:
    """View one axis for each of `labels`: a repeated label gives its diagonal."""
    if term == labels:
        return array
    if len(set(term)) == len(term) == len(labels):
        return array.transpose([term.index(label) for label in labels])
    shape = [array.shape[term.index(label)] for label in labels]
    strides = [
        sum(stride for own, stride in zip(term, array.strides, strict=True) if own == label)
        for label in labels
    ]
    if array.flags.c_contiguous and array.size:
        return np.ndarray(shape, array.dtype, array, strides=strides)
    return as_strided(array, shape, strides)


class Contraction:
    """Everything about an einsum call that does not depend on the operands' values."""

    def __init__(self, text: str, operands: tuple[_Operand, ...], threads: int | None) -> None:
        for number, (_, _, dtype) in enumerate(operands):
            if dtype.kind not in "biuf" or dtype.itemsize > 8:
                raise InvalidTypeError(
                    f"operand {number} has dtype {dtype}; einsum takes bool, integers and "
                    "floats up to float64, but not complex numbers or text",
                    "operands",
                )
        self.threads = threads
        self.equation = inputs, output, sizes = parse(text, tuple(each[0] for each in operands))
        self.dtype = np.result_type(*(each[2] for each in operands))
        self.compute = _compute_dtype(self.dtype)
        self._one = np.ones(1, self.compute)
        self.shape = tuple(sizes[label] for label in output)
        self.is_view = len(inputs) == 1 and set(inputs[0]) == set(output)
        self.terms = []
        for term, (shape, strides, _) in zip(inputs, operands, strict=True):
            axes = sorted(range(len(term)), key=lambda axis: -abs(strides[axis]))
            self.terms.append("".join(dict.fromkeys(term[a] for a in axes if shape[a] != 1)))
        self.steps: list[Step] = []
        if not self.is_view and 0 not in sizes.values():
            kept = among(output, "".join(self.terms))
            self.steps = plan_steps(self.terms, kept, sizes, self.compute, threads is not None)

        made = [self.elements(step.result) for step in self.steps]
        given = [math.prod(each[0]) for each in operands]
        # An empty result's other axes still have to fit NumPy's index type.
        result_bytes = math.prod(filter(None, self.shape)) * self.dtype.itemsize
        if self.is_view or (0 in self.shape and result_bytes < 2**62):
            result_bytes = min(result_bytes, given[0] * self.dtype.itemsize)
        work = sum(step.work for step in self.steps) * (1 if self.compute.kind == "f" else 8)
        scratch = sum(sorted(made[:-1])[-3:]) * self.compute.itemsize
        self.cost = Cost(work + WORK_PER_ELEMENT * sum(given + made), result_bytes, scratch)

    def elements(self, labels: str) -> int:
        return math.prod(self.equation.sizes[label] for label in labels)

    @cached_property
    def _tiled_steps(self) -> list[TiledStep]:
        # Not made before a run, since a plan that is over a limit may have endless tiles.
        sizes = self.equation.sizes
        return [TiledStep(step, sizes, self.compute, self.threads) for step in self.steps]

    def run(self, operands: Sequence[Array]) -> Array:
        inputs, output, sizes = self.equation
        if self.is_view:
            return _labelled_view(operands[0], inputs[0], output).view()
        if not self.steps:
            return np.zeros(self.shape, self.dtype)
        runtime = get_runtime()
        values = dict(enumerate(map(_labelled_view, operands, inputs, self.terms)))
        between = self.dtype if self.dtype.kind == "b" else self.compute
        tiled_steps = self._tiled_steps
        if any(len(tiled.pieces) > _CACHED_PIECES for tiled in tiled_steps):
            self.__dict__.pop("_tiled_steps", None)
        for slot, tiled in enumerate(tiled_steps, len(operands)):
            first, second = tiled.step.operands
            if second == ONES:
                shape = [sizes[label] for label in tiled.step.terms[1]]
                values[ONES] = np.ndarray(shape, self.compute, self._one, strides=[0] * len(shape))
            dtype = self.dtype if tiled is tiled_steps[-1] else between
            values[slot] = tiled.run(runtime, (values.pop(first), values.pop(second)), dtype)
        return values.popitem()[1].reshape(self.shape)


_contraction = lru_cache(maxsize=256)(Contraction)


def plan_contraction(equation: str, operands: tuple[_Operand, ...]) -> Contraction:
    if not 1 <= len(operands) <= MAX_OPERANDS:
        raise InvalidValueError(
            f"einsum takes 1 to {MAX_OPERANDS} operands, not {len(operands)}", "operands"
        )
    runtime = get_runtime()
    return _contraction(
        equation, operands, runtime.workers.threads if runtime.tuned_for_cpu else None
    )


class EinsumParameters(Parameters):
    equation: str = Field(max_length=8192, description="As for numpy.einsum, such as `ij,jk->ik`.")


def _plan(tensors: Tensors, parameters: EinsumParameters) -> Job:
    operands = list(tensors.values())
    signature = tuple([(array.shape, array.strides, array.dtype) for array in operands])
    contraction = plan_contraction(parameters.equation, signature)
    return Job(contraction.cost, lambda: {"output": contraction.run(operands)})


EINSUM = Operation(
    name="einsum",
    summary="Contract tensors as numpy.einsum does",
    parameters=EinsumParameters,
    inputs=(TensorSpec("operands", "One tensor for each term of the equation.", group="list"),),
    outputs=(TensorSpec("output", "In the operands' promoted dtype."),),
    planner=_plan,
    example={"equation": "ij,jk->ik", "operands": [[[1, 2], [3, 4]], [[5, 6], [7, 8]]]},
)


def einsum(equation: str, *operands: ArrayLike) -> Array:
    """Evaluate an equation as `numpy.einsum` does. A transpose or diagonal gives a view."""
    tensors = {str(i): as_array(operand, "operands") for i, operand in enumerate(operands)}
    return EINSUM.call(tensors, {"equation": equation})["output"]
