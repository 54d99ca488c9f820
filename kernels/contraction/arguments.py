"""Reading the arguments of `numpy.einsum` that only Python has: sublists, paths and keywords."""

import operator
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
from opt_einsum import get_symbol

from tensorserve.kernels.arrays import Array, DType, Shape
from tensorserve.kernels.contraction.number_types import check_number_type, promoted
from tensorserve.kernels.contraction.order import Path
from tensorserve.kernels.errors import InvalidTypeError, InvalidValueError, excerpt

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
"""NumPy's labels for 0 to 51, which sort as those numbers do."""
_CASTINGS = ("no", "equiv", "safe", "same_kind", "unsafe")
_SEARCHES = ("greedy", "optimal", "auto", "auto-hq", "dp")


class InvalidPathError(InvalidValueError, RuntimeError):
    """An explicit path does not fit the operands. NumPy raises a RuntimeError."""


def from_sublists(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """The equation and operands of `op0, sublist0, op1, sublist1, ..., [sublistout]`."""
    count = len(arguments) // 2
    if not count:
        raise InvalidTypeError(
            "einsum takes an equation and its operands, or each operand and then its sublist",
            "subscripts",
        )
    sublists = [_sublist(each) for each in (*arguments[1::2], *arguments[2 * count :])]
    large = sorted({n for each in sublists for n in each if n is not None and n >= len(_LETTERS)})
    labels: dict[int | None, str] = {None: "..."} | dict(enumerate(_LETTERS))
    labels |= {number: get_symbol(rank) for rank, number in enumerate(large, len(_LETTERS))}
    terms = ["".join([labels[number] for number in each]) for each in sublists]
    return "->".join([",".join(terms[:count]), *terms[count:]]), arguments[: 2 * count : 2]


def _sublist(value: Any) -> list[int | None]:
    try:
        numbers = [None if item is Ellipsis else operator.index(item) for item in value]
    except TypeError:
        raise InvalidTypeError(
            "subscripts must be a string, or else each operand is followed by a list of integers "
            f"and Ellipsis, not by {excerpt(value)}",
            "subscripts",
        ) from None
    if any(number is not None and number < 0 for number in numbers):
        raise InvalidValueError(f"the sublist {excerpt(value)} has a negative label", "subscripts")
    return numbers


def read_path(optimize: Any, operands: int) -> Path | None:
    """None leaves the order to us, which every value does but an explicit path."""
    if optimize is None or isinstance(optimize, bool | np.bool_):
        return None
    items = list(optimize) if isinstance(optimize, list | tuple) else [optimize]
    name = items[0] if items and isinstance(items[0], str) else None
    # NumPy's second item is a limit on memory.
    if name in _SEARCHES and len(items) <= 2:
        return None
    try:
        groups = items[1:] if name == "einsum_path" else items
        path = tuple([tuple(map(operator.index, group)) for group in groups])
    except TypeError:
        raise InvalidTypeError(
            f"optimize must be True, False, one of {', '.join(_SEARCHES)}, or a path such as "
            f"[(0, 1), (0, 1)], not {excerpt(optimize)}",
            "optimize",
        ) from None
    _check_path(path, operands)
    return path


def _check_path(path: Path, tensors: int) -> None:
    for number, group in enumerate(path):
        if not group or len(set(group)) < len(group) or min(group) < 0 or max(group) >= tensors:
            raise InvalidPathError(
                f"step {number} of the path in optimize is {excerpt(group)}, "
                f"but must name different places from 0 to {tensors - 1}",
                "optimize",
            )
        tensors -= len(group) - 1
    if tensors > 1:
        raise InvalidPathError(f"the path in optimize leaves {tensors} tensors, not 1", "optimize")


def is_column_major(order: Any, operands: Sequence[Array]) -> bool:
    letter = "K" if order is None else order.upper() if isinstance(order, str) else None
    if letter not in ("C", "F", "A", "K"):
        raise InvalidValueError(f"order must be C, F, A or K, not {excerpt(order)}", "order")
    return letter == "F" or (letter == "A" and all(x.flags.f_contiguous for x in operands))


def check_out(out: Any) -> None:
    if not isinstance(out, np.ndarray):
        raise InvalidTypeError(f"out must be a NumPy array, not {type(out).__name__}", "out")
    if not out.flags.writeable:
        raise InvalidValueError("out is read-only", "out")
    check_number_type(out.dtype, "out", "out")


def check_out_shape(out: Array, shape: Shape) -> None:
    """As in NumPy, a label of size 1 is repeated to fill `out`."""
    if out.ndim != len(shape) or any(
        n not in (1, m) for n, m in zip(shape, out.shape, strict=True)
    ):
        raise InvalidValueError(f"out has the shape {out.shape}, and the result {shape}", "out")


def cast_operands(
    operands: list[Array], out: Array | None, dtype: Any, casting: Any
) -> list[Array]:
    """Operands that promote to `dtype`, or else to the type that they share with `out`."""
    if not isinstance(casting, str) or casting not in _CASTINGS:
        raise InvalidValueError(
            f"casting must be one of {', '.join(_CASTINGS)}, not {excerpt(casting)}", "casting"
        )
    natural = promoted([operand.dtype for operand in operands])
    if dtype is not None:
        wanted = _read_dtype(dtype)
    else:
        wanted = natural if out is None else np.result_type(natural, out.dtype)
    for number, operand in enumerate(operands):
        _check_cast(operand.dtype, wanted, casting, f"operand {number}", "casting")
    if out is not None:
        _check_cast(wanted, out.dtype, casting, "the result", "out")
    if wanted == natural:
        return operands
    if np.can_cast(natural, wanted):
        # The others are then widened a tile at a time.
        smallest = min(range(len(operands)), key=lambda number: operands[number].size)
        return [x.astype(wanted) if n == smallest else x for n, x in enumerate(operands)]
    return [operand.astype(wanted, copy=False) for operand in operands]


def _read_dtype(value: Any) -> DType:
    try:
        dtype: DType = np.dtype(value)
    except (TypeError, ValueError):
        raise InvalidTypeError(f"dtype {excerpt(value)} is not a NumPy type", "dtype") from None
    check_number_type(dtype, "the result", "dtype")
    return dtype.newbyteorder("=")


def _check_cast(source: DType, target: DType, casting: Any, what: str, field: str) -> None:
    if not np.can_cast(source, target, casting):
        raise InvalidTypeError(
            f"{what} cannot be cast from {source} to {target} with casting={casting!r}", field
        )
