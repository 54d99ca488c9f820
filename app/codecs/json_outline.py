"""The punctuation of a JSON text, which shows its arrays' shapes before any value is parsed."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from tensorserve.kernels.arrays import Array, Shape
from tensorserve.kernels.cancellation import check_cancelled

BLOCK_BYTES = 2**18
"""Text is scanned and parsed in blocks that stay in the processor's cache."""
_SCAN_BYTES_PER_BYTE = 32
_BYTES_PER_MARK = 7
"""Its offset, its character before and after joining, and a pattern to compare it with."""
_SPARSE = 32
_QUOTE, _COMMA, _COLON = b'",:'
_NOT_IN_A_FLAT_ARRAY = b'"[]{}:'


class Nest(NamedTuple):
    """Arrays of scalars, nested regularly. `[]` and `[1]` look alike here: both have length 1."""

    first: int
    last: int
    """The marks of the outermost brackets."""
    shape: Shape


class Outline:
    """`marks` holds every bracket, brace, comma and colon that is outside the strings."""

    def __init__(self, text: memoryview, reserve: Callable[[int], object]) -> None:
        self.text = text
        self._first_marks: list[int] = []
        self._offsets: list[Array] = []
        self._in_string = self._escaped = False
        reserve(_SCAN_BYTES_PER_BYTE * min(len(text), BLOCK_BYTES))
        parts, count = [], 0
        for start in range(0, len(text), BLOCK_BYTES):
            check_cancelled()
            marks, offsets = self._scan(bytes(text[start : start + BLOCK_BYTES]))
            reserve(_BYTES_PER_MARK * len(marks))
            parts.append(marks)
            self._first_marks.append(count)
            self._offsets.append(offsets.astype(np.uint32, copy=False))
            count += len(marks)
        self.marks = b"".join(parts)

    def _scan(self, block: bytes) -> tuple[bytes, Array]:
        data = np.frombuffer(block, np.uint8)
        commas = data == _COMMA
        if not self._in_string and not any(map(block.__contains__, _NOT_IN_A_FLAT_ARRAY)):
            return b"," * int(np.count_nonzero(commas)), np.array([commas.argmax()])
        others = _brackets(data)
        if _COLON in block:
            others |= data == _COLON
        if self._in_string or _QUOTE in block:
            block = _without_escapes(b" " + block[1:] if self._escaped else block)
            self._escaped = block.endswith(b"\\")
            quotes = np.frombuffer(block, np.uint8) == _QUOTE
            outside = ~_running_parity(quotes, self._in_string)
            self._in_string = not outside[-1]
            commas &= outside
            others &= outside
        if np.count_nonzero(others) * _SPARSE > len(data):
            offsets = (commas | others).nonzero()[0]
            return data.take(offsets).tobytes(), offsets
        # Counting the commas between the other marks is far quicker than finding each.
        first = commas.argmax()
        others[first] |= commas[first]
        located = others.nonzero()[0]
        commas |= others
        ranks = _count_before(commas, located)
        marks = np.full(np.count_nonzero(commas), _COMMA, np.uint8)
        offsets = np.empty(len(marks), np.uint32)
        marks[ranks], offsets[ranks] = data.take(located), located
        return marks.tobytes(), offsets

    def position(self, mark: int) -> int:
        """Where a mark is in the text. Of the commas, only each block's first is known."""
        block = bisect_right(self._first_marks, mark) - 1
        return block * BLOCK_BYTES + int(self._offsets[block][mark - self._first_marks[block]])

    def cuts(self, nest: Nest) -> list[int]:
        """A nest's outermost brackets, and between them the first comma of each further block."""
        firsts = self._first_marks
        inner = firsts[bisect_right(firsts, nest.first) : bisect_left(firsts, nest.last)]
        commas = {self.marks.find(b",", first, nest.last) for first in inner}
        return [nest.first, *sorted(commas - {-1}), nest.last]

    def nests(self, max_rank: int) -> Iterator[Nest | int]:
        """Each largest regular nest in turn, or the mark of an array that begins with none."""
        marks, first = self.marks, 0
        while (first := marks.find(b"[", first)) >= 0:
            head = marks[first : first + max_rank + 1]
            innermost = first + len(head) - len(head.lstrip(b"[")) - 1
            nest, end = None, innermost + 1
            for start in range(innermost, first - 1, -1):
                # The first row is known, and the others must repeat it.
                more = marks.startswith(b",", end)
                rows = _repeats(marks, b"," + marks[start + 1 : end], end) if more else 0
                last = end + rows * (end - start)
                if marks[last : last + 1] != b"]":
                    break
                nest, end = Nest(start, last, (rows + 1, *(nest.shape if nest else ()))), last + 1
            yield nest or first
            first = end


def flattened(text: bytes) -> tuple[memoryview, int]:
    """Valid nested arrays as one array, and the number of strings in it."""
    data = np.frombuffer(text, np.uint8)
    quotes = np.frombuffer(_without_escapes(text), np.uint8) == _QUOTE
    inner = _brackets(data) & ~_running_parity(quotes, False)
    inner[0] = inner[-1] = False
    flat = data ^ inner.view(np.uint8) * (data ^ np.uint8(ord(" ")))
    return flat.data, int(np.count_nonzero(quotes)) // 2


def _without_escapes(text: bytes) -> bytes:
    """Blank the escapes that could be taken for the end of a string."""
    return text.replace(b"\\\\", b"  ").replace(b'\\"', b"  ") if b"\\" in text else text


def _brackets(data: Array) -> Array:
    """Those of `[]{}`, which are `[` plus 0x00, 0x02, 0x20 and 0x22."""
    rest = data - np.uint8(ord("["))
    rest &= 0xFF ^ 0x22
    return np.asarray(np.equal(rest, 0, out=rest.view(bool)))


def _repeats(marks: bytes, unit: bytes, start: int) -> int:
    """How many times `unit` stands in a row from `start`."""
    count, step = 0, max(1, 256 // len(unit))
    while step:
        if marks.startswith(unit * step, start + count * len(unit)):
            count += step
            step *= 2 if step * len(unit) < BLOCK_BYTES else 1
        else:
            step //= 4 if step > 3 else 2
    return count


def _count_before(flags: Array, places: Array) -> Array:
    packed = np.packbits(flags, bitorder="little").tobytes()
    words = np.frombuffer(packed + bytes(-len(packed) % 8), "<u8")
    through = np.bitwise_count(words).cumsum(dtype=np.int64).take(places >> 6)
    from_place = words.take(places >> 6) >> (places & 63).astype(np.uint64)
    return np.asarray(through - np.bitwise_count(from_place))


def _running_parity(flags: Array, odd: bool) -> Array:
    """Whether an odd number of flags is set, up to and including each."""
    packed = np.packbits(flags)
    within = _PARITY_WITHIN_BYTE.take(packed)
    before = np.bitwise_xor.accumulate(within) ^ within
    within ^= ((before & 1) ^ np.uint8(odd)) * np.uint8(255)
    return np.unpackbits(within, count=len(flags)).view(bool)


_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1)
_PARITY_WITHIN_BYTE = np.packbits(np.bitwise_xor.accumulate(_BITS, axis=1))
