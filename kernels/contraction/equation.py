"""Reading an einsum equation against its operands' shapes, by NumPy's rules."""

import itertools
import re
from collections import Counter
from typing import NamedTuple, NoReturn

from tensorserve.kernels.arrays import MAX_RANK, Shape
from tensorserve.kernels.contraction.labels import unused_labels
from tensorserve.kernels.errors import InvalidValueError, excerpt

_LABELS = r"([a-zA-Z \xc0-\U0010ffff]*+)"
"""Beyond the letters, opt_einsum's `get_symbol` gives every character from U+00C0 on."""
_TERM = re.compile(rf"{_LABELS}(\.\.\.)?{_LABELS}")


class Equation(NamedTuple):
    """An equation with one label on every axis. Axes under an ellipsis get unused ones."""

    inputs: tuple[str, ...]
    output: str
    sizes: dict[str, int]


def parse(text: str, shapes: tuple[Shape, ...]) -> Equation:
    def refuse(reason: str, field: str = "equation") -> NoReturn:
        raise InvalidValueError(
            f"einsum {excerpt(text)} on shapes {excerpt(list(shapes[:100]), 200)}: {reason}", field
        )

    def read(term: str) -> tuple[str, bool, str]:
        match = _TERM.fullmatch(term)
        if not match:
            refuse(f"{excerpt(term)} may hold only letters and one '...'")
        return match[1].replace(" ", ""), bool(match[2]), match[3].replace(" ", "")

    left, arrow, right = text.partition("->")
    terms = [read(term) for term in left.split(",")]
    if len(terms) != len(shapes):
        refuse(f"it has {len(terms)} terms for {len(shapes)} operands")

    letters = "".join([head + tail for head, _, tail in terms])
    named = set(letters)
    unnamed = "".join(itertools.islice(unused_labels(named), MAX_RANK)) if "." in left else ""

    def broadcast_labels(rank: int) -> str:
        return unnamed[:rank][::-1]

    inputs, broadcast_rank = [], 0
    sizes: dict[str, int] = {}
    for number, ((head, ellipsis, tail), shape) in enumerate(zip(terms, shapes, strict=True)):
        spare = len(shape) - len(head) - len(tail)
        if spare < 0 or (spare and not ellipsis):
            refuse(
                f"operand {number} has {len(shape)} axes for {len(head + tail)} labels", "operands"
            )
        broadcast_rank = max(broadcast_rank, spare)
        inputs.append(head + broadcast_labels(spare) + tail)
        own: dict[str, int] = {}
        for label, size in zip(inputs[-1], shape, strict=True):
            if own.setdefault(label, size) != size:
                refuse(f"operand {number} repeats '{label}' on axes of different size", "operands")
            if sizes.setdefault(label, size) == 1:
                sizes[label] = size
            elif size not in (1, sizes[label]):
                name = label if label in named else "..."
                refuse(f"'{name}' has the sizes {sizes[label]} and {size}", "operands")

    if arrow:
        head, ellipsis, tail = read(right)
        if broadcast_rank and not ellipsis:
            refuse("the output needs '...' for the axes that '...' covers in the inputs")
        seen = set()
        for label in head + tail:
            if label not in named:
                refuse(f"the output label '{label}' is in no input")
            if label in seen:
                refuse(f"the output repeats '{label}'")
            seen.add(label)
    else:
        head, tail = "", "".join(sorted(c for c, count in Counter(letters).items() if count == 1))
    output = head + broadcast_labels(broadcast_rank) + tail
    if len(output) > MAX_RANK:
        refuse(f"the output would have more than {MAX_RANK} axes")
    return Equation(tuple(inputs), output, sizes)
