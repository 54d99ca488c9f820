"""shuffle_dim: reorder one axis."""

import operator
from functools import partial
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, PlainValidator, WithJsonSchema, model_validator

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
from tensorserve.kernels.runtime.costs import shuffle as costs
from tensorserve.kernels.shuffle import permutations
from tensorserve.kernels.shuffle.reordering import reorder, runtime_for

_INDEX_BYTES = 8


def _indices(value: Any) -> Array:
    refusal = "perm must be a flat list or array of integers"
    if not isinstance(value, list | tuple):
        array = as_array(value, "perm")
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            raise InvalidTypeError(refusal, "perm")
        return array
    # Left to itself, NumPy would read True as 1, and pad every item to a long string's size.
    if bool in set(map(type, value)):
        raise InvalidTypeError(refusal, "perm")
    try:
        return np.fromiter(map(operator.index, value), np.int64, len(value))
    except TypeError:
        raise InvalidTypeError(refusal, "perm") from None
    except OverflowError:
        raise InvalidValueError("perm holds an index beyond 64 bits", "perm") from None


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
    seed: Seed | None = Field(None, description="Makes a drawn permutation repeatable.")
    inverse: Boolean = Field(False, description="Undo the shuffle that perm or seed gives.")

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if self.perm is not None and self.seed is not None:
            raise InvalidValueError(
                "give perm or seed, not both: a seed draws its own perm", "seed"
            )
        if self.inverse and self.perm is None and self.seed is None:
            raise InvalidValueError("inverse needs the perm or the seed to undo", "perm")
        return self


def _checked_axis(x: Array, parameters: ShuffleParameters) -> int:
    if x.dtype.hasobject:
        raise InvalidTypeError("x must hold numbers, not objects or strings", "x")
    if not -x.ndim <= parameters.axis < x.ndim:
        raise InvalidValueError(f"axis is out of range for x of shape {x.shape}", "axis")
    length = x.shape[parameters.axis]
    if parameters.perm is not None and len(parameters.perm) != length:
        raise InvalidValueError(
            f"perm has {len(parameters.perm)} indices; the axis has {length}", "perm"
        )
    return parameters.axis % x.ndim


def _plan(
    tensors: Tensors, parameters: ShuffleParameters, runtime: Runtime, returns_perm: bool = True
) -> Job:
    x, given = tensors["x"], parameters.perm
    axis = _checked_axis(x, parameters)
    scalars = {"seed": seed_or_drawn(parameters.seed)} if given is None else {}
    # An empty tensor's axis may have any length, and nothing to move along it.
    length = x.shape[axis] if x.nbytes or returns_perm or given is not None else 0
    inverts = parameters.inverse and x.nbytes > 0

    def run() -> Results:
        if given is None:
            perm = permutations.draw(scalars["seed"], length)
        else:
            perm = permutations.checked(given)
        order = permutations.invert(perm) if inverts else perm
        return {"output": reorder(x, axis, order, runtime), "perm": perm}

    each_index = costs.DRAW_INDEX if given is None else costs.SCATTER_INDEX
    work = WORK_PER_ELEMENT * (x.size + length * (each_index + inverts * costs.SCATTER_INDEX))
    perm_bytes = _INDEX_BYTES * length
    on_device = 0 if runtime_for(x, runtime).target.tiled else 2 * x.nbytes + perm_bytes
    return Job(Cost(work, x.nbytes + perm_bytes, inverts * perm_bytes, on_device), run, scalars)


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
_WITHOUT_PERM = SHUFFLE_DIM.planned_by(partial(_plan, returns_perm=False))


def shuffle_dim(
    x: ArrayLike,
    axis: int,
    perm: ArrayLike | None = None,
    seed: int | None = None,
    inverse: bool = False,
) -> Array:
    """Give `output[..., i, ...] = x[..., perm[i], ...]` along `axis`."""
    parameters = {"axis": axis, "perm": perm, "seed": seed, "inverse": inverse}
    return _WITHOUT_PERM.call({"x": as_array(x, "x")}, parameters)["output"]
