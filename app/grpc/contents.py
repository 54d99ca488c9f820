"""Tensors that come as typed `contents`, not as raw bytes."""

import math

import numpy as np
from tritonclient.grpc.service_pb2 import InferTensorContents

from tensorserve.codecs.memory import STRING_BYTES, Reserve
from tensorserve.codecs.protocol_tensors import DATATYPES
from tensorserve.kernels.arrays import Array, DType, Shape
from tensorserve.kernels.errors import InvalidValueError

_FIELDS = {
    "BOOL": ("bool_contents", "bool"),
    **dict.fromkeys(("INT8", "INT16", "INT32"), ("int_contents", "int32")),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), ("uint_contents", "uint32")),
    "INT64": ("int64_contents", "int64"),
    "UINT64": ("uint64_contents", "uint64"),
    "FP32": ("fp32_contents", "float32"),
    "FP64": ("fp64_contents", "float64"),
    "BYTES": ("bytes_contents", "object"),
}


def read_contents(
    contents: InferTensorContents | None, dtype: DType, shape: Shape, name: str, reserve: Reserve
) -> Array:
    datatype, count = DATATYPES[dtype], math.prod(shape)
    if datatype not in _FIELDS:
        raise InvalidValueError(f"{name} is {datatype}, which needs raw_input_contents", name)
    field, stored = _FIELDS[datatype]
    values = getattr(contents or InferTensorContents(), field)
    if len(values) != count:
        raise InvalidValueError(
            f"{name} has {len(values)} values in {field}, but its shape takes {count}",
            name,
        )
    if dtype.hasobject:
        reserve(count * STRING_BYTES + 5 * sum(map(len, values)))
        try:
            return np.array([each.decode() for each in values], object).reshape(shape)
        except UnicodeDecodeError:
            raise InvalidValueError(
                f"{name} must hold UTF-8 text, as ONNX strings do", name
            ) from None
    # A number that took one byte in the message takes up to eight, there and here.
    reserve(16 * count)
    wide = np.asarray(values, stored)
    array = wide.astype(dtype, copy=False)
    if array is not wide and not np.array_equal(array, wide):
        raise InvalidValueError(f"{name} holds a value that {dtype} cannot hold", name)
    return array.reshape(shape)
