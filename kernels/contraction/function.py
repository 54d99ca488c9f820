"""einsum for Python, with NumPy's signature."""

from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from tensorserve.kernels.arrays import Array, as_array
from tensorserve.kernels.contraction import arguments
from tensorserve.kernels.contraction.equation import parse
from tensorserve.kernels.contraction.labels import Sizes
from tensorserve.kernels.contraction.operation import EINSUM, along
from tensorserve.kernels.inference_mode import track


def einsum(
    subscripts: Any = "",
    *operands: Any,
    out: Array | None = None,
    dtype: DTypeLike | None = None,
    order: str | None = "K",
    casting: Literal["no", "equiv", "safe", "same_kind", "unsafe"] = "safe",
    optimize: Any = True,
) -> Array:
    """Evaluate an equation, or operands that alternate with sublists, as `numpy.einsum` does.

    A transpose or a diagonal gives a view. `optimize` may be an explicit path.
    """
    if isinstance(subscripts, bytes):
        subscripts = subscripts.decode("latin-1")
    elif not isinstance(subscripts, str):
        subscripts, rest = arguments.from_sublists((subscripts, *operands))
        operands = tuple(rest)
    tensors = {str(i): as_array(operand, "operands") for i, operand in enumerate(operands)}
    usual = out is None and dtype is None and order == "K" and casting == "safe"
    if (usual and optimize is True) or not tensors:
        return EINSUM.call(tensors, {"equation": subscripts})["output"]

    arrays = list(tensors.values())
    operation = along(arguments.read_path(optimize, len(arrays)))
    column_major = arguments.is_column_major(order, arrays) and out is None
    if out is not None:
        arguments.check_out(out)
        equation = parse(subscripts, tuple([array.shape for array in arrays]))
        arguments.check_out_shape(out, Sizes(equation.sizes).shape(equation.output))
    if not usual:
        arrays = arguments.cast_operands(arrays, out, dtype, casting)
    tensors = dict(zip(tensors, arrays, strict=True))
    result = operation.call(tensors, {"equation": subscripts})["output"]
    if out is not None:
        np.copyto(out, result, "unsafe")
        return out
    if column_major and not np.may_share_memory(result, arrays[0]):
        return track(np.asarray(result, order="F"))
    return result
