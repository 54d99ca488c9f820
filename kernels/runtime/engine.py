"""The runtime: a device, a session cache and the threads that use them."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TypeAlias, cast

import numpy as np
import onnxruntime as ort

from tensorserve.kernels.arrays import FLOAT32, Array, Shape, contiguous
from tensorserve.kernels.runtime.config import RuntimeConfig
from tensorserve.kernels.runtime.costs import SHORT_JOB_THREADS
from tensorserve.kernels.runtime.graph import Graph, Program, Value
from tensorserve.kernels.runtime.providers import choose_device, open_session
from tensorserve.kernels.runtime.quota import memory_quota
from tensorserve.kernels.runtime.session_cache import SessionCache
from tensorserve.kernels.runtime.workers import Workers

logger = logging.getLogger("tensorserve")

DeviceTensor: TypeAlias = Array | ort.OrtValue
"""On the CPU a plain array, which is quicker to feed than a bound value."""

_THREADED_SESSIONS = 12
_SPIN_MICROSECONDS = 150
"""Long enough to bridge the steps of one call, short enough not to hold up other work."""


class Runtime:
    """Runs programs.

    A program's session has no threads of its own: kernels cut their work into tiles and `workers`
    runs those side by side, so the number of threads does not grow with the number of sessions.
    Waking those takes longer than some jobs do, so a fixed few sessions also exist with a small
    pool of ONNX Runtime's.

    Users' ONNX models cannot be tiled and need ONNX Runtime's threads. `global_pool` gives all
    sessions its process-wide pool, after which it refuses any session with default options. Only
    a process that tensorserve owns may ask for that.
    """

    def __init__(self, config: RuntimeConfig, global_pool: bool = False) -> None:
        self.config = config
        self.device = choose_device(config)
        logger.info("Using the device %s: %s", *self.device)
        self.tuned_for_cpu = self.device.name == "cpu"
        """Whether kernels should tile their work and use the lowerings that favour a CPU."""
        self._global_pool = global_pool
        if global_pool:
            ort.set_global_thread_pool_sizes(config.threads, 1)
        self.workers = Workers(config.threads if self.tuned_for_cpu and not global_pool else 1)
        _share_one_arena()

        size = config.session_cache_bytes
        self._sessions = SessionCache(self._build_session, config.session_cache_count, size)
        self._threaded_sessions = SessionCache(
            self._build_threaded_session, _THREADED_SESSIONS, size
        )

    @property
    def tile_threads(self) -> int | None:
        """The threads that share a job's tiles; None on a device where jobs stay whole."""
        return self.workers.threads if self.tuned_for_cpu else None

    def run(self, program: Program, *inputs: Array, threaded: bool = False) -> list[Array]:
        """`threaded` lets ONNX Runtime share the run out, for work too short to tile."""
        session = (self._threaded_sessions if threaded else self._sessions).get(program)
        outputs: list[Array] = session.run(program.outputs, program.feeds(inputs))
        return outputs

    def run_into(
        self, program: Program, inputs: Sequence[Array], out: Array, shape: Shape | None = None
    ) -> list[Array]:
        """Write the first output, of `shape` or of `out`'s, into `out`, and return the others."""
        if not out.flags.c_contiguous:
            first, *others = self.run(program, *inputs)
            out[...] = first.reshape(out.shape)
            return others
        session = self._sessions.get(program)
        binding = session.io_binding()
        # A binding borrows its arrays, so `feeds` has to outlive the run.
        feeds = program.feeds(inputs)
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        written, *returned = program.outputs
        binding.bind_output(written, "cpu", 0, out.dtype, shape or out.shape, out.ctypes.data)
        for name in returned:
            binding.bind_output(name)
        session.run_with_iobinding(binding)
        return [value.numpy() for value in binding.get_outputs()[1:]] if returned else []

    def to_device(self, array: Array) -> DeviceTensor:
        if self.tuned_for_cpu:
            return contiguous(array)
        return ort.OrtValue.ortvalue_from_numpy(contiguous(array), self.device.name, 0)

    def to_host(self, tensor: DeviceTensor) -> Array:
        return tensor if isinstance(tensor, np.ndarray) else cast(Array, tensor.numpy())

    def run_on_device(
        self, program: Program, inputs: Mapping[str, DeviceTensor]
    ) -> list[DeviceTensor]:
        """Run on named tensors and leave the results on the device, for state between steps."""
        session = self._sessions.get(program)
        if self.tuned_for_cpu:
            feeds = {name: inputs[name] for name in program.inputs} | program.constants
            return cast(list[DeviceTensor], session.run(program.outputs, feeds))
        binding = session.io_binding()
        for name in program.inputs:
            binding.bind_ortvalue_input(name, inputs[name])
        for name, array in program.constants.items():
            binding.bind_cpu_input(name, array)
        for name in program.outputs:
            binding.bind_output(name, self.device.name)
        session.run_with_iobinding(binding)
        # Each output keeps its binding alive, and with it whatever is still bound.
        binding.clear_binding_inputs()
        return cast(list[DeviceTensor], binding.get_outputs())

    def open_model(self, path: Path) -> ort.InferenceSession:
        """Open a user's ONNX file, optimized and with ONNX Runtime's own threads."""
        options = self._options(self.config.threads)
        # An idle model's threads would otherwise spin on cores that other models need.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return open_session(path, options, self.device.name, self.config)

    def trim(self) -> None:
        """Give the arena's unused memory back to the system, after a large job."""
        graph = Graph()
        program = graph.finish(graph.op("Identity", graph.constant([0.0], "float32")))
        options = ort.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        self._sessions.get(program).run(None, program.constants, options)

    def cache_statistics(self) -> dict[str, int]:
        plain, threaded = self._sessions.statistics(), self._threaded_sessions.statistics()
        return {name: plain[name] + threaded[name] for name in plain}

    def _build_session(self, program: Program) -> ort.InferenceSession:
        return self._open_program(program, self._options(threads=1))

    def _build_threaded_session(self, program: Program) -> ort.InferenceSession:
        options = self._options(min(self.workers.threads, SHORT_JOB_THREADS))
        options.add_session_config_entry(
            "session.intra_op.spin_duration_us", str(_SPIN_MICROSECONDS)
        )
        return self._open_program(program, options)

    def _open_program(self, program: Program, options: ort.SessionOptions) -> ort.InferenceSession:
        # Lowered graphs are already in their final form.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        # CUDA's matrix product is for floats only, and a kernel's first input is its data.
        integers = program.dtypes.get(Value("input0"), FLOAT32).kind != "f"
        device = "cpu" if integers else self.device.name
        return open_session(program.serialize(), options, device, self.config)

    def _options(self, threads: int) -> ort.SessionOptions:
        options = ort.SessionOptions()
        if self._global_pool:
            options.use_per_session_threads = False
        else:
            options.intra_op_num_threads = threads
        # Memory patterns are remembered for every shape ever seen.
        options.enable_mem_pattern = False
        options.log_severity_level = 4
        options.add_session_config_entry("session.use_env_allocators", "1")
        return options


@cache
def _share_one_arena() -> None:
    """Otherwise each session would keep an arena as large as its own largest run."""
    memory = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    # At the cap an allocation raises, where the kernel would end the whole process.
    ort.create_and_register_allocator(memory, ort.OrtArenaCfg({"max_mem": memory_quota()}))


_lock = threading.Lock()
_runtime: Runtime | None = None
_make_runtime: Callable[[], Runtime] = lambda: Runtime(RuntimeConfig())  # noqa: E731


def configure(make_runtime: Callable[[], Runtime]) -> None:
    """Say how to make the process's runtime, which happens on first use."""
    global _runtime, _make_runtime
    with _lock:
        _runtime, _make_runtime = None, make_runtime


def get_runtime() -> Runtime:
    global _runtime
    if _runtime is None:
        with _lock:
            if _runtime is None:
                _runtime = _make_runtime()
    return _runtime


@contextmanager
def use_runtime(runtime: Runtime) -> Iterator[Runtime]:
    """Replace the process's runtime for a while."""
    global _runtime
    previous, _runtime = _runtime, runtime
    try:
        yield runtime
    finally:
        _runtime = previous
