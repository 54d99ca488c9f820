"""Everything that touches ONNX Runtime: devices, sessions, graphs and threads."""

from tensorserve.kernels.runtime.config import RuntimeConfig
from tensorserve.kernels.runtime.default import configure, get_runtime, use_runtime
from tensorserve.kernels.runtime.device import Device, Target
from tensorserve.kernels.runtime.engine import Runtime
from tensorserve.kernels.runtime.faults import GraphError
from tensorserve.kernels.runtime.graph import ABSENT, Graph, Program, Value
from tensorserve.kernels.runtime.model_session import ModelSession
from tensorserve.kernels.runtime.tensors import DeviceTensor, Tensor, to_host

__all__ = [
    "ABSENT",
    "Device",
    "DeviceTensor",
    "Graph",
    "GraphError",
    "ModelSession",
    "Program",
    "Runtime",
    "RuntimeConfig",
    "Target",
    "Tensor",
    "Value",
    "configure",
    "get_runtime",
    "to_host",
    "use_runtime",
]
