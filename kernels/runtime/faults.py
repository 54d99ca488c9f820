"""Telling whose fault a failure in ONNX Runtime is. Its errors differ only in their text."""

import re

from tensorserve.kernels.errors import (
    DeviceError,
    DeviceMemoryError,
    ModelFaultError,
    TensorserveError,
)

_SOURCE_LOCATION = re.compile(r"\S+\.(cc|cu|h):\d+ .*?\) (\[with .*?\] )?")
_OUT_OF_MEMORY = re.compile(
    r"Available memory of|Failed to allocate|bad_alloc|[Oo]ut ?[Oo]f ?[Mm]emory|ALLOC_FAILED"
    r"|exceeds the max buffer size|larger than the maximum (storage buffer )?binding size"
    # How WebGPU reports a buffer that it could not allocate.
    r"|Invalid Buffer[^\]]*\] is invalid due to a previous error"
)
_DEVICE_FAULT = re.compile(
    r"(CUDA|CUBLAS|CUDNN|CUDNN_FE|CURAND|CUFFT) (failure|error)|cudaError|libcudnn|cuDNN is"
    r"|EP_FAIL|WebGPU (device|validation|error)|[Dd]evice (is |was )?lost|wgpu::"
    r"|the device does not support"
)


class GraphError(ModelFaultError):
    """A graph cannot be loaded, or failed on its inputs. The device is in order."""


def plain_reason(error: BaseException) -> str:
    """ONNX Runtime's message on one line, without its source locations."""
    return _SOURCE_LOCATION.sub("", " ".join(str(error).split()))[:600]


def explain(error: Exception, gpu: str | None = None) -> Exception:
    """What to raise for a failure on the CPU, or on the device of that name."""
    if isinstance(error, TensorserveError | MemoryError):
        return error
    text, reason = str(error), plain_reason(error)
    # A GPU's kernels count in 32 bits.
    if _OUT_OF_MEMORY.search(text) or (gpu and "narrowing_error" in text):
        if gpu:
            return DeviceMemoryError(f"the {gpu} device has too little free memory for this work")
        return MemoryError(reason)
    if gpu and _DEVICE_FAULT.search(text):
        return DeviceError(f"the {gpu} device failed: {reason}")
    return GraphError(reason)
