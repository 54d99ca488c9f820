"""NVIDIA GPUs, through ONNX Runtime's CUDA provider and with none of its quiet fallbacks."""

import ctypes
import logging
import sys
from functools import cached_property
from pathlib import Path

import numpy as np
import onnxruntime as ort

from tensorserve.kernels.arrays import FLOAT32, FLOAT64, Array
from tensorserve.kernels.errors import DeviceError, TensorserveError
from tensorserve.kernels.runtime.config import RuntimeConfig
from tensorserve.kernels.runtime.device import CPU, Target, session_options
from tensorserve.kernels.runtime.gpu import MAX_GPU_ELEMENTS, MAX_GPU_RANK, Gpu
from tensorserve.kernels.runtime.graph import Graph

logger = logging.getLogger("tensorserve")

_USABLE_MEMORY = 0.9
"""The rest is for the context, and for cuBLAS and cuDNN."""
_CUDNN_OPERATORS = {
    *("Conv", "ConvTranspose", "FusedConv", "NhwcConv", "RNN", "GRU", "LSTM", "LRN"),
    *("AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool"),
    *("BatchNormalization", "InstanceNormalization"),
}
_NEEDS = "it needs an NVIDIA GPU and driver, and CUDA 13"

_arena_limits: dict[int, int] = {}
"""A process has one arena on a GPU, which keeps the limit that it was made with."""


class Cuda(Gpu):
    name = "cuda"
    provider = "CUDAExecutionProvider"
    floats = frozenset({np.dtype(np.float16), FLOAT32, FLOAT64})

    def __init__(self, config: RuntimeConfig) -> None:
        super().__init__("CUDA ran a test graph", config.gpu_index or 0)
        if self.provider not in ort.get_available_providers():
            try:
                ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
            except OSError:
                raise DeviceError("this machine has no NVIDIA driver") from None
            raise DeviceError(
                "this ONNX Runtime has no CUDA provider; "
                "replace onnxruntime with onnxruntime-gpu[cuda,cudnn]"
            )
        ort.preload_dlls()
        self.count, total = _inspect(self.index)
        self._options = {
            "use_tf32": int(config.cuda_tf32),
            # An exhaustive search for algorithms would be repeated for every new length.
            "cudnn_conv_algo_search": "HEURISTIC",
        }
        if self.index:
            self._options["device_id"] = self.index
            # Given that option, every new session would warn that CUDA is not a plug-in.
            ort.set_default_logger_severity(3)
        self._memory = ort.OrtMemoryInfo(
            "Cuda", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, self.index, ort.OrtMemType.DEFAULT
        )
        usable = min(total, config.gpu_memory_bytes or _USABLE_MEMORY * total)
        self.memory_bytes = self._share_one_arena(int(usable * config.gpu_share))
        self.probe()
        if self._cudnn_fault:
            logger.warning("%s. Models that need it will not load", self._cudnn_fault)

    def target(self, threads: int) -> Target:
        return Target(tiled=False, max_rank=MAX_GPU_RANK, max_elements=MAX_GPU_ELEMENTS)

    def trim(self) -> None:
        self._shrink_arena(f"gpu:{self.index}")

    def _share_one_arena(self, limit: int) -> int:
        if self.index not in _arena_limits:
            arena = ort.OrtArenaCfg({"max_mem": limit})
            self._once(
                lambda: ort.create_and_register_allocator_v2(self.provider, self._memory, {}, arena)
            )
            _arena_limits[self.index] = limit
        return _arena_limits[self.index]

    def _open(self, model: bytes | Path, options: ort.SessionOptions) -> ort.InferenceSession:
        options.add_session_config_entry("session.use_env_allocators", "1")
        providers = [(self.provider, self._options), CPU]
        onnx = ort.InferenceSession(model, options, providers=providers, enable_fallback=False)
        if self.provider not in onnx.get_providers():
            raise DeviceError(f"the CUDA provider did not load; {_NEEDS}")
        return onnx

    def _upload(self, array: Array) -> ort.OrtValue:
        # `ortvalue_from_numpy` would take the memory from a second arena, which has no limit.
        value = ort.OrtValue.ortvalue_from_shape_and_type(
            array.shape, array.dtype, memory_info=self._memory
        )
        value.update_inplace(array)
        return value

    def _check_operators(self, operators: set[str]) -> None:
        if (needy := operators & _CUDNN_OPERATORS) and self._cudnn_fault:
            raise DeviceError(f"{self._cudnn_fault}. It is needed for {', '.join(sorted(needy))}")

    @cached_property
    def _cudnn_fault(self) -> str | None:
        """ONNX Runtime loads cuDNN only in the first run that needs it."""
        graph = Graph()
        x = graph.constant(np.ones((1, 1, 2, 2)), FLOAT32)
        program = graph.finish(graph.op("AveragePool", x, kernel_shape=[2, 2]))
        quiet = ort.RunOptions()
        quiet.log_severity_level = 4
        try:
            onnx = self._once(lambda: self._open(program.serialize(), session_options()))
            self._once(lambda: onnx.run(None, program.constants, quiet))
        except TensorserveError as error:
            return f"cuDNN 9 does not work; install onnxruntime-gpu[cuda,cudnn] ({error})"
        return None


def _inspect(index: int) -> tuple[int, int]:
    """The number of GPUs and the bytes of memory on one, neither of which ONNX Runtime tells."""
    major = ort.cuda_version.partition(".")[0]
    name = f"cudart64_{major}.dll" if sys.platform == "win32" else f"libcudart.so.{major}"
    try:
        cuda = ctypes.CDLL(name)
    except OSError as error:
        raise DeviceError(f"{error}; {_NEEDS}") from None
    cuda.cudaGetErrorString.restype = ctypes.c_char_p

    def check(status: int) -> None:
        if status:
            raise DeviceError(f"{cuda.cudaGetErrorString(status).decode()}; {_NEEDS}")

    count, free, total = ctypes.c_int(), ctypes.c_size_t(), ctypes.c_size_t()
    check(cuda.cudaGetDeviceCount(ctypes.byref(count)))
    if index >= count.value:
        raise DeviceError(f"there is no GPU with the index {index}, only {count.value} in all")
    check(cuda.cudaSetDevice(index))
    check(cuda.cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total)))
    return count.value, total.value
