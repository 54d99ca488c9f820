"""Tensors in JSON: finite values exactly, and the others as "NaN", "Infinity" and "-Infinity"."""

import itertools
import math
from typing import Any

import numpy as np
import orjson

from tensorserve.codecs.json_document import Numbers, plain
from tensorserve.kernels.arrays import FLOAT64, MAX_RANK, Array, DType, Shape, contiguous
from tensorserve.kernels.errors import InvalidTypeError, InvalidValueError, excerpt

_NON_FINITE = {"NaN", "Infinity", "-Infinity"}
_SPELLINGS = np.array([b'"NaN"', b'"Infinity"', b'"-Infinity"'], object)


def read_data(data: Any, dtype: DType | None, shape: Shape | None, name: str) -> Array:
    """Flat or nested data. Without a dtype it is typed as NumPy would type it."""
    array = _read_quickly(data, dtype) if isinstance(data, Numbers) else None
    if array is None:
        array = _read_plainly(data.as_list() if isinstance(data, Numbers) else data, dtype, name)
    if dtype is not None and array.dtype != dtype:
        array = _narrow(array, dtype, name)
    if shape is None:
        return array
    # Nested data cannot show the axes after an empty one.
    nested_alike = array.shape == (shape if array.size else shape[: array.ndim])
    if array.size != math.prod(shape) or not (array.ndim <= 1 or nested_alike):
        raise InvalidValueError(
            f"{name} has the shape {list(shape)}, but its data has the shape {list(array.shape)}",
            name,
        )
    return array.reshape(shape)


def _read_quickly(data: Numbers, dtype: DType | None) -> Array | None:
    if dtype is not None:
        kind = {"f": "d", "i": "i", "u": "u"}.get(dtype.kind)
        return data.read(kind) if kind else None
    if (integers := data.read("i")) is not None:
        return integers
    floats = data.read("d")
    # Values this large may be integers that a float would round.
    return floats if floats is not None and floats.max() < 2**63 else None


def _flatten(data: Any, name: str) -> tuple[list[Any], Shape, set[type]]:
    level, shape = (data, [len(data)]) if type(data) is list else ([data], [])
    while {list, Numbers} & (types := set(map(type, level))):
        level = plain(level) if Numbers in types else level
        if types - {list, Numbers} or len(lengths := set(map(len, level))) > 1:
            raise InvalidValueError(f"{name} is ragged: its rows differ in length or depth", name)
        shape.append(lengths.pop())
        level = list(itertools.chain.from_iterable(level))
    if len(shape) > MAX_RANK:
        raise InvalidValueError(f"{name} has more than {MAX_RANK} axes", name)
    return level, tuple(shape), types


def _read_plainly(data: Any, dtype: DType | None, name: str) -> Array:
    values, shape, types = _flatten(data, name)
    kind = _natural_kind(types) if dtype is None else dtype.kind
    if kind == "O":
        if types - {str}:
            raise InvalidTypeError(f"{name} must hold strings", name)
        return np.array(values, object).reshape(shape)

    numbers = {int, float, bool} if kind == "b" or dtype is None else {int, float}
    for value in values if types - numbers else ():
        if type(value) in numbers or (kind == "f" and type(value) is str and value in _NON_FINITE):
            continue
        shown = "an object" if isinstance(value, dict) else excerpt(value, 30)
        raise InvalidTypeError(f"{name} holds {shown}, which is not {dtype or 'a number'}", name)
    try:
        wide = _floats(values, types) if kind == "f" else _integers(values, types)
    except OverflowError:
        raise _does_not_fit(dtype, name) from None
    return (wide.astype(bool) if types == {bool} else wide).reshape(shape)


def _natural_kind(types: set[type]) -> str:
    if types == {bool}:
        return "b"
    return "i" if int in types and types <= {int, bool} else "f"


def _floats(values: list[Any], types: set[type]) -> Array:
    # The parser reads a number such as 1e999 as infinity. A finite sum rules that out quickly.
    suspect = str in types or not math.isfinite(sum(values))
    if suspect and (math.inf in values or -math.inf in values):
        raise OverflowError
    return np.array(list(map(float, values)) if str in types else values, FLOAT64)


def _integers(values: list[Any], types: set[type]) -> Array:
    for value in values if float in types else ():
        # Beyond 2**53 a float may already have been rounded.
        if type(value) is float and not (value.is_integer() and abs(value) <= 2**53):
            raise OverflowError
    return np.array(values, np.uint64 if max(values, default=0) >= 2**63 else np.int64)


def _narrow(wide: Array, dtype: DType, name: str) -> Array:
    if dtype.kind == "f":
        try:
            with np.errstate(over="raise"):
                return wide.astype(dtype)
        except FloatingPointError:
            raise _does_not_fit(dtype, name) from None
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if wide.size and not low <= int(wide.min()) <= int(wide.max()) <= high:
        raise _does_not_fit(dtype, name)
    return wide.astype(dtype)


def _does_not_fit(dtype: DType | None, name: str) -> InvalidValueError:
    return InvalidValueError(
        f"{name} holds a value that {dtype or 'a 64-bit number'} cannot hold", name
    )


def write_data(array: Array) -> Any:
    """What `dumps` writes as the array's nested data."""
    if array.dtype.kind == "O" or not array.size:
        return array.tolist()
    text = dumps(contiguous(array) if array.ndim else array.reshape(1))
    if b"n" in text:
        # orjson writes null for all three, in the order of the elements.
        odd = array[~np.isfinite(array)]
        pieces = zip(
            text.split(b"null"), [*_SPELLINGS[(odd > 0) + 2 * (odd < 0)], b""], strict=True
        )
        text = b"".join(itertools.chain.from_iterable(pieces))
    return orjson.Fragment(text if array.ndim else text[1:-1])


def dumps(document: Any) -> bytes:
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
