"""Winograd's F(2,3) down the rows: a kernel three rows high in four products for two rows.

Its first output does not read the fourth input, so it works when rows come one at a time. A row of
phase 1 makes three products, and leaves a carry to the next, which makes one.
"""

from collections.abc import Callable

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.runtime import Graph, Value
from tensorserve.models.waveflow.config import HALVES

MIXES = {"own": ("Sub", 2), "top": ("Sub", 2), "sum": ("Add", 1), "difference": ("Sub", 1)}
"""What each product reads: the row, plus or minus the one that many of the kernel's rows above."""
UNSHARED = ("own", "top")
"""Every row's result has exactly one of these products in it."""


def weights(top: Array, middle: Array, own: Array) -> dict[str, Array]:
    ends = top + own
    return {"top": top, "own": own, "sum": (ends + middle) / 2, "difference": (ends - middle) / 2}


def combine(
    graph: Graph, own: Value, phase: int, multiply: Callable[[str, Value], list[Value]]
) -> tuple[list[Value], list[Value]]:
    """Both halves and their carries. `multiply` applies the weights of that name, for each half."""

    def product(name: str) -> list[Value]:
        operator, back = MIXES[name]
        rows = own, graph.input(name=f"past{back}")
        return multiply(name, graph.op(operator, *(rows[::-1] if name == "top" else rows)))

    def each(operator: str, first: list[Value], second: list[Value]) -> list[Value]:
        return [graph.op(operator, *pair) for pair in zip(first, second, strict=True)]

    if phase == 0:
        carries = [graph.input(name=f"{half}.carry") for half in HALVES]
        return each("Add", product("own"), carries), []
    plus, minus = product("sum"), product("difference")
    return each("Add", each("Add", plus, minus), product("top")), each("Sub", plus, minus)
