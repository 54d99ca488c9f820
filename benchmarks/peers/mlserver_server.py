"""python mlserver_server.py PORT GRPC_PORT NAME MODEL.onnx RANK"""

import sys

import onnxruntime as ort
import uvloop
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse

port, grpc_port, name, graph, rank = sys.argv[1:]
session = ort.InferenceSession(graph)
[given] = [each.name for each in session.get_inputs()]


class Served(MLModel):
    async def predict(self, payload):
        [result] = session.run(None, {given: NumpyCodec.decode_input(payload.inputs[0])})
        return InferenceResponse(
            model_name=self.name, outputs=[NumpyCodec.encode_output("output", result)]
        )


# Inference in the serving process, with no compression or debug log, is its fastest setting.
settings = Settings(
    host="127.0.0.1",
    http_port=int(port),
    grpc_port=int(grpc_port),
    metrics_port=0,
    parallel_workers=0,
    debug=False,
    gzip_enabled=False,
)


async def main():
    await MLServer(settings).start([ModelSettings(name=name, implementation=Served)])


uvloop.run(main())
