"""Operators that are given a shape. Only these may be told how many rows there are."""

from collections.abc import Callable
from itertools import zip_longest

from tensorserve.models.onnx.rows.values import (
    Size,
    Sizes,
    Step,
    Value,
    counts_rows,
    may_be_negative,
    product,
    quotient,
    require,
    unknown,
)


def _size(given: Size) -> Size:
    require(not (counts_rows(given) and may_be_negative(given)))
    return unknown() if may_be_negative(given) else given


def _regrouped(before: Sizes, after: Sizes) -> Sizes:
    """Rows stay whole if as many elements lie in front of their axis as did before."""
    old, new = Value(shape=before).axis, Value(shape=after).axis
    require((old is None) == (new is None), "may cut across rows, or fixes their number")
    require(old is None or product(before[:old]) == product(after[:new]), "cuts across rows")
    return after


def _reshape(step: Step) -> Sizes:
    before, copies = step.shape(), not step.attribute("allowzero")
    given = step.content(1)
    after = [before[i] if size == 0 and copies else _size(size) for i, size in enumerate(given)]
    if -1 in given:
        free = given.index(-1)
        rest = product(after[:free] + after[free + 1 :])
        after[free] = quotient(product(before), rest) or unknown()
    return _regrouped(before, tuple(after))


def _flatten(step: Step) -> Sizes:
    before, axis = step.shape(), step.attribute("axis", 1)
    return _regrouped(before, (product(before[:axis]), product(before[axis:])))


def _expand(step: Step) -> Sizes:
    def broadcast(own: Size, given: Size) -> Size:
        if own == 1 or given in (1, own):
            return given if own == 1 else own
        require(counts_rows(own) == counts_rows(given))
        return own if counts_rows(own) else unknown()

    pairs = zip_longest(step.shape()[::-1], map(_size, step.content(1)[::-1]), fillvalue=1)
    return tuple(broadcast(*pair) for pair in pairs)[::-1]


def _tile(step: Step) -> Sizes:
    pairs = list(zip(step.shape(), map(_size, step.content(1)), strict=True))
    require(all(1 in pair for pair in pairs if any(map(counts_rows, pair))))
    return tuple(map(product, pairs))


def _resize(step: Step) -> Sizes:
    shape, data = list(step.shape()), step.inputs[0]
    require(step.attribute("coordinate_transformation_mode") != b"tf_crop_and_resize")
    require(step.attribute("keep_aspect_ratio_policy", b"stretch") == b"stretch")
    require(data and data.axis is not None)
    by_size = step.input(3) is not None and step.shape(3) != (0,)
    given = step.content(3) if by_size else step.numbers("scales", 1 if step.opset < 11 else 2)
    for axis, each in zip(step.attribute("axes", range(len(shape))), given or (), strict=True):
        if each != (shape[axis] if by_size else 1):
            require(not counts_rows(shape[axis]) and not counts_rows(each))
            shape[axis] = _size(each) if by_size else unknown()
    return tuple(shape)


SHAPING: dict[str, Callable[[Step], Sizes]] = {
    "ConstantOfShape": lambda step: tuple(map(_size, step.content(0))),
    "Expand": _expand,
    "Flatten": _flatten,
    "Reshape": _reshape,
    "Resize": _resize,
    "Tile": _tile,
    "Upsample": _resize,
}
