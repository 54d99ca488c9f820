"""Writing a tensor's data as JSON, in time and memory that follow the length of the text."""

import io
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import orjson

from tensorserve.kernels.arrays import FLOAT32, Array, DType, Shape, contiguous
from tensorserve.kernels.cancellation import check_cancelled

Allow = Callable[[int, int], object]

_SMALL_ELEMENTS = 256
_FEW_ELEMENTS = 2**12
_PIECE_ELEMENTS = 2**15
_WHOLE_ELEMENTS = 2**21
_ELEMENTS_PER_ROW = 16
"""orjson takes time and memory for every row, so shorter ones are bracketed here."""
_LONGEST_NUMBER = 25
_COPIES = 3
"""The data's text, with room to grow, and the document's."""
_PIECE_COPIES = 6
_ROW_BYTES = 160
_BYTES_PER_STRING = 48
_BYTES_PER_CHARACTER = 36
"""An escape is six characters long, and the text is copied as it is put together."""
_NON_FINITE = (b'"NaN"', b'"Infinity"', b'"-Infinity"')


def _unlimited(text_bytes: int, memory_bytes: int) -> None:
    pass


def dumps(document: Any) -> bytes:
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)


def least_json_bytes(shape: Shape) -> int:
    """The length of nested data of this shape if every element is one character."""
    innermost = math.prod(shape[: (*shape, 0).index(0)])
    return 2 * _arrays(shape) + math.prod(shape) + innermost - 1


def _arrays(shape: Shape) -> int:
    return sum(math.prod(shape[:axis]) for axis in range(len(shape)))


def write_data(array: Array, allow: Allow = _unlimited) -> Any:
    """What `dumps` writes as the array's nested data.

    `allow` may raise. It is told a length that the text will reach, and memory to add, before
    that is taken. The memory includes this data's share of what `dumps` takes.
    """
    if not array.size:
        return _empty(array.shape, allow)
    if array.dtype.kind in "cVO":
        if array.dtype.hasobject:
            return _in_pieces(array, _string_elements, allow)
        allow(0, 2 * array.nbytes)
        array = _as_real(array)
    if array.size <= _SMALL_ELEMENTS:
        text = _text(contiguous(array) if array.ndim else array.reshape(1))
        allow(len(text), _COPIES * len(text))
        return orjson.Fragment(text if array.ndim else text[1:-1])

    in_order = array.flags.c_contiguous and array.flags.aligned
    allow(least_json_bytes(array.shape), 0 if in_order else array.nbytes)
    array, longest = contiguous(array), _LONGEST_NUMBER + 2 * array.ndim
    long_rows = _arrays(array.shape) * _ELEMENTS_PER_ROW <= max(array.size, _FEW_ELEMENTS)
    if long_rows and array.size <= _WHOLE_ELEMENTS and np.isfinite(array).all():
        allow(0, longest * array.size + _ROW_BYTES * _arrays(array.shape))
        text = dumps(array)
        allow(len(text), (_COPIES - 1) * len(text))
        return orjson.Fragment(text)
    allow(0, _PIECE_COPIES * longest * min(array.size, _PIECE_ELEMENTS))
    return _in_pieces(array, _number_elements, allow)


def _in_pieces(array: Array, elements: Callable[[Array, Allow], Array], allow: Allow) -> Any:
    """`elements` gives the text of a flat array's elements, with a NUL after each."""
    file, flat = io.BytesIO(), array.reshape(-1)
    file.write(b"[" * array.ndim)
    for start in range(0, array.size, _PIECE_ELEMENTS):
        check_cancelled()
        text = _bracketed(
            elements(flat[start : start + _PIECE_ELEMENTS], allow), start, array.shape
        )
        allow(file.tell() + len(text) - array.ndim, _COPIES * len(text))
        file.write(text)
    # The last element too is followed by what would open another.
    file.seek(-max(1, array.ndim), io.SEEK_END)
    file.write(b"]" if array.ndim else b"")
    file.truncate()
    return orjson.Fragment(file.getvalue())


def _number_elements(flat: Array, allow: Allow) -> Array:
    data = np.frombuffer(_text(flat), np.uint8)[1:].copy()
    data *= data != ord(",")
    data[-1] = 0
    return data


def _string_elements(flat: Array, allow: Allow) -> Array:
    strings = flat.tolist()
    characters = sum(map(len, strings))
    allow(characters, _BYTES_PER_STRING * len(strings) + _BYTES_PER_CHARACTER * characters)
    # A comma may be inside a string, but a line break cannot.
    lines = orjson.dumps(strings, option=orjson.OPT_INDENT_2)[4:-2]
    return np.frombuffer(bytearray(lines.replace(b",\n  ", b"\0") + b"\0"), np.uint8)


def _as_real(array: Array) -> Array:
    """Complex numbers as pairs, and bfloat16 as the float32 of the same value."""
    if array.dtype.kind != "c":
        return array.astype(FLOAT32)
    part: DType = np.finfo(array.dtype).dtype
    return contiguous(array)[..., None].view(part)


def _text(array: Array) -> bytes:
    text = dumps(array)
    if b"n" not in text:
        return text
    # orjson writes null for all three, in the order of the elements.
    flat = array.reshape(-1)
    odd = flat.compress(~np.isfinite(flat))
    codes = (odd > 0).view(np.uint8) + 2 * (odd < 0).view(np.uint8)
    data = np.frombuffer(text, np.uint8).copy()
    data[(data == ord("n")).nonzero()[0]] = codes
    text = data.tobytes().translate(None, b"ul")
    for code, spelling in enumerate(_NON_FINITE):
        text = text.replace(bytes([code]), spelling)
    return text


def _bracketed(data: Array, start: int, shape: Shape) -> bytes:
    """Put after each element what follows it, if they are `shape`'s from `start` on."""
    # Where rows of several axes end together, the outermost counts.
    depths = {1: 0} | {math.prod(shape[-depth:]): depth for depth in range(1, len(shape))}
    if len(depths) > 1:
        ends = (data == 0).nonzero()[0]
        # JSON never has these control characters as they are.
        for code, size in enumerate(depths):
            data[ends[(-start - 1) % size :: size]] = code
    text = data.tobytes()
    for code, depth in enumerate(depths.values()):
        text = text.replace(bytes([code]), b"]" * depth + b"," + b"[" * depth)
    return text


def _empty(shape: Shape, allow: Allow) -> orjson.Fragment:
    """An empty tensor's nested form can still be huge."""
    size = least_json_bytes(shape)
    allow(size, _COPIES * size)
    text = b"[]"
    for length in reversed(shape[: shape.index(0)]):
        text = b"".join([b"[", (text + b",") * (length - 1), text, b"]"])
    return orjson.Fragment(text)
