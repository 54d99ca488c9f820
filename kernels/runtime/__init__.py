"""Everything that touches ONNX Runtime: devices, sessions, graphs and threads."""

from tensorserve.kernels.runtime.config import RuntimeConfig
from tensorserve.kernels.runtime.engine import Runtime, configure, get_runtime, use_runtime
from tensorserve.kernels.runtime.graph import Graph, Program, Value

__all__ = [
    "Graph",
    "Program",
    "Runtime",
    "RuntimeConfig",
    "Value",
    "configure",
    "get_runtime",
    "use_runtime",
]
