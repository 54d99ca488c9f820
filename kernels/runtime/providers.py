"""Choosing a device and opening sessions on it, with none of ONNX Runtime's quiet fallbacks."""

import logging
from pathlib import Path
from typing import Literal, NamedTuple

import onnxruntime as ort

from tensorserve.kernels.errors import DeviceError
from tensorserve.kernels.runtime.config import RuntimeConfig
from tensorserve.kernels.runtime.graph import Graph

logger = logging.getLogger("tensorserve")

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"


class Device(NamedTuple):
    name: Literal["cpu", "cuda"]
    reason: str


def choose_device(config: RuntimeConfig) -> Device:
    if config.device == "cpu":
        return Device("cpu", "it was asked for")
    fault = _cuda_fault(config)
    if fault is None:
        return Device("cuda", "CUDA ran a test graph")
    if config.device == "cuda":
        raise DeviceError(f"cannot use CUDA: {fault}. Use --device cpu to run without it", "device")
    return Device("cpu", fault)


def open_session(
    model: bytes | Path, options: ort.SessionOptions, device: str, config: RuntimeConfig
) -> ort.InferenceSession:
    if device == "cpu":
        return ort.InferenceSession(model, options, providers=[CPU], enable_fallback=False)
    # An exhaustive search for convolution algorithms would be repeated for every new length.
    cuda = {"use_tf32": int(config.cuda_tf32), "cudnn_conv_algo_search": "HEURISTIC"}
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = ort.InferenceSession(
        model, options, providers=[(CUDA, cuda), CPU], enable_fallback=False
    )
    if CUDA not in session.get_providers():
        raise DeviceError(
            "the CUDA provider did not load; it needs an NVIDIA GPU and driver, CUDA 13 and cuDNN 9"
        )
    on_cpu = {
        node.get_op_type()
        for part in session.get_provider_graph_assignment_info()
        if part.ep_name == CPU
        for node in part.get_nodes()
    }
    if on_cpu:
        logger.warning("ONNX Runtime placed these operators on the CPU: %s", sorted(on_cpu))
    return session


def _cuda_fault(config: RuntimeConfig) -> str | None:
    if CUDA not in ort.get_available_providers():
        return (
            "this ONNX Runtime has no CUDA provider; "
            "replace onnxruntime with onnxruntime-gpu[cuda,cudnn]"
        )
    ort.preload_dlls()
    graph = Graph()
    ones = graph.constant([[1.0]], "float32")
    probe = graph.finish(graph.op("MatMul", ones, ones))
    try:
        session = open_session(probe.serialize(), ort.SessionOptions(), "cuda", config)
        session.run(None, probe.constants)
    except Exception as error:  # ONNX Runtime's errors share no narrower base class.
        return " ".join(str(error).split())
    return None
