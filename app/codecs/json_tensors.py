"""Tensors in JSON: finite values exactly, and the others as "NaN", "Infinity" and "-Infinity".

A complex number is [real, imaginary].
"""

import itertools
import math
import struct
from typing import Any

import numpy as np

from tensorserve.codecs import json_numbers
from tensorserve.codecs.json_document import ParsedArray
from tensorserve.codecs.json_long import LongArray, Piece
from tensorserve.codecs.json_outline import flattened
from tensorserve.codecs.memory import STRING_BYTES
from tensorserve.kernels.arrays import FLOAT64, MAX_RANK, Array, DType, Shape
from tensorserve.kernels.errors import InvalidTypeError, InvalidValueError, excerpt

_NON_FINITE = {"NaN", "Infinity", "-Infinity"}
_NESTED = {list, LongArray, ParsedArray}


class _DoesNotFitError(InvalidValueError):
    def __init__(self, dtype: DType | None, name: str) -> None:
        super().__init__(
            f"{name} holds a value that {dtype or 'a 64-bit number'} cannot hold", name
        )


def read_data(data: Any, dtype: DType | None, shape: Shape | None, name: str) -> Array:
    """Flat or nested data. Without a dtype it is typed as NumPy would type it."""
    if dtype is not None and dtype.kind == "c":
        array = _read_complex(data, dtype, name)
    elif isinstance(data, ParsedArray):
        array = _read_parsed(data, dtype, name)
    elif isinstance(data, LongArray):
        array = _read_long(data, dtype, name)
    else:
        array = _read_plainly(*_flatten(data, name), dtype, name)
    if shape is None or array.shape == shape:
        return array
    # Nested data cannot show the axes after an empty one.
    fits = array.ndim <= 1 or (not array.size and array.shape == shape[: array.ndim])
    if not fits or array.size != math.prod(shape):
        raise InvalidValueError(
            f"{name} has the shape {list(shape)}, but its data has the shape {list(array.shape)}",
            name,
        )
    return array.reshape(shape)


def _read_complex(data: Any, dtype: DType, name: str) -> Array:
    parts = read_data(data, np.finfo(dtype).dtype, None, name)
    if not parts.size:
        return parts.astype(dtype)
    if parts.shape[-1:] != (2,):
        raise InvalidValueError(f"each element of {name} must be [real, imaginary]", name)
    return parts.view(dtype)[..., 0]


def _read_parsed(data: ParsedArray, dtype: DType | None, name: str) -> Array:
    values = data.values
    if dtype is None:
        # Floats this large may have been rounded from integers.
        if values.dtype.kind == "i" or values.max() < 2**63:
            return values
    elif _kind(dtype) == "f":
        return _narrow(values.astype(FLOAT64, copy=False), dtype, name, dtype)
    elif not dtype.hasobject and (integers := json_numbers.exact_integers(values)) is not None:
        return _narrow(integers, dtype, name, dtype)
    return _read_plainly(*_flatten(data.as_list(), name), dtype, name)


def _read_long(data: LongArray, dtype: DType | None, name: str) -> Array:
    if len(data.shape) > MAX_RANK:
        raise _too_many_axes(name)
    if dtype is not None:
        return _read_pieces(data, dtype, False, name)
    if any(json_numbers.has_float(piece.text) for piece in data.pieces()):
        return _read_pieces(data, FLOAT64, True, name)
    if not any(json_numbers.has_digit(piece.text) for piece in data.pieces()):
        array = _read_pieces(data, np.dtype(bool), True, name)
        return array if array.size else array.astype(FLOAT64)
    try:
        return _read_pieces(data, np.dtype(np.int64), True, name)
    except _DoesNotFitError:
        pass
    return _read_pieces(data, np.dtype(np.uint64), True, name)


def _read_pieces(data: LongArray, dtype: DType, inferred: bool, name: str) -> Array:
    size = math.prod(data.shape)
    data.reserve(
        size * STRING_BYTES + 4 * data.text_bytes if dtype.hasobject else size * dtype.itemsize
    )
    array, start, filled = np.empty(size, dtype), 0, 0
    for piece in data.pieces():
        values = _read_piece(piece, dtype, inferred)
        if values is None:
            # Nearly always a mistake, which this finds and names.
            elements, types = _elements(data.parse(piece), len(data.shape))
            values = _read_plainly(elements, (-1,), types, None if inferred else dtype, name)
        # Either all the innermost arrays are empty, or none is.
        filled += len(values)
        if filled not in (0, start + piece.size) or (not filled and data.shape[-1] > 1):
            raise _ragged(name)
        if filled:
            array[start:filled] = _narrow(values, dtype, name, None if inferred else dtype)
        start += piece.size
    return array.reshape(data.shape) if filled else np.empty((*data.shape[:-1], 0), dtype)


def _read_piece(piece: Piece, dtype: DType, inferred: bool) -> Array | None:
    if dtype.hasobject:
        return _read_strings(piece)
    kind = _kind(dtype)
    text = json_numbers.booleans_as_digits(piece.text) if inferred or kind == "b" else piece.text
    if kind == "f":
        return json_numbers.read_floats(text)
    return json_numbers.read_integers(text, "u" if kind == "u" else "i")


