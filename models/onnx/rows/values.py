"""What can be known of a tensor without running the graph."""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from onnx import NodeProto

from tensorserve.kernels.arrays import Array
from tensorserve.models.onnx.graph import attribute


class UnprovenError(Exception):
    """A row's result may depend on the other rows. The message says where."""


@dataclass(frozen=True)
class Product:
    """A factor times some unknown integers, such as the number of rows or a sequence's length."""

    factor: int
    unknowns: tuple[int, ...]
    """Sorted. 0 stands for the rows, and a negative one for a number that may be negative."""


Size: TypeAlias = int | Product
Sizes: TypeAlias = tuple[Size, ...]
ROWS = Product(1, (0,))
_names = itertools.count(1)


def unknown(signed: bool = False) -> Product:
    """A number that is the same whatever the rows hold, and however many there are."""
    return Product(1, (next(_names) * (-1 if signed else 1),))


def counts_rows(size: object) -> bool:
    return isinstance(size, Product) and 0 in size.unknowns


def may_be_negative(size: Size) -> bool:
    factor, unknowns = _parts(size)
    return factor < 0 or min(unknowns, default=0) < 0


def product(sizes: Iterable[Size]) -> Size:
    factor, unknowns = 1, list[int]()
    for number, names in map(_parts, sizes):
        factor *= number
        unknowns += names
    return Product(factor, tuple(sorted(unknowns))) if unknowns and factor else factor


def quotient(dividend: Size, divisor: Size) -> Size | None:
    """None unless it divides exactly, whatever the unknowns are."""
    (top, above), (bottom, below) = _parts(dividend), _parts(divisor)
    if not bottom or top % bottom or Counter(below) - Counter(above):
        return None
    left = Counter(above) - Counter(below)
    return product([top // bottom, *(Product(1, (name,)) for name in left.elements())])


def _parts(size: Size) -> tuple[int, tuple[int, ...]]:
    return (size.factor, size.unknowns) if isinstance(size, Product) else (size, ())


class Value(NamedTuple):
    """One of three things.

    Rows: one axis counts the rows, and each row's stretch of it is what that row gives alone.
    Shared: it is the same for any rows, as weights are.
    Or a shape with the number of rows in its `content`, which may only shape other tensors.
    """

    element_type: int = 0
    shape: Sizes | None = None
    content: Array | None = None
    """Of a small tensor, as Python's numbers and `Product`s."""
    turns: Size = 1
    """How many times the axis goes through the rows: more than once after flattening
    (length, batch)."""

    @property
    def axis(self) -> int | None:
        return next((i for i, size in enumerate(self.shape or ()) if counts_rows(size)), None)

    @property
    def holds_row_count(self) -> bool:
        return self.content is not None and any(map(counts_rows, self.content.flat))

    @property
    def shared(self) -> bool:
        return self.axis is None and not self.holds_row_count


def require(condition: object, failure: str = "works across the batch") -> None:
    if not condition:
        raise UnprovenError(failure)


def known_shape(value: Value | None) -> Sizes:
    if value is None or value.shape is None:
        raise UnprovenError("has a tensor of unknown rank")
    return value.shape


@dataclass
class Step:
    """A node, and what is known of its tensors."""

    node: NodeProto
    opset: int
    inputs: list[Value | None]
    inferred: list[Value]
    """Its outputs, as ONNX's own inference has them."""

    def input(self, index: int) -> Value | None:
        return self.inputs[index] if index < len(self.inputs) else None

    @property
    def data(self) -> Value:
        return self.input(0) or Value()

    def shape(self, index: int = 0) -> Sizes:
        return known_shape(self.input(index))

    def attribute(self, name: str, default: Any = None) -> Any:
        return attribute(self.node, name, default)

    def content(self, index: int) -> list[Any]:
        value = self.input(index)
        if value is None or value.content is None:
            raise UnprovenError("has a shape or axis that is known only when it runs")
        return list(value.content.flat)

    def numbers(self, name: str, index: int) -> list[Any] | None:
        """What is an attribute in older operator sets, and an input in newer ones."""
        if self.input(index) is None:
            given: list[Any] | None = self.attribute(name)
            return given
        numbers = self.content(index)
        require(Product not in map(type, numbers), f"has {name} that are known only when it runs")
        return numbers

    @cached_property
    def rows(self) -> Size:
        """The length of the axis that holds the rows. A run fails if the inputs disagree."""
        sizes = (size for value in self.inputs if value for size in value.shape or ())
        return next(filter(counts_rows, sizes))

    def rows_at(self, *axes: int) -> list[Sizes]:
        """The outputs' shapes, given each one's axis of rows, or one axis for all."""
        shapes = map(known_shape, self.inferred)
        return [
            (*shape[:axis], self.rows, *shape[axis + 1 :])
            for shape, axis in zip(shapes, itertools.cycle(axes), strict=False)
        ]
