"""Following the arithmetic that graphs do on shapes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from tensorserve.kernels.arrays import Array
from tensorserve.models.onnx.graph import SMALL_TENSOR
from tensorserve.models.onnx.rows.values import (
    Product,
    Size,
    Step,
    UnprovenError,
    counts_rows,
    may_be_negative,
    product,
    quotient,
    require,
    unknown,
)

INDEX_TYPES = TensorProto.INT64, TensorProto.INT32


def fold(step: Step) -> Array | None:
    """The content of the node's one output, where that follows from what is known."""
    operator = step.node.op_type
    if step.node.domain or operator not in _FOLDS:
        return None
    contents = [each.content for each in step.inputs if each]
    if operator not in ("Shape", "Size") and any(each is None for each in contents):
        return None
    try:
        content = np.array(_FOLDS[operator](step, *contents), object)
    except (UnprovenError, TypeError, ValueError, IndexError):
        return None  # An index or a condition is not a plain number.
    return content if content.size <= SMALL_TENSOR else None


def _elementwise(function: Callable[..., Any], step: Step, *contents: Array) -> Any:
    """Floats are left alone, since they would have to round as they do in a run."""
    require(not any(isinstance(item, float) for each in contents for item in each.flat))
    return np.frompyfunc(function, len(contents), 1)(*contents)


def _other(*operands: Size, signed: bool = False) -> Size:
    require(not any(map(counts_rows, operands)))
    return unknown(signed or any(map(may_be_negative, operands)))


def _add(a: Size, b: Size) -> Size:
    return a + b if isinstance(a, int) and isinstance(b, int) else _other(a, b)


def _subtract(a: Size, b: Size) -> Size:
    return a - b if isinstance(a, int) and isinstance(b, int) else _other(a, b, signed=True)


def _divide(a: Size, b: Size) -> Size:
    if isinstance(a, int) and isinstance(b, int) and a >= 0 and b > 0:
        return a // b
    exact = quotient(a, b)
    return _other(a, b) if exact is None else exact


def _equal(a: Size, b: Size) -> bool:
    """PyTorch's `expand` compares each size with -1."""
    if isinstance(b, Product):
        a, b = b, a
    if isinstance(a, Product) and a != b:
        require(isinstance(b, int) and b < 0 and not may_be_negative(a))
    return a == b


def _cast(step: Step, content: Array) -> Any:
    def convert(size: Size) -> Size:
        if step.attribute("to") == TensorProto.BOOL and isinstance(size, int):
            return bool(size)
        require(step.attribute("to") in INDEX_TYPES)
        if isinstance(size, int):
            require(step.attribute("to") == TensorProto.INT64 or abs(size) < 2**31)
        return size

    return _elementwise(convert, step, content)


def _slice(step: Step, content: Array, *_: Array) -> Array:
    starts, ends = step.numbers("starts", 1) or [], step.numbers("ends", 2) or []
    axes = step.numbers("axes", 3) or range(len(starts))
    strides = step.numbers("steps", 4) or [1] * len(starts)
    index = [slice(None)] * content.ndim
    for axis, *bounds in zip(axes, starts, ends, strides, strict=True):
        index[axis] = slice(*bounds)
    return content[tuple(index)]


def _filled(step: Step, shape: Array) -> Array:
    sizes = shape.astype(int)
    require(0 <= sizes.prod(dtype=float) <= SMALL_TENSOR)
    value = step.attribute("value")
    return np.full(sizes, numpy_helper.to_array(value).item() if value else 0.0, object)


def _squeeze(step: Step, content: Array, *_: Array) -> Array:
    return content.squeeze(tuple(step.numbers("axes", 1) or ()) or None)


_FOLDS: dict[str, Callable[..., Any]] = {
    "Shape": lambda step, _: step.shape()[step.attribute("start") : step.attribute("end")],
    "Size": lambda step, _: product(step.shape()),
    "Identity": lambda step, x: x,
    "Cast": _cast,
    "Concat": lambda step, *parts: np.concatenate(parts, step.attribute("axis")),
    "Gather": lambda step, x, index: x.take(index.astype(int), step.attribute("axis", 0)),
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Unsqueeze": lambda step, x, *_: np.expand_dims(x, tuple(step.numbers("axes", 1) or ())),
    "Reshape": lambda step, x, shape: x.reshape(shape.astype(int)),
    "Transpose": lambda step, x: x.transpose(step.attribute("perm")),
    "ConstantOfShape": _filled,
    "Where": lambda step, condition, a, b: np.where(condition.astype(bool), a, b),
    "Not": partial(_elementwise, lambda a: not a),
    "Equal": partial(_elementwise, _equal),
    "Add": partial(_elementwise, _add),
    "Sub": partial(_elementwise, _subtract),
    "Mul": partial(_elementwise, lambda *factors: product(factors)),
    "Div": partial(_elementwise, _divide),
}