def _read_strings(piece: Piece) -> Array | None:
    flat, count = flattened(piece.text)
    if not count:
        nothing = json_numbers.read_numbers(piece.text, "i")
        return None if nothing is None or len(nothing) else nothing.astype(object)
    try:
        json_numbers.parse(piece.text)
        strings = json_numbers.parse(flat, True)
    except (ValueError, RuntimeError):
        return None
    return np.fromiter(strings, object, count) if count == len(strings) else None


def _elements(nested: list[Any], rank: int) -> tuple[list[Any], set[type]]:
    for _ in range(rank - 1):
        nested = list(itertools.chain.from_iterable(nested))
    return nested, set(map(type, nested))


def _kind(dtype: DType) -> str:
    """NumPy files bfloat16 under raw bytes."""
    return "f" if dtype.kind == "V" else dtype.kind


def _flatten(data: Any, name: str) -> tuple[list[Any], Shape, set[type]]:
    level, shape = (data, [len(data)]) if type(data) is list else ([data], [])
    while _NESTED & (types := set(map(type, level))):
        # Had a long row been like its neighbours, they would have come as one array.
        if types != {list} or len(lengths := set(map(len, level))) > 1:
            raise _ragged(name)
        shape.append(lengths.pop())
        level = list(itertools.chain.from_iterable(level))
    if len(shape) > MAX_RANK:
        raise _too_many_axes(name)
    return level, tuple(shape), types


def _read_plainly(
    values: list[Any], shape: Shape, types: set[type], dtype: DType | None, name: str
) -> Array:
    kind = _natural_kind(types) if dtype is None else _kind(dtype)
    if kind == "O":
        return _strings(values, types, name).reshape(shape)

    numbers = {int, float, bool} if kind == "b" or dtype is None else {int, float}
    for value in values if types - numbers else ():
        if type(value) in numbers or (kind == "f" and type(value) is str and value in _NON_FINITE):
            continue
        shown = "an object" if isinstance(value, dict) else excerpt(value, 30)
        raise InvalidTypeError(f"{name} holds {shown}, which is not {dtype or 'a number'}", name)
    try:
        wide = _floats(values, types, dtype) if kind == "f" else _integers(values, types)
    except (OverflowError, struct.error):
        raise _DoesNotFitError(dtype, name) from None
    if dtype is None:
        return (wide.astype(bool) if types == {bool} else wide).reshape(shape)
    return _narrow(wide, dtype, name, dtype).reshape(shape)


def _natural_kind(types: set[type]) -> str:
    if types == {bool}:
        return "b"
    return "i" if int in types and types <= {int, bool} else "f"


def _strings(values: list[Any], types: set[type], name: str) -> Array:
    if types - {str}:
        raise InvalidTypeError(f"{name} must hold strings", name)
    try:
        "".join(values).encode()
    except UnicodeEncodeError:
        raise InvalidValueError(f"{name} holds half of a surrogate pair", name) from None
    return np.array(values, object)


def _floats(values: list[Any], types: set[type], dtype: DType | None) -> Array:
    # The parser reads a number such as 1e999 as infinity. A finite sum rules that out quickly.
    suspect = str in types or not math.isfinite(sum(values, 0.0))
    if suspect and (math.inf in values or -math.inf in values):
        raise OverflowError
    if dtype is None or dtype.kind != "f":
        dtype = FLOAT64
    # This rounds and checks the range in a third of NumPy's time.
    packed = struct.pack(
        f"<{len(values)}{dtype.char}", *(map(float, values) if str in types else values)
    )
    return np.frombuffer(packed, dtype)


def _integers(values: list[Any], types: set[type]) -> Array:
    if float in types:
        for value in values:
            if type(value) is float and not (
                value.is_integer() and abs(value) < json_numbers.EXACT_INTEGERS
            ):
                raise OverflowError
        values = list(map(int, values))
    return np.array(values, np.uint64 if max(values, default=0) >= 2**63 else np.int64)


def _narrow(wide: Array, dtype: DType, name: str, stated: DType | None) -> Array:
    if wide.dtype == dtype:
        return wide
    if _kind(dtype) == "f":
        try:
            with np.errstate(over="raise"):
                narrow = wide.astype(dtype)
        except FloatingPointError:
            raise _DoesNotFitError(stated, name) from None
        # Rounding to bfloat16 sets no flag.
        if dtype.kind == "V" and (np.isinf(narrow) != np.isinf(wide)).any():
            raise _DoesNotFitError(stated, name)
        return narrow
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if wide.size and not low <= int(wide.min()) <= int(wide.max()) <= high:
        raise _DoesNotFitError(stated, name)
    return wide.astype(dtype)


def _ragged(name: str) -> InvalidValueError:
    return InvalidValueError(f"{name} is ragged: its rows differ in length or depth", name)


def _too_many_axes(name: str) -> InvalidValueError:
    return InvalidValueError(f"{name} has more than {MAX_RANK} axes", name)
