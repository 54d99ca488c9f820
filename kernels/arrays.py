"""Array types and the checks that every operation makes on its tensors."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tensorserve.kernels.errors import InvalidTypeError, InvalidValueError

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]

MAX_RANK = 64
"""The most axes that NumPy allows."""

FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)


def as_array(value: ArrayLike, field: str) -> Array:
    """Read a caller's value as a plain array in native byte order, without a copy if it is one."""
    if type(value) is np.ndarray and value.dtype.isnative:
        return value
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise InvalidTypeError(f"{field} has masked elements; fill them first", field)
    # PyTorch's own errors for these name no argument, and one of them no remedy.
    if getattr(value, "requires_grad", False) is True:
        raise InvalidTypeError(
            f"{field} requires a gradient, which tensorserve does not compute; "
            "pass tensor.detach()",
            field,
        )
    if str(getattr(value, "dtype", "")) == "torch.bfloat16":
        raise InvalidTypeError(
            f"{field} is bfloat16, which NumPy lacks; pass tensor.float()", field
        )
    try:
        array = np.asarray(value)
    except (TypeError, RuntimeError) as error:
        raise InvalidTypeError(f"{field} cannot be read as an array: {error}", field) from None
    except ValueError as error:
        raise InvalidValueError(f"{field} is not a tensor: {error}", field) from None
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def contiguous(array: Array) -> Array:
    """Lay an array out as ONNX Runtime reads it: row-major and aligned."""
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def shared_batch(shapes: Iterable[Shape], field: str) -> int:
    """The length of the first axis, which all must have and agree on."""
    batches = {shape[:1] for shape in shapes}
    if len(batches) != 1 or () in batches:
        raise InvalidValueError(f"the {field} must have the same first axis, the batch", field)
    return batches.pop()[0]


def finite_float32(array: Array, field: str) -> Array:
    """Convert a model's input to float32, refusing what would turn the whole result into NaN."""
    if array.dtype.kind not in "fiu":
        raise InvalidTypeError(f"{field} must hold real numbers, not {array.dtype}", field)
    with np.errstate(over="ignore"):
        converted = array.astype(np.float32, copy=False)
    if not np.isfinite(converted).all():
        raise InvalidValueError(f"{field} holds NaN, infinity or a value beyond float32", field)
    return converted
