"""python kserve_server.py PORT GRPC_PORT NAME MODEL.onnx RANK"""

import sys

import onnxruntime as ort
from kserve import InferOutput, InferResponse, Model, ModelServer

port, grpc_port, name, graph, rank = sys.argv[1:]
# KServe reads the command line too.
del sys.argv[1:]
session = ort.InferenceSession(graph)
[given] = [each.name for each in session.get_inputs()]


class Served(Model):
    async def predict(self, payload, headers=None):
        [result] = session.run(None, {given: payload.inputs[0].as_numpy()})
        output = InferOutput("output", list(result.shape), "FP32")
        output.set_data_from_numpy(
            result, binary_data=payload.use_binary_outputs or payload.from_grpc
        )
        return InferResponse(
            "0", self.name, [output], use_binary_outputs=payload.use_binary_outputs
        )


model = Served(name)
model.ready = True
ModelServer(http_port=int(port), grpc_port=int(grpc_port), enable_latency_logging=False).start(
    [model]
)
