"""Operators that are given sizes, where ONNX's inference would lose track of the unknown ones.

Only these may be told how many rows there are.
"""

from collections.abc import Callable, Iterable
from itertools import zip_longest

from tensorserve.models.onnx.rows.values import (
    Size,
    Sizes,
    Step,
    UnprovenError,
    Value,
    counts_rows,
    may_be_negative,
    product,
    quotient,
    require,
    unknown,
)

_WHOLE_AXIS = 2**31 - 1
"""Exporters end an open slice here or beyond."""


def _size(given: Size) -> Size:
    require(not (counts_rows(given) and may_be_negative(given)))
    return unknown() if may_be_negative(given) else given


def _regrouped(step: Step, after: Sizes) -> Value:
    """Rows stay whole if as many elements lie in front of them as did before."""
    data, result = step.data, Value(shape=after)
    if data.axis is None or result.axis is None:
        require(data.axis == result.axis, "may cut across rows, or fixes their number")
        return result
    in_front = product([*step.shape()[: data.axis], data.turns])
    turns = quotient(in_front, product(after[: result.axis]))
    if turns is None or quotient(after[result.axis], turns) is None:
        raise UnprovenError("cuts across rows")
    return result._replace(turns=turns)


def _in_place(step: Step, shape: Iterable[Size]) -> Value:
    return Value(shape=tuple(shape), turns=step.data.turns)


def _reshape(step: Step) -> Value:
    before, copies = step.shape(), not step.attribute("allowzero")
    given = step.content(1)
    after = [before[i] if size == 0 and copies else _size(size) for i, size in enumerate(given)]
    if -1 in given:
        free = given.index(-1)
        rest = product(after[:free] + after[free + 1 :])
        after[free] = quotient(product(before), rest) or unknown()
    return _regrouped(step, tuple(after))


def _flatten(step: Step) -> Value:
    before, axis = step.shape(), step.attribute("axis", 1)
    return _regrouped(step, (product(before[:axis]), product(before[axis:])))


def _expand(step: Step) -> Value:
    def broadcast(own: Size, given: Size) -> Size:
        if own == 1 or given in (1, own):
            return given if own == 1 else own
        require(counts_rows(own) == counts_rows(given))
        return own if counts_rows(own) else unknown()

    pairs = zip_longest(step.shape()[::-1], map(_size, step.content(1)[::-1]), fillvalue=1)
    return _in_place(step, [broadcast(*pair) for pair in pairs][::-1])


def _tile(step: Step) -> Value:
    pairs = list(zip(step.shape(), map(_size, step.content(1)), strict=True))
    require(all(1 in pair for pair in pairs if any(map(counts_rows, pair))))
    return _in_place(step, map(product, pairs))


def _resize(step: Step) -> Value:
    shape = list(step.shape())
    require(step.attribute("coordinate_transformation_mode") != b"tf_crop_and_resize")
    require(step.attribute("keep_aspect_ratio_policy", b"stretch") == b"stretch")
    by_size = step.input(3) is not None and step.shape(3) != (0,)
    given = step.content(3) if by_size else step.numbers("scales", 1 if step.opset < 11 else 2)
    for axis, each in zip(step.attribute("axes", range(len(shape))), given or (), strict=True):
        if each != (shape[axis] if by_size else 1):
            require(not counts_rows(shape[axis]) and not counts_rows(each))
            shape[axis] = _size(each) if by_size else unknown()
    return _in_place(step, shape)


def _slice(step: Step) -> Value:
    shape, inferred = list(step.shape()), step.inferred[0].shape
    require(all(each.shared for each in step.inputs[1:] if each), "uses the number of rows")
    count = step.shape(1)[0] if step.input(1) else len(step.attribute("starts"))
    axes = step.numbers("axes", 3) or (range(count) if isinstance(count, int) else [])
    require(axes, "has axes that are known only when it runs")
    for index, axis in enumerate(axes):
        if counts_rows(shape[axis]):
            starts, ends = step.numbers("starts", 1) or [], step.numbers("ends", 2) or []
            strides = step.numbers("steps", 4)
            require(starts[index] == 0 and ends[index] >= _WHOLE_AXIS)
            require(not strides or strides[index] == 1)
        else:
            shape[axis] = inferred[axis] if inferred else unknown()
    return _in_place(step, shape)


def _pad(step: Step) -> Value:
    shape, inferred = list(step.shape()), step.inferred[0].shape
    require(all(each.shared for each in step.inputs[1:] if each), "uses the number of rows")
    axes = step.numbers("axes", 3) or range(len(shape))
    pads = step.content(1) if step.input(1) else step.attribute("pads")
    for index, axis in enumerate(axes):
        if pads[index :: len(axes)] != [0, 0]:
            require(not counts_rows(shape[axis]))
            shape[axis] = inferred[axis] if inferred else unknown()
    return _in_place(step, shape)


SHAPING: dict[str, Callable[[Step], Value]] = {
    "ConstantOfShape": lambda step: Value(shape=tuple(map(_size, step.content(0)))),
    "Expand": _expand,
    "Flatten": _flatten,
    "Pad": _pad,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Tile": _tile,
    "Upsample": _resize,
}
