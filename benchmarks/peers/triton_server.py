"""python triton_server.py PORT MODEL.onnx"""

import sys

import numpy as np
import onnxruntime as ort
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig

port, session = int(sys.argv[1]), ort.InferenceSession(sys.argv[2])


def pool(requests):
    return [{"output": session.run(None, {"x0": request["x"]})[0]} for request in requests]


config = TritonConfig(
    http_address="127.0.0.1", http_port=port, allow_grpc=False, allow_metrics=False
)
with Triton(config=config) as triton:
    inputs, outputs = (
        [Tensor(name=name, dtype=np.float32, shape=(-1,) * 5)] for name in ("x", "output")
    )
    triton.bind("avg_pool3d", pool, inputs, outputs, config=ModelConfig(batching=False))
    triton.serve()
