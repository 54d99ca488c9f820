"""python kserve_server.py PORT MODEL.onnx"""

import sys

import onnxruntime as ort
from kserve import InferOutput, InferResponse, Model, ModelServer

port, graph = int(sys.argv.pop(1)), sys.argv.pop(1)
session = ort.InferenceSession(graph)


class Pool(Model):
    async def predict(self, payload, headers=None):
        [result] = session.run(None, {"x0": payload.inputs[0].as_numpy()})
        output = InferOutput("output", list(result.shape), "FP32")
        output.set_data_from_numpy(result, binary_data=payload.use_binary_outputs)
        return InferResponse(
            "0", self.name, [output], use_binary_outputs=payload.use_binary_outputs
        )


model = Pool("avg_pool3d")
model.ready = True
ModelServer(http_port=port, enable_grpc=False, enable_latency_logging=False).start([model])
