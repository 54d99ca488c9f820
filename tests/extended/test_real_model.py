"""A published ONNX model, through both real clients, against ONNX Runtime itself."""

import subprocess

import numpy as np
import onnxruntime as ort
import pytest
import tritonclient.http

from tests.makers import minilm_inputs, triton_inputs, write_minilm
from tests.processes import environment, running_server

pytestmark = pytest.mark.extended

KSERVE_CLIENT = """
import asyncio, sys
import numpy as np
from kserve import InferenceRESTClient, InferInput, InferRequest, RESTConfig

async def main(url, given, result):
    client = InferenceRESTClient(RESTConfig(protocol="v2"))
    assert await client.is_server_live(url) and await client.is_server_ready(url)
    assert await client.is_model_ready(url, "minilm")
    outputs = []
    for binary in (True, False):
        inputs = []
        for name, array in np.load(given).items():
            inputs.append(InferInput(name, list(array.shape), "INT64"))
            inputs[-1].set_data_from_numpy(array, binary_data=binary)
        request = InferRequest("minilm", inputs, parameters={"binary_data_output": binary})
        response = await client.infer(url, request, model_name="minilm")
        outputs.append(response.outputs[0].as_numpy())
    np.save(result, outputs)

asyncio.run(main(*sys.argv[1:]))
"""


def test_minilm(tmp_path):
    graph = write_minilm(tmp_path / "repository" / "minilm", "max_batch_size: 32")
    tensors = minilm_inputs(batch=3, tokens=12)
    [expected] = ort.InferenceSession(graph, providers=["CPUExecutionProvider"]).run(None, tensors)
    np.savez(tmp_path / "inputs.npz", **tensors)
    python = environment("kserve", "kserve", "onnxruntime")
    with (
        running_server(model_repository=tmp_path / "repository") as server,
        tritonclient.http.InferenceServerClient(server.address) as client,
    ):
        got = client.infer("minilm", triton_inputs(tensors)).as_numpy("last_hidden_state")
        arguments = server.url, tmp_path / "inputs.npz", tmp_path / "kserve.npy"
        subprocess.run([python, "-c", KSERVE_CLIENT, *arguments], check=True)
    for answer in (got, *np.load(tmp_path / "kserve.npy")):
        np.testing.assert_allclose(answer, expected, 0, 1e-5)
