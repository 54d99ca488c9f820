"""What a device is, and the CPU as one."""

import ctypes
from collections.abc import Iterable
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

import onnxruntime as ort

from tensorserve.kernels.arrays import MAX_RANK, Array, DType, contiguous
from tensorserve.kernels.runtime.faults import explain
from tensorserve.kernels.runtime.graph import Graph
from tensorserve.kernels.runtime.quota import memory_quota
from tensorserve.kernels.runtime.sessions import Session
from tensorserve.kernels.runtime.tensors import Tensor

CPU = "CPUExecutionProvider"

_graph = Graph()
_IDLE = _graph.finish(_graph.op("Identity", _graph.constant([], "float32")))
_has_global_pool = False


class Target(NamedTuple):
    """All that a lowering may depend on, and so a key for cached plans."""

    tiled: bool
    """Whether to cut work into tiles that fit a core's cache, with the lowerings that favour a
    CPU. Otherwise a job should be one graph of few nodes, between one upload and one download."""
    threads: int = 1
    """That share a job's tiles."""
    max_rank: int = MAX_RANK
    """The most axes that a value in a graph may have."""
    float64: bool = True
    """Whether a graph may widen to float64 without being sent to the CPU."""
    fused_matmul: bool = True
    """Whether the device has FusedMatMul."""
    max_elements: int = 2**62
    """The most elements that a value in a graph may have."""


class Device:
    """The CPU. Other devices override what differs."""

    name = "cpu"
    count = 0
    """How many GPUs of its kind the machine has."""
    memory_bytes: int | None = None
    """What this process may use of the device's own memory, if it has any."""

    def __init__(self, reason: str) -> None:
        self.reason = reason
        """Why this device was chosen."""
        _share_one_arena()

    def target(self, threads: int) -> Target:
        return Target(tiled=True, threads=threads)

    def computes(self, dtypes: Iterable[DType]) -> bool:
        """Whether a graph whose nodes give these types belongs on this device."""
        return True

    def open(self, model: bytes | Path, options: ort.SessionOptions) -> Session:
        options.add_session_config_entry("session.use_env_allocators", "1")
        try:
            onnx = ort.InferenceSession(model, options, providers=[CPU], enable_fallback=False)
        except Exception as error:  # ONNX Runtime's errors share no narrower base class.
            raise explain(error) from None
        return Session(onnx)

    def hold(self, array: Array) -> Tensor:
        return contiguous(array)

    def trim(self) -> None:
        """Give unused memory back to the system."""
        self._shrink_arena("cpu:0")
        # glibc keeps freed blocks of up to 32 MB, such as the arena's smaller regions.
        if malloc_trim := getattr(ctypes.pythonapi, "malloc_trim", None):
            malloc_trim(0)

    def _shrink_arena(self, arena: str) -> None:
        """ONNX Runtime frees an arena's unused regions only at the end of a run that asks it to."""
        options = ort.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", arena)
        self._idle_session.onnx.run(None, _IDLE.constants, options)

    @cached_property
    def _idle_session(self) -> Session:
        return self.open(_IDLE.serialize(), session_options())


def session_options(threads: int = 1) -> ort.SessionOptions:
    options = ort.SessionOptions()
    if _has_global_pool:
        options.use_per_session_threads = False
    else:
        options.intra_op_num_threads = threads
    # Memory patterns are remembered for every shape ever seen.
    options.enable_mem_pattern = False
    options.log_severity_level = 4
    return options


def start_global_pool(threads: int) -> None:
    """From here on, ONNX Runtime refuses any session in this process that has default options."""
    global _has_global_pool
    if not _has_global_pool:
        ort.set_global_thread_pool_sizes(threads, 1)
        _has_global_pool = True


@cache
def _share_one_arena() -> None:
    """Otherwise each session would keep an arena as large as its own largest run."""
    memory = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    # At the cap an allocation raises, where the kernel would end the whole process.
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({"max_mem": memory_quota()}))
