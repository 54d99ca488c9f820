"""What devices with memory of their own have in common."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnxruntime as ort

from tensorserve.kernels.arrays import FLOAT32, Array, DType, Shape, contiguous
from tensorserve.kernels.errors import DeviceError, DeviceMemoryError
from tensorserve.kernels.runtime.device import CPU, Device, session_options
from tensorserve.kernels.runtime.faults import explain
from tensorserve.kernels.runtime.forks import abandon_in_child
from tensorserve.kernels.runtime.graph import Graph
from tensorserve.kernels.runtime.sessions import Feeds, Session
from tensorserve.kernels.runtime.tensors import (
    BFLOAT16,
    DeviceTensor,
    Tensor,
    host_array,
    to_host,
)

T = TypeVar("T")

MAX_GPU_RANK = 8
"""CUDA's kernels keep shapes and strides in arrays of this length."""
MAX_GPU_ELEMENTS = 2**31 - 1
"""Kernels count elements in 32 bits, and not all of them check."""


class Gpu(Device, ABC):
    provider: str
    floats: frozenset[DType]
    """The float types that it computes in."""
    turn: AbstractContextManager[Any] = nullcontext()
    """Held for each use of the device."""

    def __init__(self, reason: str, index: int) -> None:
        super().__init__(reason)
        self.index = index
        self._process = os.getpid()

    @abstractmethod
    def _open(self, model: bytes | Path, options: ort.SessionOptions) -> ort.InferenceSession: ...

    @abstractmethod
    def _upload(self, array: Array) -> ort.OrtValue: ...

    def _check_operators(self, operators: set[str]) -> None:
        """Refuse a graph that would fail in a run, given the operators placed on the device."""

    def computes(self, dtypes: Iterable[DType]) -> bool:
        # Matrix products exist only for floats, and moving integers is not worth the transfers.
        floats = {dtype for dtype in dtypes if dtype.kind == "f"}
        return bool(floats) and floats <= self.floats

    def open(self, model: bytes | Path, options: ort.SessionOptions) -> Session:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        onnx = self.attempt(lambda: self._open(model, options))
        placed: dict[str, set[str]] = {CPU: set(), self.provider: set()}
        for part in onnx.get_provider_graph_assignment_info():
            placed[part.ep_name].update(node.op_type for node in part.get_nodes())
        self._check_operators(placed[self.provider])
        session = GpuSession(onnx, self, placed[CPU])
        abandon_in_child(session)
        return session

    def hold(self, array: Array) -> Tensor:
        if array.dtype.hasobject or array.dtype == BFLOAT16 or not array.size:
            # These have no direct way up. A run that reads them takes them along.
            return contiguous(array)
        return self.wrap(self.attempt(lambda: self._upload(contiguous(array))))

    def wrap(self, value: ort.OrtValue) -> DeviceTensor:
        return DeviceTensor(value, self.name, self._download)

    def attempt(self, work: Callable[[], T]) -> T:
        """Do work on the device, once more if memory was short only for being held in pieces."""
        if os.getpid() != self._process:
            raise DeviceError(
                "a GPU cannot be used in a process forked after it was opened; start processes "
                "with the spawn method, or set TENSORSERVE_DEVICE=cpu"
            )
        try:
            return self._once(work)
        except DeviceMemoryError:
            self.trim()
        return self._once(work)

    def probe(self) -> None:
        """A provider can load and still lack code for this GPU, so run one of its own kernels."""
        graph = Graph()
        x = graph.input(FLOAT32)
        program = graph.finish(graph.op("Neg", graph.op("MatMul", x, x)))
        session = self.open(program.serialize(), session_options())
        if not isinstance(session, GpuSession) or session.on_cpu:
            raise DeviceError("the provider did not take a test graph")
        session.run(program.outputs, {x: np.ones((2, 2), FLOAT32)})

    def _once(self, work: Callable[[], T]) -> T:
        try:
            with self.turn:
                return work()
        except Exception as error:  # ONNX Runtime's errors share no narrower base class.
            raise explain(error, self.name) from None

    def _download(self, tensor: DeviceTensor) -> Array:
        if not tensor.nbytes:
            return np.empty(tensor.shape, tensor.dtype)
        if tensor.dtype != BFLOAT16:
            return self.attempt(lambda: host_array(tensor.value))
        # NumPy has no such type for ONNX Runtime to copy into, so a graph brings it down.
        graph = Graph()
        program = graph.finish(graph.op("Identity", x := graph.input(BFLOAT16)))
        session = self.open(program.serialize(), session_options())
        return to_host(session.run_bound(program.outputs, {x: tensor}, ())[0])


class GpuSession(Session):
    def __init__(self, onnx: ort.InferenceSession, device: Gpu, on_cpu: set[str]) -> None:
        super().__init__(onnx)
        self._device = device
        self.on_cpu = on_cpu
        """The operators that ONNX Runtime left to the CPU."""

    def run(
        self, outputs: Sequence[str], feeds: Feeds, options: ort.RunOptions | None = None
    ) -> list[Array]:
        values = {name: x.value if isinstance(x, DeviceTensor) else x for name, x in feeds.items()}
        return self._device.attempt(lambda: self._run(outputs, values, options))

    def run_bound(
        self,
        outputs: Sequence[str],
        feeds: Feeds,
        resident: Collection[str],
        options: ort.RunOptions | None = None,
    ) -> list[Tensor]:
        device = self._device
        places = dict.fromkeys(resident, (device.name, device.index))

        def run() -> list[Tensor]:
            return [
                host_array(value) if value.device_name() == "cpu" else device.wrap(value)
                for value in self._run_values(outputs, feeds, places, options)
            ]

        return device.attempt(run)

    def run_into(
        self, outputs: Sequence[str], feeds: Feeds, out: Array, shape: Shape
    ) -> list[Array]:
        first, *others = self.run(outputs, feeds)
        out[...] = first.reshape(out.shape)
        return others
