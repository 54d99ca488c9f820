"""Reading a Paddle `.pdparams` file, which is a pickle, without running what it says."""

import math
import pickle
from collections import OrderedDict
from typing import IO, Any

import numpy as np

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.errors import ModelError, excerpt

_NUMBER_CODES = {"f2", "f4", "f8", "i4", "i8"}


class _StoredDType:
    """Stands in for NumPy's own classes, whose `__setstate__` trusts the bytes that it is given."""

    def __init__(self, code: str, *flags: object) -> None:
        if code not in _NUMBER_CODES:
            raise ModelError(f"the checkpoint holds an array of type {excerpt(code)}, not numbers")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _StoredArray:
    def __init__(self, *placeholder: object) -> None:
        self.array: Array = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, stored, fortran, data = state
        values = np.frombuffer(_latin1(data) if isinstance(data, str) else data, stored.dtype)
        if values.size != math.prod(shape):
            raise ModelError("the checkpoint holds an array whose data does not match its shape")
        self.array = values.reshape(shape, order="F" if fortran else "C")


def _latin1(text: str, encoding: str = "latin1") -> bytes:
    return text.encode("latin1")


_ALLOWED = {
    ("numpy.core.multiarray", "_reconstruct"): _StoredArray,
    ("numpy._core.multiarray", "_reconstruct"): _StoredArray,
    ("numpy", "ndarray"): _StoredArray,
    ("numpy", "dtype"): _StoredDType,
    ("_codecs", "encode"): _latin1,
    ("collections", "OrderedDict"): OrderedDict,
    ("builtins", "tuple"): tuple,
    ("__builtin__", "tuple"): tuple,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ALLOWED:
            raise ModelError(
                f"the checkpoint refers to {excerpt(f'{module}.{name}')}, which weights never need"
            )
        allowed: Any = _ALLOWED[module, name]
        # A fresh function each time, since a pickle can set attributes on what it is handed.
        return lambda *arguments: allowed(*arguments)


def read_pdparams(file: IO[bytes]) -> dict[str, Array]:
    """The arrays of a state dict, saved on its own or inside a trainer's snapshot."""
    try:
        content = _Unpickler(file, encoding="latin1").load()
    except ModelError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ModelError(
            f"the checkpoint is not a readable .pdparams file: {error!r:.200}"
        ) from None
    if not isinstance(content, dict):
        raise ModelError("the checkpoint does not hold a dict of weights")
    nested = [value for value in content.values() if isinstance(value, dict)]
    found = [arrays for arrays in map(_arrays, [content, *nested]) if arrays]
    if not found:
        raise ModelError("the checkpoint holds no arrays")
    # A snapshot may hold the optimizer's state beside the model's.
    return next((arrays for arrays in found if "encoder.0.bias" in arrays), found[0])


def _arrays(state: dict[Any, Any]) -> dict[str, Array]:
    # In a snapshot each leaf is a (name, array) pair.
    leaves = {
        key: value[-1] if isinstance(value, tuple) and value else value
        for key, value in state.items()
    }
    return {str(key): leaf.array for key, leaf in leaves.items() if isinstance(leaf, _StoredArray)}
