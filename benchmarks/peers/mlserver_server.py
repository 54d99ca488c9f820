"""python mlserver_server.py PORT MODEL.onnx"""

import sys

import onnxruntime as ort
import uvloop
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse

port, session = int(sys.argv[1]), ort.InferenceSession(sys.argv[2])


class Pool(MLModel):
    async def predict(self, payload):
        [result] = session.run(None, {"x0": NumpyCodec.decode_input(payload.inputs[0])})
        return InferenceResponse(
            model_name=self.name, outputs=[NumpyCodec.encode_output("output", result)]
        )


# Inference in the serving process, with no compression or debug log, is its fastest setting.
settings = Settings(
    host="127.0.0.1",
    http_port=port,
    grpc_port=0,
    metrics_port=0,
    parallel_workers=0,
    debug=False,
    gzip_enabled=False,
)


async def main():
    await MLServer(settings).start([ModelSettings(name="avg_pool3d", implementation=Pool)])


uvloop.run(main())
