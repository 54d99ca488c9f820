"""Drawing, checking and inverting permutations, in steps between which they can be cancelled."""

from collections.abc import Iterator

import numpy as np

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.cancellation import check_cancelled
from tensorserve.kernels.errors import InvalidValueError

_STEP = 2**22
"""So many indices take some tens of milliseconds."""
_SWAPS = 2**14
"""So few beside `_STEP` that hardly any two of them meet."""


def _steps(length: int) -> Iterator[slice]:
    for start in range(0, length, _STEP):
        check_cancelled()
        yield slice(start, min(start + _STEP, length))


def draw(seed: int, length: int) -> Array:
    """`numpy.random.default_rng(seed).permutation(length)`, which itself cannot be stopped.

    That is a Fisher-Yates shuffle from the end, so its first swaps can be made here, in batches.
    """
    generator = np.random.default_rng(seed)
    if length <= _STEP:
        return generator.permutation(length)
    perm = np.empty(length, np.int64)
    for step in _steps(length):
        perm[step] = np.arange(step.start, step.stop)
    while length > _STEP:
        check_cancelled()
        partners = _partners(generator, length - 1)
        _swap_in_turn(perm[:length], partners)
        length -= len(partners)
    generator.shuffle(perm[:length])
    return perm


def _partners(generator: np.random.Generator, last: int) -> Array:
    """For `last` and some places before it, as NumPy draws them: low bits, again if too large."""
    bits = last.bit_length()
    # Every place of a batch has the same count of bits.
    count = min(_SWAPS, last + 1 - 2 ** (bits - 1))
    word = np.dtype(np.uint32 if bits <= 32 else np.uint64)
    drawn = generator.integers(2 ** (8 * word.itemsize), size=count, dtype=word) & (2**bits - 1)
    drawn = drawn.compress(drawn <= last).astype(np.int64)
    rejected: list[int] = []
    for index in np.flatnonzero(drawn > last - count).tolist():
        if drawn[index] > last - index + len(rejected):
            rejected.append(index)
    return np.delete(drawn, rejected)


def _swap_in_turn(perm: Array, partners: Array) -> None:
    """Swap the last place with the first partner, the place before it with the second, and so on.

    Swaps that share no place with another are made at once, and the rest one by one.
    """
    count, backwards = len(partners), perm[::-1]
    own, theirs = backwards[:count].copy(), perm[partners]
    # Swaps with the same partner read back the one number that was written last.
    numbers = np.arange(count)
    perm[partners] = numbers
    written = perm[partners]
    shared = np.flatnonzero(written != numbers)
    inward = np.flatnonzero(partners >= len(perm) - count)
    reached = len(perm) - 1 - partners[inward]
    tangled = np.unique(np.concatenate([shared, written[shared], inward, reached]))
    perm[partners], backwards[:count] = own, theirs
    perm[partners[tangled]], backwards[tangled] = theirs[tangled], own[tangled]
    for number, partner in zip(tangled.tolist(), partners[tangled].tolist(), strict=True):
        backwards[number], perm[partner] = perm[partner], backwards[number]


def checked(perm: Array) -> Array:
    """As int64, if it holds each of its own indices once."""
    length = len(perm)
    seen, wide = np.zeros(length, bool), perm.astype(np.int64, copy=False)
    for step in _steps(length):
        part = wide[step]
        # Seen as unsigned, a negative index is a huge one.
        unsigned = part.view(np.uint64)
        if unsigned[worst := unsigned.argmax()] >= length:
            stray = perm[step][worst]
            raise InvalidValueError(f"perm holds {stray}, outside 0 to {length - 1}", "perm")
        seen[part] = True
    if np.count_nonzero(seen) < length:
        raise InvalidValueError(f"perm repeats the index {_repeated(wide)}", "perm")
    return wide.view()


def _repeated(perm: Array) -> int:
    last_places = invert(perm)
    for step in _steps(len(perm)):
        part = perm[step]
        if len(repeats := part[last_places[part] != np.arange(step.start, step.stop)]):
            break
    return int(repeats[0])


def invert(perm: Array) -> Array:
    inverse = np.empty(len(perm), np.int64)
    for step in _steps(len(perm)):
        inverse[perm[step]] = np.arange(step.start, step.stop)
    return inverse
