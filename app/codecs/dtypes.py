"""The element types that travel, under the names that /v1 gives them."""

import ml_dtypes
import numpy as np

from tensorserve.kernels.arrays import DType

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)

DTYPES_BY_NAME: dict[str, DType] = {
    "bool": np.dtype(bool),
    **{f"uint{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"int{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "bfloat16": BFLOAT16,
    **{f"complex{bits}": np.dtype(f"complex{bits}") for bits in (64, 128)},
    "string": np.dtype(object),
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES_BY_NAME.items()}
