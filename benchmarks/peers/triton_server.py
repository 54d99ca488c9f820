"""python triton_server.py PORT GRPC_PORT NAME MODEL.onnx RANK"""

import sys

import numpy as np
import onnxruntime as ort
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig

port, grpc_port, name, graph, rank = sys.argv[1:]
session = ort.InferenceSession(graph)
[given] = [each.name for each in session.get_inputs()]
ranks = {"x": int(rank), "output": len(session.get_outputs()[0].shape) or int(rank)}


def infer(requests):
    return [{"output": session.run(None, {given: request["x"]})[0]} for request in requests]


config = TritonConfig(
    http_address="127.0.0.1",
    http_port=int(port),
    grpc_address="127.0.0.1",
    grpc_port=int(grpc_port),
    allow_metrics=False,
)
with Triton(config=config) as triton:
    inputs, outputs = (
        [Tensor(name=side, dtype=np.float32, shape=(-1,) * axes)] for side, axes in ranks.items()
    )
    triton.bind(name, infer, inputs, outputs, config=ModelConfig(batching=False))
    triton.serve()
