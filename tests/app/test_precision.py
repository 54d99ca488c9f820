"""WaveFlow's `precision` on each of the server's interfaces."""

import io

import numpy as np
import tritonclient.grpc

from tensorserve import WaveFlow
from tests.makers import npy, random_mel, triton_inputs


def test_int8_gives_the_same_audio_on_every_interface(server, triton):
    mel, parameters = random_mel(6), {"seed": 2, "precision": "int8"}
    expected = WaveFlow.load().synthesize(mel, **parameters)
    assert not np.allclose(expected, WaveFlow.load().synthesize(mel, seed=2), atol=1e-4)

    headers = dict.fromkeys(("Content-Type", "Accept"), "application/x-npy")
    path = "/v1/models/waveflow/synthesize"
    v1 = server.post(path, params=parameters, content=npy(mel), headers=headers)
    v2 = triton.infer("waveflow", triton_inputs({"mel": mel}), parameters=parameters)
    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
        given = tritonclient.grpc.InferInput("mel", mel.shape, "FP32").set_data_from_numpy(mel)
        grpc = client.infer("waveflow", [given], parameters=parameters)
    for audio in np.load(io.BytesIO(v1.content)), v2.as_numpy("audio"), grpc.as_numpy("audio"):
        np.testing.assert_array_equal(audio, expected)
