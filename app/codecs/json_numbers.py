"""Reading a piece of JSON, arrays of scalars at any depth, as one flat NumPy array.

simdjson does the parsing. What it does not take for a number (NaN, true, an integer of over 64
bits) is first respelt, for the whole piece at once. None means that the piece has something else.
"""

import math
import threading
from typing import Any

import numpy as np
import simdjson

from tensorserve.kernels.arrays import Array

EXACT_INTEGERS = 2**53
"""From here on, a float may have been rounded from another integer."""

_BUFFERS = {"f": ("d", np.float64), "i": ("i", np.int64), "u": ("u", np.uint64)}
_NON_FINITE = {b"NaN": math.nan, b"-Infinity": -math.inf, b"Infinity": math.inf}
_LONG_INTEGER_DIGITS = 19
_KEPT_PARSER_BYTES = 2**20
_threads = threading.local()


def parse(text: bytes | memoryview, as_objects: Any = False) -> Any:
    """A parser keeps the memory of its largest text, so only small ones share it."""
    if len(text) > _KEPT_PARSER_BYTES:
        return simdjson.Parser().parse(text, as_objects)
    if not hasattr(_threads, "parser"):
        _threads.parser = simdjson.Parser()
    return _threads.parser.parse(text, as_objects)


def read_numbers(text: bytes | memoryview, kind: str) -> Array | None:
    """Plain numbers, as the 64-bit type of NumPy's kind `f`, `i` or `u`."""
    try:
        return flat_numbers(parse(text), kind)
    except (ValueError, RuntimeError):
        return None


def flat_numbers(parsed: Any, kind: str) -> Array | None:
    code, dtype = _BUFFERS[kind]
    try:
        return np.frombuffer(parsed.as_buffer(of_type=code), dtype)
    except (TypeError, ValueError, RuntimeError):
        return None


def read_floats(text: bytes) -> Array | None:
    """Numbers, and NaN and the infinities, bare or quoted."""
    if (values := read_numbers(text, "f")) is not None:
        return values
    if b"N" not in text and b"I" not in text:
        return read_numbers(_with_exponents(text), "f")
    data = np.frombuffer(text, np.uint8).copy()
    codes = np.zeros(len(data), np.uint8)
    for code, word in enumerate(_NON_FINITE, 1):
        if word[-1] in text:
            codes += _respell(data, word, b"0", quotable=b'"' in text) * np.uint8(code)
    values = read_numbers(data.data, "f")
    if values is None and (values := read_numbers(_with_exponents(data.data), "f")) is None:
        return None
    # Each element has one comma before it, but for the first, and perhaps then a code.
    found = codes.take(((data == ord(",")) | (codes != 0)).nonzero()[0])
    words = (found != 0).nonzero()[0]
    places = words - np.arange(len(words))
    if len(words) and places[-1] >= len(values):
        return None
    values[places] = np.array([0, *_NON_FINITE.values()]).take(found.take(words))
    return values


def read_integers(text: bytes, kind: str) -> Array | None:
    """Integers, which may be written as floats where that is exact."""
    if (integers := read_numbers(text, kind)) is not None:
        return integers
    floats = read_numbers(text, "f")
    return None if floats is None else exact_integers(floats)


def exact_integers(values: Array) -> Array | None:
    if values.dtype.kind != "f":
        return values
    if not (abs(values) < EXACT_INTEGERS).all():
        return None
    integers = values.astype(np.int64)
    return integers if (integers == values).all() else None


def booleans_as_digits(text: bytes) -> bytes:
    if b"r" not in text and b"l" not in text:
        return text
    data = np.frombuffer(text, np.uint8).copy()
    _respell(data, b"true", b"1")
    _respell(data, b"false", b"0")
    return data.tobytes()


def has_float(text: bytes) -> bool:
    """Whether a piece of numbers and booleans has one that is neither an integer nor a boolean."""
    if any(map(text.__contains__, b".ENI")):
        return True
    data = np.frombuffer(text, np.uint8)
    return b"e" in text and bool(((data[1:] == ord("e")) & _digits(data[:-1])).any())


def has_digit(text: bytes) -> bool:
    return bool(_digits(np.frombuffer(text, np.uint8)).any())


def _digits(data: Array) -> Array:
    return np.asarray(data - np.uint8(ord("0")) < 10)


def _respell(data: Array, word: bytes, digit: bytes, quotable: bool = False) -> Array:
    """Put a digit between spaces in the place of each `word`, and give 1 where one began.

    The spaces keep a word that touches another token invalid. A piece begins and ends with a
    bracket, so no word is at an edge.
    """
    starts = np.zeros(len(data), np.uint8)
    room = len(data) - len(word) - 1
    if room <= 0:
        return starts
    columns = [data[offset : offset + room] for offset in range(len(word) + 2)]
    found = columns[1] == word[0]
    for column, letter in zip(columns[2:], word[1:], strict=False):
        found &= column == letter
    if not found.any():
        return starts
    starts[1 : 1 + room] = ones = found.view(np.uint8)
    if quotable:
        quoted = found & (columns[0] == ord('"')) & (columns[-1] == ord('"'))
        for column in (columns[0], columns[-1]):
            column ^= quoted.view(np.uint8) * np.uint8(ord('"') ^ ord(" "))
    for column, old, new in zip(columns[1:], word, digit.center(len(word)), strict=False):
        column ^= ones * np.uint8(old ^ new)
    return starts


def _with_exponents(text: bytes | memoryview) -> memoryview:
    """Add `e0` to long integers, which is how JavaScript writes floats up to 1e21."""
    data = np.frombuffer(text, np.uint8)
    long = _digits(data)
    for shift in (1, 2, 4, 8, _LONG_INTEGER_DIGITS - 16):
        long = long[:-shift] & long[shift:]
    edges = np.diff(long, prepend=False, append=False).nonzero()[0]
    starts, ends = edges[::2], edges[1::2] + _LONG_INTEGER_DIGITS - 1
    before = data[starts - 1 - (data[starts - 1] == ord("-"))]
    ends = ends[~np.isin(before, list(b".eE+")) & ~np.isin(data[ends], list(b".eE"))]
    return np.insert(data, ends.repeat(2), np.tile(np.frombuffer(b"e0", np.uint8), len(ends))).data
