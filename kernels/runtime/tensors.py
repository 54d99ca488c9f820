"""Tensors on the host and on a device. Both kinds have `device`, `shape`, `dtype` and `nbytes`."""

import ctypes
from collections.abc import Callable
from typing import TypeAlias, cast

import ml_dtypes
import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper

from tensorserve.kernels.arrays import Array, DType, Shape

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)


class DeviceTensor:
    """Lies in a GPU's own memory, which it gives back when it is dropped."""

    __slots__ = ("_download", "device", "value")

    def __init__(
        self, value: ort.OrtValue, device: str, download: Callable[["DeviceTensor"], Array]
    ) -> None:
        self.value, self.device, self._download = value, device, download

    @property
    def shape(self) -> Shape:
        return tuple(self.value.shape())

    @property
    def dtype(self) -> DType:
        return helper.tensor_dtype_to_np_dtype(self.value.element_type())

    @property
    def nbytes(self) -> int:
        return int(self.value.tensor_size_in_bytes())


Tensor: TypeAlias = Array | DeviceTensor
"""On the CPU a plain array, which is quicker to feed than a bound value."""


def to_host(tensor: Tensor) -> Array:
    return tensor._download(tensor) if isinstance(tensor, DeviceTensor) else tensor


def host_value(array: Array) -> ort.OrtValue:
    """Shares the contiguous array's memory."""
    if array.dtype == BFLOAT16:
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, TensorProto.BFLOAT16)
    return ort.OrtValue.ortvalue_from_numpy(array)


def host_array(value: ort.OrtValue) -> Array:
    if value.element_type() != TensorProto.BFLOAT16:
        return cast(Array, value.numpy())
    array = np.empty(value.shape(), BFLOAT16)
    ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
