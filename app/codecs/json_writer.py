"""Writing a tensor's data as JSON, in time and memory that follow the length of the text."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import orjson

from tensorserve.codecs.memory import Scratch
from tensorserve.kernels.arrays import FLOAT32, Array, DType, Shape, contiguous
from tensorserve.kernels.cancellation import check_cancelled

Allow = Callable[[int, int], object]

_SMALL_ELEMENTS = 2**10
"""The text of so few numbers is too short to be worth announcing."""
_PIECE_ELEMENTS = 2**15
_ELEMENTS_PER_ROW = 4
"""orjson takes time and memory for every row, so shorter ones are bracketed here."""
_LONGEST_NUMBER = 25
_LONGEST_CHARACTER = 6
_COPIES = 3
"""The data's text, and the document's with room to grow."""
_PIECE_COPIES = 5
_ROW_BYTES = 160
_NON_FINITE = (b'"NaN"', b'"Infinity"', b'"-Infinity"')


def _unlimited(text_bytes: int, memory_bytes: int) -> None:
    pass


def dumps(document: Any) -> bytes:
    return orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)


def write_data(array: Array, allow: Allow = _unlimited) -> Any:
    """What `dumps` writes as the array's nested data.

    `allow` may raise. It is told a length that the text will reach, and memory to add, before
    that is taken. The memory includes this data's share of what `dumps` takes.
    """
    if not array.size:
        return _empty(array.shape, allow)
    if array.dtype.kind in "cV":
        allow(0, 2 * array.nbytes)
        array = _as_real(array)
    if array.size <= _SMALL_ELEMENTS and not array.dtype.hasobject:
        text = _numbers(array) if array.ndim else _numbers(array.reshape(1))[1:-1]
        allow(len(text), _COPIES * len(text))
        return orjson.Fragment(text)
    allow(_least_bytes(array.shape), 0)
    pieces = _Pieces(allow)
    return pieces.of(array) if array.ndim else pieces.of(array.reshape(1))[0]


class _Pieces:
    """Writes a few rows at a time, so that a text that grows too long is refused early."""

    def __init__(self, allow: Allow) -> None:
        self._allow, self._written = allow, 0
        self._scratch = Scratch(lambda size: allow(0, size))

    def of(self, array: Array) -> list[Any]:
        rows = _PIECE_ELEMENTS // (array.size // len(array))
        if not rows:
            return [self.of(row) for row in array]
        return [self._rows(array[start : start + rows]) for start in range(0, len(array), rows)]

    def _rows(self, piece: Array) -> orjson.Fragment:
        """Without the brackets around them, which the list of all pieces supplies."""
        check_cancelled()
        if piece.dtype.hasobject:
            characters = sum(map(len, piece.ravel().tolist()))
            self._allow(self._written + characters, 0)
            lists = _ROW_BYTES * (piece.size + _arrays(piece.shape))
            # Python keeps the UTF-8 of a string beside it, once it has been asked for that.
            self._scratch.need(lists + (4 + _LONGEST_CHARACTER) * characters)
            text = dumps(piece.tolist())
        else:
            longest = _LONGEST_NUMBER + 2 * piece.ndim
            self._scratch.need(_PIECE_COPIES * longest * piece.size)
            if _arrays(piece.shape) * _ELEMENTS_PER_ROW > piece.size:
                text = _bracketed(_numbers(piece.reshape(-1)), piece.shape)
            else:
                text = _numbers(piece)
        self._written += len(text) - 2
        self._allow(self._written, _COPIES * len(text))
        return orjson.Fragment(text[1:-1])


def _least_bytes(shape: Shape) -> int:
    """The length of nested data of this shape if every element is one character."""
    innermost = math.prod(shape[: (*shape, 0).index(0)])
    return 2 * _arrays(shape) + math.prod(shape) + innermost - 1


def _arrays(shape: Shape) -> int:
    return sum(math.prod(shape[:axis]) for axis in range(len(shape)))


def _as_real(array: Array) -> Array:
    """Complex numbers as pairs, and bfloat16 as the float32 of the same value."""
    if array.dtype.kind != "c":
        return array.astype(FLOAT32)
    part: DType = np.finfo(array.dtype).dtype
    return contiguous(array)[..., None].view(part)


def _numbers(array: Array) -> bytes:
    text = dumps(contiguous(array))
    return _with_non_finite(text, array.reshape(-1)) if b"n" in text else text


def _with_non_finite(text: bytes, flat: Array) -> bytes:
    """orjson writes null for all three, in the order of the elements."""
    odd = flat.compress(~np.isfinite(flat))
    codes = (odd > 0).view(np.uint8) + 2 * (odd < 0).view(np.uint8)
    data = np.frombuffer(text, np.uint8).copy()
    data[(data == ord("n")).nonzero()[0]] = codes
    text = data.tobytes().translate(None, b"ul")
    for code, spelling in enumerate(_NON_FINITE):
        text = text.replace(bytes([code]), spelling)
    return text


def _bracketed(text: bytes, shape: Shape) -> bytes:
    """A flat array of numbers as a nested one."""
    # Where rows of several axes end together, the outermost counts.
    depths = {math.prod(shape[-depth:]): depth for depth in range(1, len(shape))}
    data = np.frombuffer(text, np.uint8).copy()
    commas = (data == ord(",")).nonzero()[0]
    # Control characters stand for the kinds of gap between rows.
    for code, size in enumerate(depths):
        data[commas[size - 1 :: size]] = code
    text = data.tobytes()
    for code, depth in enumerate(depths.values()):
        text = text.replace(bytes([code]), b"]" * depth + b"," + b"[" * depth)
    return b"".join([b"[" * (len(shape) - 1), text, b"]" * (len(shape) - 1)])


def _empty(shape: Shape, allow: Allow) -> orjson.Fragment:
    """An empty tensor's nested form can still be huge."""
    size = _least_bytes(shape)
    allow(size, _COPIES * size)
    text = b"[]"
    for length in reversed(shape[: shape.index(0)]):
        text = b"".join([b"[", (text + b",") * (length - 1), text, b"]"])
    return orjson.Fragment(text)
