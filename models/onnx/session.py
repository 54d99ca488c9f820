"""A user's ONNX file: its signature, checks against it, and runs."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from tensorserve.kernels.arrays import Array, DType, contiguous
from tensorserve.kernels.cancellation import current_cancellation
from tensorserve.kernels.errors import InvalidTypeError, InvalidValueError, ModelError
from tensorserve.kernels.operation import Results, Tensors, TensorSpec
from tensorserve.kernels.runtime import Runtime

_SOURCE_LOCATION = re.compile(r"\S+\.(cc|h):\d+ .*?\) ")


def _plain_reason(error: Exception, folder: Path) -> str:
    """ONNX Runtime's message, without its source locations or this machine's paths."""
    text = (
        " ".join(str(error).split()).replace(f"{folder.resolve()}/", "").replace(f"{folder}/", "")
    )
    return _SOURCE_LOCATION.sub("", text)[:600]


def _spec(argument: Any) -> TensorSpec:
    element = re.fullmatch(r"tensor\((\w+)\)", argument.type)
    dtype: DType | None = None
    if element:
        dtype = helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(element[1].upper()))
    if dtype is None or dtype.char not in "?bBhHiIlLqQefdO":
        raise ModelError(f"{argument.name} has the type {argument.type}, which the protocol lacks")
    shape = tuple(size if isinstance(size, int) else -1 for size in argument.shape)
    return TensorSpec(argument.name, "", dtype, shape)


class OnnxSession:
    def __init__(self, path: Path, runtime: Runtime) -> None:
        self._folder = path.parent
        if not path.is_file():
            raise ModelError(f"version {path.parent.name} has no {path.name}")
        try:
            # ONNX Runtime refuses external data that lies outside the model's folder.
            self._session = runtime.open_model(path)
        except Exception as error:  # Its errors share no narrower base class.
            raise ModelError(
                f"cannot load {path.name}: {_plain_reason(error, self._folder)}"
            ) from None
        self.inputs = {each.name: _spec(each) for each in self._session.get_inputs()}
        self.outputs = {each.name: _spec(each) for each in self._session.get_outputs()}

    def check(self, name: str, array: Array) -> None:
        spec = self.inputs[name]
        if array.dtype != spec.dtype:
            raise InvalidTypeError(f"{name} must have dtype {spec.dtype}, not {array.dtype}", name)
        # ONNX Runtime reports an unknown rank as it does a scalar.
        fits = all(
            wanted in (-1, size) for wanted, size in zip(spec.shape, array.shape, strict=False)
        )
        if spec.shape and (array.ndim != len(spec.shape) or not fits):
            raise InvalidValueError(
                f"{name} must have the shape {list(spec.shape)}, not {list(array.shape)}", name
            )

    def run(self, tensors: Tensors) -> Results:
        cancellation = current_cancellation.get()
        feeds = {name: contiguous(array) for name, array in tensors.items()}
        try:
            outputs = self._session.run(None, feeds, cancellation.run_options)
        except Exception as error:
            cancellation.check()
            reason = _plain_reason(error, self._folder)
            if re.search("Available memory|Failed to allocate|bad_alloc", reason):
                raise MemoryError from None
            raise InvalidValueError(f"the model failed on this input: {reason}") from None
        return dict(zip(self.outputs, outputs, strict=True))

    def sample_inputs(self) -> dict[str, Array]:
        """The smallest inputs of the right types. Ones, since a model may divide by them."""
        return {
            name: np.full(
                [abs(size) for size in spec.shape], "1" if spec.dtype == object else 1, spec.dtype
            )
            for name, spec in self.inputs.items()
        }
