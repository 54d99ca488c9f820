"""Everything about an einsum call that does not depend on the operands' values."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from tensorserve.kernels.arrays import FLOAT64, Array, DType, Shape
from tensorserve.kernels.contraction.complex_numbers import (
    as_parts,
    multiplication_table,
    real_network,
)
from tensorserve.kernels.contraction.equation import Equation, parse
from tensorserve.kernels.contraction.labels import Sizes, among, without
from tensorserve.kernels.contraction.number_types import (
    compute_dtype,
    exact_float,
    floats_may_pay,
    promoted,
    real_dtype,
)
from tensorserve.kernels.contraction.order import MOST_ELEMENTS, Path, TooLargeError, order_network
from tensorserve.kernels.contraction.route import Route
from tensorserve.kernels.contraction.views import labelled_view, stored_term
from tensorserve.kernels.errors import InvalidValueError
from tensorserve.kernels.operation import WORK_PER_ELEMENT, Cost
from tensorserve.kernels.runtime import Runtime, Target
from tensorserve.kernels.runtime.costs import contraction as tuning

MAX_OPERANDS = 1000
_SMALL_NETWORK = 16
"""The plans of larger ones are large too, so fewer of them are kept."""

Signature: TypeAlias = tuple[tuple[Shape, Shape, DType], ...]
"""Each operand's shape, strides and dtype."""


class View:
    """An equation that only transposes or takes diagonals."""

    def __init__(self, equation: Equation, dtype: DType) -> None:
        self.equation = equation
        elements = math.prod(equation.sizes.values())
        self.cost = Cost(WORK_PER_ELEMENT * elements, elements * dtype.itemsize)

    def run(self, runtime: Runtime, operands: Sequence[Array]) -> Array:
        return labelled_view(operands[0], self.equation.inputs[0], self.equation.output).view()


class Zeros:
    """An equation with an empty axis, whose sums have no terms."""

    def __init__(self, equation: Equation, dtype: DType) -> None:
        self.equation, self._dtype = equation, dtype
        self._shape = Sizes(equation.sizes).shape(equation.output)
        # An empty result's other axes still have to fit NumPy's index type.
        extent = math.prod(filter(None, self._shape)) * dtype.itemsize
        self.cost = Cost(0, 0 if 0 in self._shape and extent < 2**63 else extent)

    def run(self, runtime: Runtime, operands: Sequence[Array]) -> Array:
        return np.zeros(self._shape, self._dtype)


class Contraction:
    """An equation that takes arithmetic."""

    def __init__(
        self,
        equation: Equation,
        signature: Signature,
        dtype: DType,
        path: Path | None,
        target: Target,
    ) -> None:
        self.equation, self._dtype, self._target = equation, dtype, target
        sizes, compute = Sizes(equation.sizes), compute_dtype(dtype)
        self._shape = sizes.shape(equation.output)
        self._terms = [
            stored_term(term, shape, strides)
            for term, (shape, strides, _) in zip(equation.inputs, signature, strict=True)
        ]
        self._are_labelled = tuple(self._terms) == equation.inputs
        kept = among(equation.output, "".join(self._terms))
        self._network = order_network(self._terms, kept, sizes, path)
        self._dtypes = [each for _, _, each in signature]
        self._tables: list[Array] | None = None
        if dtype.kind == "c":
            self._make_real(compute)
        self._routes: dict[DType, Route] = {}
        self.route = self._route_in(compute)
        elements = sum([math.prod(shape) for shape, _, _ in signature]) + sum(self.route.made)
        self._tries_floats = target.tiled and floats_may_pay(compute, self.route.work, elements)
        self.cost = self._cost(compute, elements)

    def _make_real(self, compute: DType) -> None:
        is_complex = [each.kind == "c" for each in self._dtypes]
        self._network = real_network(self._network, is_complex)
        self._tables = [multiplication_table(compute)] * (sum(is_complex) - 1)
        self._dtypes = [*map(real_dtype, self._dtypes), *[compute] * len(self._tables)]

    def _route_in(self, compute: DType) -> Route:
        if compute not in self._routes:
            result = real_dtype(self._dtype)
            route = Route(self._network, self._dtypes, compute, result, self._target)
            self._routes[compute] = route
        return self._routes[compute]

    def _cost(self, compute: DType, elements: int) -> Cost:
        route, widest = self.route, FLOAT64 if self._tries_floats else compute
        work = route.work * (1 if compute.kind == "f" else tuning.INTEGER_WORK)
        return Cost(
            work + WORK_PER_ELEMENT * elements,
            result_bytes=math.prod(self._shape) * self._dtype.itemsize,
            scratch_bytes=route.scratch_bytes(widest.itemsize),
            device_bytes=route.device_bytes(),
        )

    def run(self, runtime: Runtime, operands: Sequence[Array]) -> Array:
        route, equation = self.route, self.equation
        if not self._are_labelled:
            operands = list(map(labelled_view, operands, equation.inputs, self._terms))
        if self._tables is not None:
            parts = route.run(runtime, [*map(as_parts, operands), *self._tables])
            return parts.view(self._dtype).reshape(self._shape)
        if self._tries_floats:
            terms_in_a_sum = self._network.sizes[without("".join(equation.sizes), equation.output)]
            if (exact := exact_float(operands, terms_in_a_sum)) is not None:
                route = self._route_in(exact)
        return route.run(runtime, operands).reshape(self._shape)


class TooLarge:
    """An equation that no memory could hold. Its cost is over any limit, so it is never run."""

    def __init__(self, equation: Equation, dtype: DType) -> None:
        self.equation = equation
        result_bytes = min(Sizes(equation.sizes)[equation.output], MOST_ELEMENTS) * dtype.itemsize
        self.cost = Cost(MOST_ELEMENTS, result_bytes, MOST_ELEMENTS * dtype.itemsize)

    def run(self, runtime: Runtime, operands: Sequence[Array]) -> Array:
        raise MemoryError("the contraction needs a tensor of more than 2**128 elements")


Plan: TypeAlias = View | Zeros | Contraction | TooLarge


def _plan(text: str, signature: Signature, path: Path | None, target: Target) -> Plan:
    dtype = promoted([each for _, _, each in signature])
    equation = parse(text, tuple([shape for shape, _, _ in signature]))
    if len(signature) == 1 and set(equation.inputs[0]) == set(equation.output):
        return View(equation, dtype)
    if 0 in equation.sizes.values():
        return Zeros(equation, dtype)
    try:
        return Contraction(equation, signature, dtype, path, target)
    except TooLargeError:
        return TooLarge(equation, dtype)


_small_plan, _large_plan = lru_cache(maxsize=256)(_plan), lru_cache(maxsize=16)(_plan)


def plan_contraction(text: str, signature: Signature, path: Path | None, target: Target) -> Plan:
    if 1 <= len(signature) <= _SMALL_NETWORK:
        return _small_plan(text, signature, path, target)
    if not 1 <= len(signature) <= MAX_OPERANDS:
        raise InvalidValueError(
            f"einsum takes 1 to {MAX_OPERANDS:,} operands, not {len(signature):,}", "operands"
        )
    return _large_plan(text, signature, path, target)
