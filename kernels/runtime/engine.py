"""The runtime: a device, a session cache and the threads that use them."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import ModelProto

from tensorserve.kernels.arrays import Array, DType, Shape, contiguous
from tensorserve.kernels.runtime.choice import choose_device
from tensorserve.kernels.runtime.config import RuntimeConfig
from tensorserve.kernels.runtime.costs import SHORT_JOB_THREADS
from tensorserve.kernels.runtime.device import Device, session_options, start_global_pool
from tensorserve.kernels.runtime.faults import GraphError
from tensorserve.kernels.runtime.forks import abandon_in_child, restart_in_child
from tensorserve.kernels.runtime.gpu import GpuSession
from tensorserve.kernels.runtime.graph import Program
from tensorserve.kernels.runtime.model_files import ModelFiles
from tensorserve.kernels.runtime.model_session import ModelSession
from tensorserve.kernels.runtime.session_cache import SessionCache
from tensorserve.kernels.runtime.sessions import Session
from tensorserve.kernels.runtime.tensors import Tensor, to_host
from tensorserve.kernels.runtime.workers import Workers

logger = logging.getLogger("tensorserve")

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

    def __init__(
        self, config: RuntimeConfig, global_pool: bool = False, device: Device | None = None
    ) -> None:
        self.config = config
        if global_pool:
            start_global_pool(config.threads)
        self.device = device or choose_device(config)
        if device is None:
            logger.info("Using the device %s: %s", self.device.name, self.device.reason)
        self.target = self.device.target(1 if global_pool else config.threads)
        self.workers = Workers(self.target.threads)
        self._on_cpu = self.device.memory_bytes is None
        self.host: Runtime = (
            self if self._on_cpu else Runtime(config, global_pool, Device("it backs the GPU"))
        )
        """The runtime for what the device does not compute."""
        self.restart()
        restart_in_child(self)

    def restart(self) -> None:
        """Begin with no sessions. After a fork, the old ones' threads and locks are unusable."""
        count, size = self.config.session_cache_count, self.config.session_cache_bytes
        self._sessions = SessionCache(self._build_session, count, size)
        self._threaded_sessions = SessionCache(
            self._build_threaded_session, _THREADED_SESSIONS, size
        )
        abandon_in_child(self._sessions)
        abandon_in_child(self._threaded_sessions)

    def computing(self, *dtypes: DType) -> "Runtime":
        """The runtime to plan for and run on, for arithmetic in these types."""
        return self if self._on_cpu or self.device.computes(dtypes) else self.host

    def run(self, program: Program, *inputs: Tensor, threaded: bool = False) -> list[Array]:
        """`threaded` lets ONNX Runtime share the run out, for work too short to tile."""
        if self._on_cpu:
            session = (self._threaded_sessions if threaded else self._sessions).get(program)
            return session.run(program.outputs, program.feeds(inputs))  # type: ignore[arg-type]
        named: dict[str, Tensor] = dict(zip(program.inputs, inputs, strict=True))
        session, feeds = self._prepare(program, named)
        return session.run(program.outputs, feeds)

    def run_into(
        self, program: Program, inputs: Sequence[Array], out: Array, shape: Shape | None = None
    ) -> list[Array]:
        """Write the first output, of `shape` or of `out`'s, into `out`, and return the others."""
        if not out.flags.c_contiguous:
            first, *others = self.run(program, *inputs)
            out[...] = first.reshape(out.shape)
            return others
        session = self._sessions.get(program)
        return session.run_into(program.outputs, program.feeds(inputs), out, shape or out.shape)

    def run_named(self, program: Program, inputs: Mapping[Any, Array]) -> list[Array]:
        """Run on contiguous arrays by name, of which the program takes those that it needs."""
        feeds = {name: inputs[name] for name in program.inputs} | program.constants
        return self._sessions.get(program).run(program.outputs, feeds)

    def run_on_device(self, program: Program, inputs: Mapping[Any, Tensor]) -> list[Tensor]:
        """Run on named tensors and leave the results on the device, for a later run to read."""
        session, feeds = self._prepare(program, inputs)
        return session.run_bound(program.outputs, feeds, program.outputs)

    def to_device(self, array: Array) -> Tensor:
        return self.device.hold(array)

    def load_model(self, path: Path, graph: ModelProto | None = None) -> ModelSession:
        """Open a user's ONNX file, optimized and with ONNX Runtime's own threads.

        `graph` stands in for the file's own, and may refer to the same external data. Once this
        returns, no file is needed. It raises as `ModelSession.run` does.
        """
        options = session_options(self.config.threads)
        # An idle model's threads would otherwise spin on cores that other models need.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Weights inside the arena's regions would keep those from ever being given back.
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
        files = ModelFiles(path, graph)
        files.supply(options)
        try:
            session = self.device.open(files.model, options)
        except GraphError as error:
            raise GraphError(str(error).replace(f"{path.parent}/", "")) from None
        abandon_in_child(session)
        if isinstance(session, GpuSession) and session.on_cpu:
            # Arithmetic on shapes is routinely among them.
            logger.info("%s runs these on the CPU: %s", path, ", ".join(sorted(session.on_cpu)))
        return ModelSession(session)

    def trim(self) -> None:
        """Give unused memory back to the system, after a large job."""
        self.device.trim()
        if not self._on_cpu:
            self.host.trim()

    def cache_statistics(self) -> dict[str, int]:
        caches = [
            cache.statistics()
            for runtime in {self, self.host}
            for cache in (runtime._sessions, runtime._threaded_sessions)
        ]
        return {name: sum(cache[name] for cache in caches) for name in caches[0]}

    def _prepare(
        self, program: Program, inputs: Mapping[Any, Tensor]
    ) -> tuple[Session, dict[Any, Tensor]]:
        session = self._sessions.get(program)
        feeds: dict[Any, Tensor] = dict(program.constants)
        for name in program.inputs:
            x = inputs[name] if isinstance(session, GpuSession) else to_host(inputs[name])
            feeds[name] = contiguous(x) if isinstance(x, np.ndarray) else x
        return session, feeds

    def _build_session(self, program: Program) -> Session:
        return self._open_program(program, session_options())

    def _build_threaded_session(self, program: Program) -> Session:
        options = session_options(min(self.workers.threads, SHORT_JOB_THREADS))
        options.add_session_config_entry(
            "session.intra_op.spin_duration_us", str(_SPIN_MICROSECONDS)
        )
        return self._open_program(program, options)

    def _open_program(self, program: Program, options: ort.SessionOptions) -> Session:
        # Lowered graphs are already in their final form.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        device = self.device if self._on_cpu else self.computing(*program.result_dtypes).device
        session = device.open(program.serialize(), options)
        if isinstance(session, GpuSession) and session.on_cpu:
            logger.warning("These operators run on the CPU: %s", ", ".join(sorted(session.on_cpu)))
        return session
