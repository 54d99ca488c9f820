"""shuffle_dim: reorder one axis."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, PlainValidator, TypeAdapter, WithJsonSchema

from tensorserve.kernels.arrays import Array, as_array
from tensorserve.kernels.errors import InvalidTypeError, InvalidValueError
from tensorserve.kernels.operation import (
    WORK_PER_ELEMENT,
    Cost,
    Job,
    Operation,
    Results,
    Tensors,
    TensorSpec,
)
from tensorserve.kernels.parameters import Boolean, Integer, Parameters, Seed, seed_or_drawn
from tensorserve.kernels.runtime import Runtime
from tensorserve.kernels.shuffle.reordering import reorder

_INDICES = TypeAdapter(list[Annotated[int, Field(strict=True, ge=-(2**63), lt=2**63)]])


def _indices(value: Any) -> Array:
    if isinstance(value, np.ndarray):
        if value.ndim != 1 or (value.size and value.dtype.kind not in "iu"):
            raise InvalidTypeError("perm must be a flat list of integers", "perm")
        return value.astype(np.int64, copy=False).view()
    if not isinstance(value, list | tuple | range):
        raise InvalidTypeError("perm must be a list of integers", "perm")
    if len(value) and isinstance(value[0], np.integer):
        return _indices(np.asarray(value))
    return np.array(_INDICES.validate_python(value), np.int64)


Permutation = Annotated[
    Any,
    PlainValidator(_indices),
    WithJsonSchema(
        {"type": "array", "items": {"type": "integer", "minimum": 0}, "uniqueItems": True}
    ),
]


class ShuffleParameters(Parameters):
    axis: Integer = Field(description="The axis to reorder; negative counts from the end.")
    perm: Permutation | None = Field(
        None, description="Position i of the output takes position perm[i]. Drawn if absent."
    )
    seed: Seed | None = Field(None, description="Makes the drawn permutation repeatable.")
    inverse: Boolean = Field(False, description="Undo the shuffle that perm or seed gives.")


def _check_permutation(perm: Array, length: int) -> None:
    if len(perm) != length:
        raise InvalidValueError(f"perm has {len(perm)} indices; the axis has {length}", "perm")
    if length and not 0 <= perm.min() <= perm.max() < length:
        stray = perm[(perm < 0) | (perm >= length)][0]
        raise InvalidValueError(f"perm holds {stray}, outside 0 to {length - 1}", "perm")
    seen = np.zeros(length, bool)
    seen[perm] = True
    if not seen.all():
        raise InvalidValueError(f"perm repeats the index {np.bincount(perm).argmax()}", "perm")


def _plan(tensors: Tensors, parameters: ShuffleParameters, runtime: Runtime) -> Job:
    x, given = tensors["x"], parameters.perm
    if x.dtype.hasobject:
        raise InvalidTypeError("x must hold numbers, not objects or strings", "x")
    if not -x.ndim <= parameters.axis < x.ndim:
        raise InvalidValueError(f"axis is out of range for x of shape {x.shape}", "axis")
    axis = parameters.axis % x.ndim
    length = x.shape[axis]
    scalars = {}
    if given is not None:
        _check_permutation(given, length)
    elif parameters.inverse and parameters.seed is None:
        raise InvalidValueError("inverse needs the perm or the seed to undo", "perm")
    else:
        scalars["seed"] = seed_or_drawn(parameters.seed)

    def run() -> Results:
        order = perm = (
            np.random.default_rng(scalars["seed"]).permutation(length) if scalars else given
        )
        assert perm is not None and order is not None
        if parameters.inverse:
            order = np.empty_like(perm)
            order[perm] = np.arange(length)
        return {"output": reorder(x, axis, order, runtime), "perm": perm}

    return Job(Cost(WORK_PER_ELEMENT * (x.size + 8 * length), x.nbytes + 8 * length), run, scalars)


SHUFFLE_DIM = Operation(
    name="shuffle_dim",
    summary="Reorder one axis of a tensor",
    parameters=ShuffleParameters,
    inputs=(TensorSpec("x", "Any shape and dtype."),),
    outputs=(
        TensorSpec("output", "The shape and dtype of x."),
        TensorSpec("perm", "The permutation that was given or drawn.", np.dtype(np.int64)),
    ),
    planner=_plan,
    example={"x": [[1, 2, 3], [4, 5, 6]], "axis": 1, "perm": [2, 0, 1]},
)


def shuffle_dim(
    x: ArrayLike,
    axis: int,
    perm: Sequence[int] | Array | None = None,
    seed: int | None = None,
    inverse: bool = False,
) -> Array:
    """Give `output[..., i, ...] = x[..., perm[i], ...]` along `axis`."""
    parameters = {"axis": axis, "perm": perm, "seed": seed, "inverse": inverse}
    return SHUFFLE_DIM.call({"x": as_array(x, "x")}, parameters)["output"]
