"""Parsing JSON so that its large arrays of numbers never become Python objects.

simdjson parses an ordinary document of modest size at once. Any other goes to `json_long`.
"""

import math
from typing import Any

import numpy as np
import simdjson

from tensorserve.codecs import json_numbers
from tensorserve.codecs.json_long import LongArray, LongDocument, loads
from tensorserve.codecs.memory import Reserve, unlimited
from tensorserve.errors import UnreadableError
from tensorserve.kernels.arrays import MAX_RANK, Array

_SHORT_BYTES = 2048
"""Up to here, making Python objects is quicker than avoiding them."""
_MODEST_BYTES = 2**20
_FEW = 8
"""Lists this short, such as shapes and parameters, are simply converted."""
_LONG_LIST = 4096
_FEW_KEYS = 64
_BYTES_PER_STEP = 64
"""A modest document gets a step of Python, such as a visit to a row, for this much text."""
_OBJECTS_PER_STEP = 4
_OBJECT_BYTES_PER_BYTE = 64
_PARSER_BYTES_PER_BYTE = 32


class ParsedArray:
    """A regular nest of JSON arrays of finite numbers."""

    def __init__(self, source: Any, values: Array, reserve: Reserve) -> None:
        self._source, self._reserve = source, reserve
        self.values, self.shape = values, values.shape

    def rows(self) -> list[Any]:
        if len(self.shape) == 1:
            return self.as_list()
        self._reserve(2 * self.values.nbytes)
        # Among rows of floats, a row of integers stays one.
        return [_parsed(row, self.shape[1:], self._reserve) for row in self._source]

    def as_list(self) -> list[Any]:
        self._reserve(_OBJECT_BYTES_PER_BYTE * self.values.size * len(self.shape))
        return list(self._source.as_list())

    def as_integers(self) -> Array | None:
        return self.values if self.values.dtype.kind == "i" else None


Numbers = ParsedArray | LongArray
"""What stands in a document for a long regular array. `json_tensors.read_data` reads it."""


def plain(value: Any) -> Any:
    """A parsed value as lists and dicts, except that a long list of integers is an array."""
    if isinstance(value, list):
        return [item if type(item) is int else plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if not isinstance(value, Numbers):
        return value
    long = len(value.shape) == 1 and value.shape[0] > _LONG_LIST
    integers = value.as_integers() if long else None
    return value.as_list() if integers is None else integers


def parse_object(
    content: bytes | memoryview, max_nesting: int, reserve: Reserve = unlimited
) -> dict[str, Any]:
    """Bare NaN and Infinity come back as the strings that stand for them.

    `reserve` hears of all the memory that this takes, and that reading its `Numbers` takes later.
    """
    size, document = len(content), None
    if size <= _SHORT_BYTES:
        reserve(_OBJECT_BYTES_PER_BYTE * size)
        document = _parse_short(bytes(content), max_nesting)
    elif size <= _MODEST_BYTES:
        reserve(_PARSER_BYTES_PER_BYTE * size)
        document = _parse_modest(content, max_nesting, reserve)
    if document is None:
        document = LongDocument(content, reserve).parse_whole(max_nesting)
    if not isinstance(document, dict):
        raise UnreadableError("the body must be one JSON object")
    return document


class _UnusualError(Exception):
    """The document needs the general way of parsing."""


def _parse_short(text: bytes, max_nesting: int) -> Any:
    """None if it has enough brackets to be too deep."""
    if text.count(b"[") + text.count(b"{") > max_nesting:
        return None
    try:
        return json_numbers.parse(text, True)
    except (ValueError, RuntimeError):
        return loads(text)


def _parse_modest(content: bytes | memoryview, max_nesting: int, reserve: Reserve) -> Any:
    """None for what simdjson refuses or would hide: bare NaN, huge integers and ragged arrays."""
    # In ASCII, [ and { differ in one bit.
    containers = np.count_nonzero(np.frombuffer(content, np.uint8) | 0x20 == ord("{"))
    reader = _Reader(max_nesting, _SHORT_BYTES // 8 + len(content) // _BYTES_PER_STEP, reserve)
    if containers > reader.steps:
        return None
    try:
        parsed = json_numbers.parse(content)
    except (ValueError, RuntimeError):
        return None
    try:
        document = reader.convert(parsed, 0)
    except _UnusualError:
        return None
    # simdjson flattens an array hidden among numbers, as in [1, [2]]. Counting finds it.
    return document if reader.containers == containers else None


def _parsed(source: Any, shape: tuple[int, ...], reserve: Reserve) -> ParsedArray | None:
    """None unless it holds nothing but numbers."""
    first = source.at_pointer("/0" * len(shape))
    # A reading that fails takes as long as a thousand numbers.
    values = json_numbers.flat_numbers(source, "i") if type(first) is int else None
    if values is None and type(first) in (int, float):
        values = json_numbers.flat_numbers(source, "f")
    if values is None or values.size != math.prod(shape):
        return None
    return ParsedArray(source, values.reshape(shape), reserve)


class _Reader:
    def __init__(self, max_nesting: int, steps: int, reserve: Reserve) -> None:
        self.max_nesting, self.steps, self.reserve = max_nesting, steps, reserve
        self.containers = 0

    def convert(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is not simdjson.Object and kind is not simdjson.Array:
            return value
        if depth >= self.max_nesting:
            raise _UnusualError
        if kind is simdjson.Object:
            # pysimdjson finds a value by scanning for its key, and so finds the first of two.
            self._spend(len(value))
            keys = list(value)
            if len(keys) > _FEW_KEYS or len(set(keys)) < len(keys):
                raise _UnusualError
            self.containers += 1
            return {key: self.convert(value[key], depth + 1) for key in keys}

        shape, first = [], value
        while type(first) is simdjson.Array and len(first):
            shape.append(len(first))
            first = first[0]
        if depth + len(shape) > self.max_nesting or len(shape) > MAX_RANK:
            raise _UnusualError
        if math.prod(shape) > _FEW and type(first) not in (simdjson.Object, simdjson.Array):
            if arrays := _count_regular(value, shape):
                self.containers += arrays
                return _parsed(value, tuple(shape), self.reserve) or self._listed(value, shape)
            # Its rows may be looked at again.
            self._spend(math.prod(shape[:-1]))
        self._spend(len(value))
        self.containers += 1
        return [self.convert(item, depth + 1) for item in value]

    def _listed(self, array: Any, shape: list[int]) -> Any:
        self._spend(math.prod(shape) // _OBJECTS_PER_STEP)
        return array.as_list()

    def _spend(self, steps: int) -> None:
        self.steps -= steps
        if self.steps < 0:
            raise _UnusualError


def _count_regular(array: Any, shape: list[int]) -> int:
    """How many arrays make up this one, or 0 unless all rows have the lengths in `shape`."""
    if len(shape) == 1:
        return 1
    total = 1
    for row in array:
        if type(row) is not simdjson.Array or len(row) != shape[1]:
            return 0
        inner = _count_regular(row, shape[1:]) if len(shape) > 2 else 1
        if not inner:
            return 0
        total += inner
    return total
