"""Parsing JSON so that its large arrays of numbers never become Python objects."""

import json
import math
import threading
from functools import cache
from typing import Any

import numpy as np
import simdjson

from tensorserve.errors import UnreadableError
from tensorserve.kernels.arrays import Array, Shape
from tensorserve.kernels.errors import LimitError

_SHORT_BYTES = 2048
"""Up to here, making Python objects is quicker than avoiding them."""
_FEW = 8
"""Lists this short, such as shapes and parameters, are simply converted."""
_BUFFER_TYPES = {"d": np.float64, "i": np.int64, "u": np.uint64}
_shared_parser = cache(simdjson.Parser)
"""A new parser spends over a third of its time on being given fresh memory."""
_parsing = threading.Lock()


class Numbers:
    """A regular nest of JSON arrays of scalars, usually numbers, still in the parser's form."""

    def __init__(self, source: Any, shape: Shape) -> None:
        self._source, self.shape = source, shape

    def read(self, kind: str) -> Array | None:
        """All elements as one of `_BUFFER_TYPES`, or None if one is something else."""
        try:
            flat = np.frombuffer(self._source.as_buffer(of_type=kind), _BUFFER_TYPES[kind])
        except (TypeError, ValueError, RuntimeError):
            return None
        # simdjson's count of an array's elements stops at 2**24 - 1.
        return flat.reshape(self.shape) if flat.size == math.prod(self.shape) else None

    def rows(self) -> list[Any]:
        if len(self.shape) == 1:
            return self.as_list()
        return [Numbers(row, self.shape[1:]) for row in self._source]

    def as_list(self) -> list[Any]:
        return list(self._source.as_list())


def plain(value: Any) -> Any:
    """A parsed value as ordinary lists and dicts."""
    if isinstance(value, Numbers):
        return value.as_list()
    if isinstance(value, list):
        return [item if type(item) is int else plain(item) for item in value]
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value


def parse_object(content: bytes | memoryview, max_nesting: int) -> dict[str, Any]:
    """Bare NaN and Infinity come back as the strings that stand for them."""
    reader = _Reader(max_nesting)
    document = _parse_quickly(content, reader)
    if document is None:
        document = _parse_plainly(bytes(content), reader)
    if not isinstance(document, dict):
        raise UnreadableError("the body must be one JSON object")
    return document


def release_parser() -> None:
    """Give back the memory that the largest recent document took to parse."""
    _shared_parser.cache_clear()


def _parse_with_simdjson(content: bytes | memoryview, as_objects: Any) -> Any:
    try:
        # A garbage collection in mid-parse can run Python, and so let another thread in.
        with _parsing:
            return _shared_parser().parse(content, as_objects)
    except RuntimeError:
        # It refuses while another request still reads its last document.
        return simdjson.Parser().parse(content, as_objects)


def _parse_quickly(content: bytes | memoryview, reader: "_Reader") -> Any:
    """None for what simdjson refuses or would hide: bare NaN, huge integers and ragged arrays."""
    try:
        if len(content) <= _SHORT_BYTES and _is_simple(short := bytes(content), reader.max_nesting):
            return _parse_with_simdjson(short, True)
        document = reader.convert(_parse_with_simdjson(content, False), 0)
    except LimitError:
        raise
    except (ValueError, RuntimeError):
        return None
    # simdjson flattens an array hidden among numbers, as in [1, [2]]. Counting finds it.
    return document if reader.arrays == _count_brackets(content) else None


def _is_simple(content: bytes, max_nesting: int) -> bool:
    """Too few brackets to be too deep, and no escape that could put a NUL in a key."""
    return content.count(b"[") + content.count(b"{") <= max_nesting and b"\\u0000" not in content


def _count_brackets(content: bytes | memoryview) -> int:
    data, block = np.frombuffer(content, np.uint8), 2**18
    return sum(
        int(np.count_nonzero(data[i : i + block] == ord("["))) for i in range(0, len(data), block)
    )


def _parse_plainly(content: bytes, reader: "_Reader") -> Any:
    try:
        document = json.loads(content, parse_constant=str)
    except RecursionError:
        raise reader.too_deep() from None
    except ValueError as error:
        raise UnreadableError(
            f"the body is not valid JSON ({error}); other formats need their Content-Type"
        ) from None
    if _is_simple(content, reader.max_nesting):
        return document
    level = [document]
    for _ in range(reader.max_nesting + 1):
        children = (
            each.values() if type(each) is dict else each
            for each in level
            if type(each) in (dict, list)
        )
        level = [
            child for items in children if {dict, list} & set(map(type, items)) for child in items
        ]
        if not level:
            return document
    raise reader.too_deep()


class _Reader:
    def __init__(self, max_nesting: int) -> None:
        self.max_nesting = max_nesting
        self.arrays = 0

    def too_deep(self) -> LimitError:
        return LimitError(
            "the JSON's nesting", self.max_nesting + 1, "max_nesting", self.max_nesting
        )

    def convert(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is not simdjson.Object and kind is not simdjson.Array:
            return value
        if depth >= self.max_nesting:
            raise self.too_deep()
        if kind is simdjson.Object:
            # pysimdjson finds a value by scanning for its key as a C string. Many keys, repeated
            # ones or one with a NUL in it therefore go the plain way.
            keys = list(value)
            if len(keys) > 1024 or len(set(keys)) < len(keys) or "\0" in "".join(keys):
                raise ValueError
            return {key: self.convert(value[key], depth + 1) for key in keys}

        shape, first = [], value
        while type(first) is simdjson.Array and len(first):
            shape.append(len(first))
            first = first[0]
        if depth + len(shape) > self.max_nesting:
            raise self.too_deep()
        if math.prod(shape) > _FEW and type(first) not in (simdjson.Object, simdjson.Array):
            arrays = _count_regular(value, shape)
            if arrays:
                self.arrays += arrays
                return Numbers(value, tuple(shape))
        self.arrays += 1
        return [self.convert(item, depth + 1) for item in value]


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
