"""Parsing JSON of any size and content, in bounded time and memory.

Long regular arrays are cut out of the text, and parsed a piece at a time once their dtype is
known. What is left is small, and the standard library parses it.
"""

import json
import re
import secrets
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from tensorserve.codecs.json_numbers import read_numbers
from tensorserve.codecs.json_outline import Nest, Outline
from tensorserve.codecs.memory import Reserve, Scratch
from tensorserve.errors import UnreadableError
from tensorserve.kernels.arrays import Array
from tensorserve.kernels.cancellation import check_cancelled
from tensorserve.kernels.errors import InvalidValueError, LimitError, TensorserveError

MAX_LOOSE_VALUES = 250_000
"""Keys and values that become Python objects: all but the elements of long tensors."""
MAX_ARRAYS = 10_000
"""Arrays that are not rows of a regular one."""

_SHORT_MARKS = 128
"""Arrays with less punctuation, such as shapes, are simply converted."""
_OBJECT_BYTES_PER_BYTE = 10
"""Copies of the text, and strings from it, whose characters may take four bytes."""
_OBJECT_BYTES_PER_MARK = 160
_PIECE_BYTES_PER_BYTE = 12
_PIECE_BYTES_PER_MARK = 96
_PLACEHOLDER = secrets.token_hex(16)
_KEY = re.compile(rb'"([\w.:/-]+)"\s*$')


class _TooManyValuesError(LimitError):
    """No setting moves this limit."""

    def __init__(self) -> None:
        TensorserveError.__init__(
            self,
            f"the JSON has over {MAX_LOOSE_VALUES:,} keys and values outside its tensors; "
            "a long array must not be ragged, and must hold only numbers or only strings",
        )


class Piece(NamedTuple):
    """Successive elements of a long array, as a JSON text of the same depth."""

    text: bytes
    size: int
    marks: int


