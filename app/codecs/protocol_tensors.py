"""Tensors of the Open Inference Protocol, and Triton's binary form of them."""

import math
import struct

import numpy as np

from tensorserve.codecs.npy import Buffer, from_raw_bytes, raw_bytes
from tensorserve.kernels.arrays import Array, DType, Shape
from tensorserve.kernels.errors import InvalidValueError

DTYPES: dict[str, DType] = {
    "BOOL": np.dtype(bool),
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BYTES": np.dtype(object),
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
_LENGTH = struct.Struct("<I")


def read_binary(data: memoryview, dtype: DType, shape: Shape, name: str) -> Array:
    count = math.prod(shape)
    if dtype.hasobject:
        return np.array(_read_strings(data, count, name), object).reshape(shape)
    if len(data) != count * dtype.itemsize:
        raise InvalidValueError(
            f"{name} has {len(data)} bytes, but {DATATYPES[dtype]} of shape {list(shape)} "
            f"takes {count * dtype.itemsize}",
            name,
        )
    return from_raw_bytes(data, dtype).reshape(shape)


def _read_strings(data: memoryview, count: int, name: str) -> list[str]:
    strings: list[str] = []
    end = 0
    try:
        while end < len(data) and len(strings) < count:
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            strings.append(str(data[start:end], "utf-8"))
    except UnicodeDecodeError:
        raise InvalidValueError(f"{name} must hold UTF-8 text, as ONNX strings do", name) from None
    except struct.error:
        end = -1
    if end != len(data) or len(strings) != count:
        raise InvalidValueError(
            f"the bytes of {name} are not {count} strings with their lengths", name
        )
    return strings


def write_binary(array: Array) -> Buffer:
    if not array.dtype.hasobject:
        return raw_bytes(array)
    encoded = (text.encode() for text in array.flat)
    return b"".join(_LENGTH.pack(len(each)) + each for each in encoded)
