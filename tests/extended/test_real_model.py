"""Published models and real exporters, through real clients."""

import subprocess

import numpy as np
import onnxruntime as ort
import pytest
import tritonclient.http

from tensorserve.kernels.errors import InvalidValueError
from tensorserve.kernels.runtime import get_runtime
from tensorserve.models.repository.loading import load_versions
from tests.makers import minilm_inputs, triton_inputs, write_minilm, write_resnet18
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


def operation(folder):
    return load_versions("m", folder, get_runtime()).served["1"].default_operation


def assert_merges(model, requests):
    jobs = [model.plan(each, {}, get_runtime()) for each in requests]
    for job, merged in zip(jobs, jobs[0].batchable.run_together(requests), strict=True):
        for name, alone in job.run().items():
            np.testing.assert_allclose(merged[name], alone, 0, 1e-4)


def test_float_minilm_merges_and_blames_bad_tokens_on_the_caller(tmp_path):
    write_minilm(tmp_path, "max_batch_size: 32")
    model, tensors = operation(tmp_path), minilm_inputs(4, 12)
    assert_merges(model, [{name: x[[row]] for name, x in tensors.items()} for row in range(4)])
    for bad in (
        minilm_inputs(1, 600),
        tensors | {"input_ids": tensors["input_ids"] * 1000},
        tensors | {"attention_mask": tensors["attention_mask"][:, :5]},
    ):
        with pytest.raises(InvalidValueError, match="failed on this input"):
            model.call(bad, {})


def test_minilm_pads_and_gives_each_caller_its_own_shape(tmp_path):
    write_minilm(tmp_path, "max_batch_size: 32")
    assert_merges(
        operation(tmp_path), [minilm_inputs(*each) for each in ((1, 9), (2, 63), (1, 128))]
    )


def test_dynamically_quantized_minilm_runs_alone(tmp_path, caplog):
    write_minilm(tmp_path, "max_batch_size: 32", "model_quantized.onnx")
    assert operation(tmp_path).plan(minilm_inputs(1, 12), {}, get_runtime()).batchable is None
    assert "DynamicQuantizeLinear" in caplog.text


def test_resnet_merges(tmp_path):
    write_resnet18(tmp_path, "max_batch_size: 8")
    images = np.random.default_rng(0).standard_normal((3, 1, 3, 224, 224), np.float32)
    assert_merges(operation(tmp_path), [{"x": image} for image in images])


def test_a_scikit_learn_classifier_as_exported(tmp_path):
    from skl2onnx import to_onnx
    from sklearn.datasets import load_iris
    from sklearn.linear_model import LogisticRegression

    x, y = load_iris(return_X_y=True)
    x, y = x.astype(np.float32), np.array(["zebra", "ant", "moth"])[y]
    classifier = LogisticRegression(max_iter=999).fit(x, y)
    (tmp_path / "iris" / "1").mkdir(parents=True)
    exported = to_onnx(classifier, x[:1]).SerializeToString()
    (tmp_path / "iris" / "1" / "model.onnx").write_bytes(exported)
    with (
        running_server(model_repository=tmp_path) as server,
        tritonclient.http.InferenceServerClient(server.address) as client,
    ):
        result = client.infer("iris", triton_inputs({"X": x}))
    probabilities = result.as_numpy("output_probability")
    np.testing.assert_allclose(probabilities, classifier.predict_proba(x), 0, 1e-5)
    assert list(map(bytes.decode, result.as_numpy("output_label"))) == list(classifier.predict(x))