class LongArray:
    """A long regular nest of JSON arrays of scalars, usually numbers, still as text."""

    def __init__(self, document: "LongDocument", nest: Nest) -> None:
        self._document, self._nest = document, nest
        self.shape = nest.shape
        """If the innermost arrays are empty, their length shows as 1."""
        self.reserve = document.reserve

    @property
    def text_bytes(self) -> int:
        outline = self._document.outline
        return outline.position(self._nest.last) - outline.position(self._nest.first) + 1

    def rows(self) -> list[Any]:
        if len(self.shape) == 1:
            return self.as_list()
        self._document.count_arrays(self.shape[0], self._nest.first)
        first, last, shape = self._nest
        starts = range(first + 1, last, (last - first) // shape[0])
        nests = [Nest(start, start + starts.step - 2, shape[1:]) for start in starts]
        return list(self._document.parse(first, last, nests))

    def as_list(self) -> list[Any]:
        return list(self._document.parse(self._nest.first, self._nest.last, []))

    def as_integers(self) -> Array | None:
        """A flat array of nothing but integers."""
        self.reserve(8 * self.shape[0])
        array, start = np.empty(self.shape[0], np.int64), 0
        for piece in self.pieces():
            values = read_numbers(piece.text, "i")
            if values is None or len(values) != piece.size:
                return None
            array[start : start + piece.size] = values
            start += piece.size
        return array

    def pieces(self) -> Iterator[Piece]:
        outline, rank = self._document.outline, len(self.shape)
        marks, opening = outline.marks, b"["
        for first, last in pairwise(outline.cuts(self._nest)):
            check_cancelled()
            start, end = outline.position(first) + 1, outline.position(last)
            self._document.scratch.need(
                _PIECE_BYTES_PER_BYTE * (end - start) + _PIECE_BYTES_PER_MARK * (last - first)
            )
            # The brackets that open after a comma tell how deep it is.
            ahead = marks[last + 1 : last + rank] if last < self._nest.last else b"[" * (rank - 1)
            depth = rank - len(ahead) + len(ahead.lstrip(b"["))
            size = last - first
            if rank > 1:
                between = np.frombuffer(marks, np.uint8)[first + 1 : last]
                size = int(np.count_nonzero(between == ord(","))) + 1
            text = b"".join([opening, outline.text[start:end], b"]" * depth])
            yield Piece(text, size, last - first)
            opening = b"[" * depth

    def parse(self, piece: Piece) -> Any:
        """A piece as Python objects, which is slow and counts against any that follow."""
        self._document.require_room(0)
        self._document.count_objects(len(piece.text), piece.marks)
        return loads(piece.text)


def loads(text: bytes, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    try:
        return json.loads(text, parse_constant=str, object_hook=object_hook)
    except json.JSONDecodeError as error:
        # Its line and column would count from the start of a part.
        ahead = error.doc[error.pos : error.pos + 60].partition(_PLACEHOLDER)[0][:20]
        raise _not_json(f"{error.msg}, near {ahead!r}" if ahead else error.msg) from None
    except ValueError as error:
        raise _not_json(str(error).partition(";")[0]) from None


def _not_json(cause: str) -> UnreadableError:
    return UnreadableError(
        f"the body is not valid JSON ({cause}); other formats need their Content-Type"
    )


class LongDocument:
    def __init__(self, content: bytes | memoryview, reserve: Reserve) -> None:
        self.reserve = reserve
        self.scratch = Scratch(reserve)
        self._arrays = self._loose_values = 0
        if (encoding := json.detect_encoding(bytes(content[:4]))) != "utf-8":
            reserve(_OBJECT_BYTES_PER_BYTE * len(content))
            try:
                content = str(content, encoding).encode()
            except UnicodeError as error:
                raise _not_json(str(error)) from None
        self.outline = Outline(memoryview(content), reserve)

    def parse_whole(self, max_nesting: int) -> Any:
        marks, nests = self.outline.marks, []
        for nest in self.outline.nests(max_nesting):
            first = nest.first if isinstance(nest, Nest) else nest
            if marks.startswith(b"[" * (max_nesting + 1), first):
                raise _too_deep(max_nesting)
            self.count_arrays(1, first)
            if isinstance(nest, Nest) and nest.last - first > _SHORT_MARKS:
                nests.append(nest)
        self.require_room(len(marks) - sum(nest.last - nest.first for nest in nests))
        if _deeper_than(max_nesting, marks, nests):
            raise _too_deep(max_nesting)
        return self.parse(None, None, nests)

    def parse(self, first: int | None, last: int | None, nests: list[Nest]) -> Any:
        """The text from one mark to another, or all of it, with `LongArray` in place of `nests`."""
        outline = self.outline
        start = 0 if first is None else outline.position(first)
        end = len(outline.text) if last is None else outline.position(last) + 1
        parts: list[bytes | memoryview] = []
        for index, nest in enumerate(nests):
            parts.append(outline.text[start : outline.position(nest.first)])
            parts.append(b'{"%b":%d}' % (_PLACEHOLDER.encode(), index))
            start = outline.position(nest.last) + 1
        parts.append(outline.text[start:end])
        marks = (len(outline.marks) if last is None else last) - (first or 0)
        marks -= sum(nest.last - nest.first for nest in nests)
        self.require_room(marks)
        self.count_objects(sum(map(len, parts)), marks)

        def restore(members: dict[str, Any]) -> Any:
            index = members.get(_PLACEHOLDER)
            return members if index is None else LongArray(self, nests[index])

        return loads(b"".join(parts), restore if nests else None)

    def count_objects(self, text_bytes: int, marks: int) -> None:
        self._loose_values += marks
        self.reserve(_OBJECT_BYTES_PER_BYTE * text_bytes + _OBJECT_BYTES_PER_MARK * (marks + 1))

    def require_room(self, marks: int) -> None:
        if self._loose_values + marks > MAX_LOOSE_VALUES:
            raise _TooManyValuesError

    def count_arrays(self, count: int, mark: int) -> None:
        self._arrays += count
        if self._arrays > MAX_ARRAYS:
            key = self._key_before(mark)
            raise InvalidValueError(
                f"{key or 'an array'} is ragged: its rows differ in length or depth, or the JSON "
                f"has over {MAX_ARRAYS:,} separate arrays",
                key,
            )

    def _key_before(self, mark: int) -> str | None:
        colon = self.outline.marks.rfind(b":", 0, mark)
        end = self.outline.position(colon) if colon >= 0 else 0
        found = _KEY.search(self.outline.text[max(0, end - 80) : end])
        return found[1].decode() if found else None


def _too_deep(limit: int) -> LimitError:
    return LimitError("the JSON's nesting", limit + 1, "max_nesting", limit)


def _deeper_than(limit: int, marks: bytes, nests: list[Nest]) -> bool:
    parts, start = [], 0
    for first, last, shape in nests:
        parts += [marks[start:first], b"[" * len(shape), b"]" * len(shape)]
        start = last + 1
    brackets = b"".join([*parts, marks[start:]]).translate(_DEPTH_STEPS, b",:")
    return len(brackets) > limit and np.frombuffer(brackets, np.int8).cumsum().max() > limit


_DEPTH_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
