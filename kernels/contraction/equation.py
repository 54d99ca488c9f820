"""Reading an einsum equation against its operands' shapes, by NumPy's rules."""

import re
from typing import NamedTuple, NoReturn

from tensorserve.kernels.arrays import MAX_RANK, Shape
from tensorserve.kernels.errors import InvalidValueError, excerpt

_TERM = re.compile(r"([a-zA-Z ]*+)(\.\.\.)?([a-zA-Z ]*+)")
_ELLIPSIS_LABELS = "".join(chr(ord("\N{GREEK SMALL LETTER ALPHA}") + i) for i in range(MAX_RANK))


class Equation(NamedTuple):
    """An equation with one label on every axis. Axes under an ellipsis get Greek letters."""

    inputs: tuple[str, ...]
    output: str
    sizes: dict[str, int]


def parse(text: str, shapes: tuple[Shape, ...]) -> Equation:
    def refuse(reason: str, field: str = "equation") -> NoReturn:
        raise InvalidValueError(
            f"einsum {excerpt(text)} on shapes {excerpt(list(shapes), 200)}: {reason}", field
        )

    def read(term: str) -> tuple[str, bool, str]:
        match = _TERM.fullmatch(term)
        if not match:
            refuse(f"{excerpt(term)} may hold only letters and one '...'")
        return match[1].replace(" ", ""), bool(match[2]), match[3].replace(" ", "")

    def broadcast_labels(rank: int) -> str:
        return _ELLIPSIS_LABELS[:rank][::-1]

    left, arrow, right = text.partition("->")
    terms = [read(term) for term in left.split(",")]
    if len(terms) != len(shapes):
        refuse(f"it has {len(terms)} terms for {len(shapes)} operands")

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
                name = label if label.isascii() else "..."
                refuse(f"'{name}' has the sizes {sizes[label]} and {size}", "operands")

    letters = "".join(head + tail for head, _, tail in terms)
    if arrow:
        head, ellipsis, tail = read(right)
        if broadcast_rank and not ellipsis:
            refuse("the output needs '...' for the axes that '...' covers in the inputs")
        for label in head + tail:
            if label not in letters:
                refuse(f"the output label '{label}' is in no input")
            if (head + tail).count(label) > 1:
                refuse(f"the output repeats '{label}'")
    else:
        head, tail = "", "".join(sorted(c for c in set(letters) if letters.count(c) == 1))
    output = head + broadcast_labels(broadcast_rank) + tail
    if len(output) > MAX_RANK:
        refuse(f"the output would have more than {MAX_RANK} axes")
    return Equation(tuple(inputs), output, sizes)
