"""einsum: types, views, and the run of a planned contraction."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import ArrayLike
from pydantic import Field

from tensorserve.kernels.arrays import Array, DType, Shape, as_array
from tensorserve.kernels.contraction.equation import parse
from tensorserve.kernels.contraction.execution import Stage, TiledStep, Values, schedule
from tensorserve.kernels.contraction.labels import Sizes, among, without
from tensorserve.kernels.contraction.number_types import compute_dtype, exact_float, floats_may_pay
from tensorserve.kernels.contraction.plan import plan_steps
from tensorserve.kernels.contraction.tiling import staged_elements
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
from tensorserve.kernels.runtime import Runtime, get_runtime

MAX_OPERANDS = 63
_CACHED_PIECES = 256

_Operand = tuple[Shape, Shape, DType]
"""Shape, strides and dtype."""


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


class _Route:
    """The steps that compute a contraction in one type."""

    def __init__(self, contraction: "Contraction", compute: DType) -> None:
        terms, self._sizes, self._threads = (
            contraction.terms,
            contraction.sizes,
            contraction.threads,
        )
        self._compute = compute
        kept = among(contraction.equation.output, "".join(terms))
        self.steps = plan_steps(terms, kept, self._sizes, compute, self._threads is not None)
        between = contraction.dtype if contraction.dtype.kind == "b" else compute
        self._dtypes = dict(
            enumerate([*contraction.dtypes, *[between] * (len(self.steps) - 1), contraction.dtype])
        )
        self._stages: list[Stage] | None = None

    def run(self, values: Values) -> Array:
        # Not made before a run, since a plan that is over a limit may have endless tiles.
        if (stages := self._stages) is None:
            stages = schedule(self.steps, self._sizes, self._compute, self._dtypes, self._threads)
            pieces = sum(len(stage.pieces) for stage in stages if isinstance(stage, TiledStep))
            self._stages = stages if pieces <= _CACHED_PIECES else None
        runtime = get_runtime()
        for stage in stages:
            stage.run(runtime, values)
        return values.popitem()[1]


class Contraction:
    """Everything about an einsum call that does not depend on the operands' values."""

    def __init__(self, text: str, operands: tuple[_Operand, ...], threads: int | None) -> None:
        self.dtypes = [dtype for _, _, dtype in operands]
        for number, dtype in enumerate(self.dtypes):
            if dtype.kind not in "biuf" or dtype.itemsize > 8:
                raise InvalidTypeError(
                    f"operand {number} has dtype {dtype}; einsum takes bool, integers and "
                    "floats up to float64, but not complex numbers or text",
                    "operands",
                )
        self.threads = threads
        self.equation = inputs, output, lengths = parse(text, tuple(each[0] for each in operands))
        self.sizes = sizes = Sizes(lengths)
        self.dtype = np.result_type(*self.dtypes)
        compute = compute_dtype(self.dtype)
        self.shape = sizes.shape(output)
        self.is_view = len(inputs) == 1 and set(inputs[0]) == set(output)
        self.terms = []
        for term, (shape, strides, _) in zip(inputs, operands, strict=True):
            axes = sorted(range(len(term)), key=lambda axis: -abs(strides[axis]))
            self.terms.append("".join(dict.fromkeys(term[a] for a in axes if shape[a] != 1)))
        self._are_labelled = tuple(self.terms) == inputs
        self._routes: dict[DType, _Route] = {}
        self._route = None if self.is_view or 0 in lengths.values() else self._route_in(compute)
        self.steps = self._route.steps if self._route else ()

        made = [sizes[step.result] for step in self.steps]
        given = [math.prod(each[0]) for each in operands]
        work = sum(step.work for step in self.steps)
        self._tries_floats = bool(threads) and floats_may_pay(compute, work, sum(given + made))
        # An empty result's other axes still have to fit NumPy's index type.
        result_bytes = math.prod(filter(None, self.shape)) * self.dtype.itemsize
        if self.is_view or (0 in self.shape and result_bytes < 2**62):
            result_bytes = min(result_bytes, given[0] * self.dtype.itemsize)
        work *= 1 if compute.kind == "f" else 8
        staged = max([staged_elements(step, sizes) for step in self.steps], default=0)
        scratch = staged + sum(sorted(made[:-1])[-3:])
        scratch *= 8 if self._tries_floats else compute.itemsize
        self.cost = Cost(work + WORK_PER_ELEMENT * sum(given + made), result_bytes, scratch)

    def _route_in(self, compute: DType) -> _Route:
        if compute not in self._routes:
            self._routes[compute] = _Route(self, compute)
        return self._routes[compute]

    def run(self, operands: Sequence[Array]) -> Array:
        inputs, output, lengths = self.equation
        if self.is_view:
            return _labelled_view(operands[0], inputs[0], output).view()
        if (route := self._route) is None:
            return np.zeros(self.shape, self.dtype)
        if not self._are_labelled:
            operands = list(map(_labelled_view, operands, inputs, self.terms))
        if self._tries_floats:
            terms_in_a_sum = self.sizes[without("".join(lengths), output)]
            if (exact := exact_float(operands, terms_in_a_sum)) is not None:
                route = self._route_in(exact)
        return route.run(dict(enumerate(operands))).reshape(self.shape)


_contraction = lru_cache(maxsize=256)(Contraction)


def plan_contraction(equation: str, operands: tuple[_Operand, ...]) -> Contraction:
    if not 1 <= len(operands) <= MAX_OPERANDS:
        raise InvalidValueError(
            f"einsum takes 1 to {MAX_OPERANDS} operands, not {len(operands)}", "operands"
        )
    return _contraction(equation, operands, get_runtime().tile_threads)


class EinsumParameters(Parameters):
    equation: str = Field(max_length=8192, description="As for numpy.einsum, such as `ij,jk->ik`.")


def _plan(tensors: Tensors, parameters: EinsumParameters, runtime: Runtime) -> Job:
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
