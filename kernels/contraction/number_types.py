"""The type in which a contraction is computed, so that its result is exactly NumPy's."""

import math
from collections.abc import Sequence

import numpy as np

from tensorserve.kernels.arrays import FLOAT32, FLOAT64, Array, DType
from tensorserve.kernels.errors import InvalidTypeError
from tensorserve.kernels.runtime import Graph, Value, costs
from tensorserve.kernels.runtime.costs import contraction as tuning

_INT64 = np.dtype(np.int64)
_NUMBER_TYPES = "?bBhHiIlLqQefdFD"


def check_number_type(dtype: DType, what: str, field: str) -> None:
    if dtype.char not in _NUMBER_TYPES:
        raise InvalidTypeError(
            f"{what} has dtype {dtype}; einsum takes bool, integers, floats up to float64 "
            "and complex numbers up to complex128",
            field,
        )


def promoted(dtypes: Sequence[DType]) -> DType:
    """The type of the result."""
    distinct = dict.fromkeys(dtypes)
    for dtype in distinct:
        check_number_type(dtype, f"operand {dtypes.index(dtype)}", "operands")
    return np.result_type(*distinct)


def real_dtype(dtype: DType) -> DType:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def compute_dtype(result: DType) -> DType:
    """A type that MatMul runs in, and that is right for any values.

    Integers of any width and sign agree in their low bits, so they wrap correctly when cast back.
    Booleans count true products in floats, where a count can never round to zero.
    """
    if result.kind in "iu":
        return _INT64 if result.itemsize == 8 else np.dtype(np.int32)
    return FLOAT64 if real_dtype(result) == FLOAT64 else FLOAT32


def floats_may_pay(compute: DType, work: int, elements: int) -> bool:
    """Floats multiply several times faster than integers, once these are scanned and cast."""
    if compute.kind == "f":
        return False
    saved = work / 2 * (costs.multiply_add_time(compute) - costs.multiply_add_time(FLOAT64))
    return saved > tuning.SCAN_AND_CAST * elements + tuning.SCAN_NODES * costs.NODE


def exact_float(operands: Sequence[Array], terms_in_a_sum: int) -> DType | None:
    """A float type that holds every partial sum of these integers exactly, if there is one."""
    largest = [max(1, int(operand.max()), -int(operand.min())) for operand in operands]
    bound = terms_in_a_sum * math.prod(largest)
    return FLOAT32 if bound <= 2**24 else FLOAT64 if bound <= 2**53 else None


def narrow(graph: Graph, x: Value, result: DType) -> Value:
    if x.dtype.kind == "f" and result.kind in "iu":
        # An integer wraps into a narrower one, while a float would not.
        x = graph.cast(x, np.dtype(np.int32) if x.dtype == FLOAT32 else _INT64)
    return graph.cast(x, result)
