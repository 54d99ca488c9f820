"""AMD, Intel, Apple and NVIDIA GPUs, through ONNX Runtime's WebGPU plug-in."""

import threading
from functools import cache
from pathlib import Path

import onnxruntime as ort

from tensorserve.kernels.arrays import FLOAT32, Array
from tensorserve.kernels.errors import DeviceError
from tensorserve.kernels.runtime.config import RuntimeConfig
from tensorserve.kernels.runtime.device import Target
from tensorserve.kernels.runtime.gpu import MAX_GPU_RANK, Gpu
from tensorserve.kernels.runtime.quota import memory_quota

_MAX_ELEMENTS = 2**29 - 1
"""Of float32 in 2 GiB, which is the largest buffer of most adapters."""


class WebGpu(Gpu):
    name = "webgpu"
    provider = "WebGpuExecutionProvider"
    floats = frozenset({FLOAT32})
    """float16 is an option that not every adapter has."""
    turn = threading.RLock()
    """All sessions record their work for one queue."""

    def __init__(self, config: RuntimeConfig) -> None:
        # A process has one adapter, and ONNX Runtime calls it device 0 whichever it is.
        super().__init__("WebGPU ran a test graph", 0)
        _register_plugin()
        adapters = [each for each in ort.get_ep_devices() if each.ep_name == self.provider]
        if not adapters:
            raise DeviceError("it found no GPU; on Linux it needs a Vulkan driver and libvulkan")
        self.count, self._adapter = len(adapters), adapters[0]
        self._options = {} if config.gpu_index is None else {"adapterIndex": str(config.gpu_index)}
        self.memory_bytes = int((config.gpu_memory_bytes or memory_quota() / 2) * config.gpu_share)
        self.probe()

    def target(self, threads: int) -> Target:
        return Target(
            tiled=False,
            max_rank=MAX_GPU_RANK,
            max_elements=_MAX_ELEMENTS,
            float64=False,
            fused_matmul=False,
        )

    def trim(self) -> None:
        """The provider keeps a bounded cache of buffers, and has no call that empties it."""

    def _open(self, model: bytes | Path, options: ort.SessionOptions) -> ort.InferenceSession:
        # With `session.use_env_allocators`, this provider gives wrong answers and no error.
        if not options.has_providers():
            options.add_provider_for_devices([self._adapter], self._options)
        return ort.InferenceSession(model, options, enable_fallback=False)

    def _upload(self, array: Array) -> ort.OrtValue:
        value = self._idle_session.onnx.create_ortvalue_from_shape_and_type(
            array.shape, array.dtype, self.name
        )
        value.update_inplace(array)
        return value


@cache
def _register_plugin() -> None:
    try:
        import onnxruntime_ep_webgpu as plugin
    except ImportError:
        raise DeviceError("its plug-in is missing; install tensorserve[webgpu]") from None
    ort.register_execution_provider_library("webgpu", plugin.get_library_path())
