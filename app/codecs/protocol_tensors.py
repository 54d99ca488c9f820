"""Tensors of the Open Inference Protocol, and Triton's binary form of them."""

import io
import math
import struct

import numpy as np

from tensorserve.codecs.dtypes import BFLOAT16
from tensorserve.codecs.memory import STRING_BYTES, Reserve, unlimited
from tensorserve.codecs.npy import Buffer, from_raw_bytes, raw_bytes
from tensorserve.kernels.arrays import Array, DType, Shape
from tensorserve.kernels.cancellation import check_cancelled
from tensorserve.kernels.errors import InvalidValueError

DTYPES: dict[str, DType] = {
    "BOOL": np.dtype(bool),
    **{f"UINT{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": BFLOAT16,
    "BYTES": np.dtype(object),
}
DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
_LENGTH = struct.Struct("<I")
_STRINGS_PER_CHECK = 2**14


def read_binary(
    data: memoryview, dtype: DType, shape: Shape, name: str, reserve: Reserve = unlimited
) -> Array:
    """Numbers are used in place. `reserve` is told of what strings and booleans take."""
    count = math.prod(shape)
    if dtype.hasobject:
        return _read_strings(data, count, name, reserve).reshape(shape)
    if len(data) != count * dtype.itemsize:
        raise InvalidValueError(
            f"{name} has {len(data)} bytes, but {DATATYPES[dtype]} of shape {list(shape)} "
            f"takes {count * dtype.itemsize}",
            name,
        )
    if dtype.kind == "b":
        reserve(count)
    return from_raw_bytes(data, dtype).reshape(shape)


def _read_strings(data: memoryview, count: int, name: str, reserve: Reserve) -> Array:
    mismatch = InvalidValueError(
        f"the bytes of {name} are not {count} strings with their lengths", name
    )
    if count * _LENGTH.size > len(data):
        raise mismatch
    # One wide character makes every character of its string take four bytes.
    reserve(count * STRING_BYTES + 5 * (len(data) - count * _LENGTH.size))
    strings, end = np.empty(count, object), 0
    try:
        for index in range(count):
            if not index % _STRINGS_PER_CHECK:
                check_cancelled()
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            strings[index] = str(data[start:end], "utf-8")
    except UnicodeDecodeError:
        raise InvalidValueError(f"{name} must hold UTF-8 text, as ONNX strings do", name) from None
    except struct.error:
        raise mismatch from None
    if end != len(data):
        raise mismatch
    return strings


def write_binary(array: Array, reserve: Reserve = unlimited) -> Buffer:
    if not array.dtype.hasobject:
        return raw_bytes(array)
    # Up to four bytes a character, in the file and in the string that is being added.
    reserve(2 * (array.size * _LENGTH.size + 4 * sum(map(len, array.flat))))
    file = io.BytesIO()
    for index, text in enumerate(array.flat):
        if not index % _STRINGS_PER_CHECK:
            check_cancelled()
        encoded = text.encode()
        file.write(_LENGTH.pack(len(encoded)))
        file.write(encoded)
    return file.getvalue()
