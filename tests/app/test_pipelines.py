"""Pipelines and Triton's ensembles."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
import tritonclient.http

import tensorserve
from tensorserve.kernels.errors import ModelError
from tensorserve.kernels.runtime import get_runtime
from tensorserve.models.repository.catalog import Catalog, Entry
from tensorserve.models.repository.loading import load_versions
from tests.makers import (
    npy,
    random_mel,
    triton_inputs,
    write_lookup,
    write_onnx,
    write_pipeline,
    write_scaler,
)
from tests.processes import running_server, wait_until

ONES = {"x": [[1, 1]]}
TEMPLATES = np.random.default_rng(0).standard_normal((5, 8, 8, 8), np.float32)
ENSEMBLE = """
name: "ensemble" platform: "ensemble" max_batch_size: 4
input [{ name: "IN" data_type: TYPE_FP32 dims: [1, 2] reshape { shape: [2] } }]
output [{ name: "OUT" data_type: TYPE_FP32 dims: [2] }]
ensemble_scheduling { step [
  { model_name: "labelled" model_version: -1
    input_map { key: "x" value: "half" } output_map { key: "y" value: "OUT" } },
  { model_name: "%s" model_version: 1
    input_map { key: "x" value: "IN" } output_map { key: "y" value: "half" } } ] }
"""


def step(model, inputs, outputs, **more):
    return {"model": model, "inputs": inputs, "outputs": outputs, **more}


def scaling(source="x", target="y", model="scale", **more):
    return step(model, {"x": source}, {"y": target}, **more)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("pipelines")
    write_scaler(root / "scale", 2)
    write_scaler(root / "labelled", 3, config='output { name: "y" label_filename: "names" }')
    (root / "labelled" / "names").write_text("left\nright")
    write_lookup(root / "lookup", "max_batch_size: 8")
    write_lookup(
        root / "paired",
        "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 99000000 }",
    )
    shrink = step("pool", {"x": "volume"}, {"output": "small"}, parameters={"output_size": [8] * 3})
    match = step(
        "einsum",
        {"b": "small", "a": "templates"},
        {"output": "scores"},
        parameters={"equation": "dhw,ndhw->n"},
    )
    write_pipeline(root / "match", [match, shrink], ["volume"], ["scores"], templates=TEMPLATES)
    write_pipeline(root / "chain", [scaling(target="half"), scaling("half")])
    write_pipeline(root / "a_nest", [scaling(model="chain", target="half"), scaling("half")])
    write_pipeline(root / "look", [step("lookup", {"index": "x"}, {"value": "y"})])
    both = [step("paired", {"index": name}, {"value": name.upper()}) for name in "ab"]
    write_pipeline(root / "fork", both, ["a", "b"], ["A", "B"])
    speak = step("waveflow", {"mel": "mel"}, {"audio": "speech"})
    hear = step(
        "waveflow", {"audio": "x"}, {"mel": "mel"}, task="mel", parameters={"sample_rate": 22050}
    )
    write_pipeline(root / "revoice", [hear, speak], outputs=["speech"], parameters=["seed"])
    write_pipeline(root / "speak", [speak], ["mel"], ["speech"])
    for name, second in (("ensemble", "scale"), ("scripted", "script")):
        (root / name).mkdir()
        (root / name / "config.pbtxt").write_text(ENSEMBLE % second)
    (root / "script" / "1").mkdir(parents=True)
    (root / "script" / "1" / "model.py").touch()
    with running_server(model_repository=root, model_control=True, max_requests=12) as running:
        running.root = root
        yield running
        assert running.metric("tensorserve_bytes_in_flight") == 0


def infer(server, model, **request):
    return server.post(f"/v1/models/{model}/infer", **request)


def test_operations_chain_with_a_stored_tensor_and_tell_their_times(server):
    volume = np.random.default_rng(1).integers(-1000, 1000, (16, 24, 32), np.int16)
    response = infer(
        server, "match", content=npy(volume), headers={"Content-Type": "application/x-npy"}
    )
    small = volume.reshape(8, 2, 8, 3, 8, 4).mean((1, 3, 5))
    expected = np.einsum("dhw,ndhw->n", small, TEMPLATES)
    np.testing.assert_allclose(response.json()["scores"]["data"], expected, atol=0.01)
    assert response.headers["Server-Timing"].count("step;desc=") == 2


def test_a_pipeline_takes_its_types_from_its_steps_and_may_be_a_step(server):
    assert infer(server, "a_nest", json=ONES).json()["y"] == {
        "dtype": "float32",
        "shape": [1, 2],
        "data": [[8, 8]],
    }
    assert server.get("/v2/models/a_nest").json()["inputs"] == [
        {"name": "x", "datatype": "FP32", "shape": [-1, 2]}
    ]


def test_an_uploads_own_rate_and_the_callers_seed_reach_their_steps(server):
    tone = np.sin(np.arange(8000, dtype=np.float32) / 9) / 2
    soundfile.write(file := io.BytesIO(), tone, 44100, "FLOAT", format="WAV")
    headers = dict.fromkeys(("Content-Type", "Accept"), "audio/wav")
    response = server.post(
        "/v1/models/revoice/infer?seed=5", content=file.getvalue(), headers=headers
    )
    voice = tensorserve.WaveFlow.load()
    expected = voice.synthesize(voice.mel(tone, 44100).mel, seed=5).clip(-1, 1)
    np.testing.assert_allclose(soundfile.read(io.BytesIO(response.content))[0], expected, 0, 2e-4)
    assert response.headers["Tensorserve-Seed"] == "5"


def test_independent_steps_run_side_by_side(server):
    # Their model waits for a second request, so one after the other they would never end.
    reply = infer(
        server, "fork", json={"a": [1], "b": [2]}, headers={"Tensorserve-Timeout": "20"}
    ).json()
    assert (reply["A"]["data"], reply["B"]["data"]) == ([2], [4])


def test_steps_batch_with_other_traffic_and_a_full_server_does_not_deadlock(server):
    runs = server.metric('tensorserve_batch_size_count{model="lookup"')

    def ask(index):
        name, request = ("look", {"x": [index]}) if index % 4 else ("lookup", {"index": [index]})
        [output] = infer(server, name, json=request).json().values()
        return output["data"]

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(ask, range(24))) == [[2 * index] for index in range(24)]
    assert server.metric('tensorserve_batch_size_count{model="lookup"') - runs < 24


def test_an_error_names_its_step_and_the_pipelines_own_tensor(server):
    refused = infer(server, "chain", json={"x": [[1, 2, 3]]})
    assert (refused.status_code, refused.json()["field"]) == (422, "x")
    assert refused.json()["error"].startswith("step 1 (scale): x must have the shape")
    forked = infer(server, "fork", json={"a": [1], "b": [500]})
    assert (forked.status_code, forked.json()["error"][:15]) == (422, "step 2 (paired)")


def test_one_deadline_stops_a_running_step(server):
    headers = {"Content-Type": "application/x-npy", "Tensorserve-Timeout": "0.3"}
    assert infer(server, "speak", content=npy(random_mel(4000)), headers=headers).status_code == 504
    assert server.metric('tensorserve_failures_total{model="waveflow",reason="deadline"') == 1


def test_an_ensemble_loads_unchanged_and_one_with_a_python_step_blocks_nothing(server):
    with tritonclient.http.InferenceServerClient(server.address) as client:
        inputs = triton_inputs({"IN": np.float32([[[1, 2]]])})
        assert client.infer("ensemble", inputs, parameters={"own": 1}).as_numpy("OUT").tolist() == [
            [6, 12]
        ]
        top = [tritonclient.http.InferRequestedOutput("OUT", class_count=1)]
        assert client.infer("ensemble", inputs, outputs=top).as_numpy("OUT").tolist() == [
            [b"12.000000:1:right"]
        ]
        config = client.get_model_config("ensemble")
        assert (config["platform"], config["input"][0]["dims"]) == ("ensemble", [1, 2])
        assert len(config["ensemble_scheduling"]["step"]) == 2
    assert "max_batch_size" in infer(server, "ensemble", json={"IN": [[[1, 2]]] * 5}).text
    assert "Python" in server.get("/v2/models/scripted").json()["error"]


def test_a_reloaded_step_takes_effect_and_fails_no_request(server):
    def control(name, action):
        assert server.post(f"/v2/repository/models/{name}/{action}").is_success

    def answers_until(last):
        seen = []
        while seen[-1:] != [last]:
            seen.append(infer(server, "chain", json=ONES).json()["y"]["data"][0][0])
        return seen

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(answers_until, 25)
        write_scaler(server.root / "scale", 5, 2)
        control("scale", "load")
        assert asking.result(30) == sorted(asking.result())
    control("scale", "unload")
    missing = infer(server, "chain", json=ONES)
    assert (missing.status_code, "step 1 (scale)" in missing.text) == (500, True)
    control("a_nest", "load")
    assert infer(server, "a_nest", json=ONES).json()["y"]["data"] == [[125, 125]]


def test_a_replacement_worker_gets_a_pipeline_whose_step_is_unloaded(tmp_path):
    write_scaler(tmp_path / "scale", 2)
    write_pipeline(tmp_path / "chain", [scaling()])
    with running_server(model_repository=tmp_path, model_control=True, workers=2) as server:
        server.client.headers["Connection"] = "close"
        wait_until(lambda: server.log.count("] Ready") == 2)
        assert server.post("/v2/repository/models/scale/unload").is_success
        for worker in server.workers():
            worker.kill()
        wait_until(lambda: server.log.count("] Ready") == 4)
        assert server.post("/v2/repository/models/scale/load").is_success
        assert infer(server, "chain", json=ONES).json()["y"]["data"] == [[2, 2]]


@pytest.fixture(scope="module")
def catalog(tmp_path_factory):
    root, models = tmp_path_factory.mktemp("steps"), Catalog()
    write_scaler(root / "scale", 2)
    write_onnx(root / "count", "g (float[N, 2] x) => (int64[2] y) { y = Shape(x) }")
    write_onnx(root / "wide", "g (float[N, 3] x) => (float[N, 3] y) { y = Neg(x) }")
    write_scaler(root / "tried", 2)
    write_pipeline(root / "outer", [scaling(model="tried")])
    for name in ("scale", "count", "wide", "tried", "outer"):
        models.entries[name] = Entry(
            load_versions(name, root / name, get_runtime(), models.get).served
        )
    return models


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ([scaling("b", "a"), scaling("a", "b"), scaling()], "form a cycle: step"),
        ([scaling(model="outer")], "cycle: tried -> outer -> tried"),
        ([scaling(model="absent")], r"step 1 \(absent\): there is no model"),
        ([scaling(version=3)], "no version '3'"),
        ([scaling(task="sing")], "cannot 'sing'"),
        ([scaling("typo")], "'typo' is no input"),
        ([scaling(target="z")], "'y' is no input"),
        ([scaling(), scaling()], "makes 'y', which exists"),
        ([step("scale", {"z": "x"}, {"y": "y"})], "no input 'z'"),
        ([step("scale", {}, {"y": "y"})], "nothing is mapped to its input 'x'"),
        ([step("scale", {"x": "x"}, {"z": "y"})], "no output 'z'"),
        ([scaling(target="n", model="count"), scaling("n")], "'n' is int64, but x must be float32"),
        ([scaling(target="a"), scaling("doubles")], "'doubles' is float64"),
        ([scaling(target="a"), scaling("a", model="wide")], r"has the shape \[-1, 2\]"),
        (
            [step("pool", {"x": "x"}, {"output": "y"}, parameters={"kernel": 2})],
            "unknown parameter",
        ),
        ([{"model": "scale"}], "steps.0.outputs"),
    ],
)
def test_a_pipeline_that_cannot_work_is_refused_at_load(catalog, tmp_path, steps, cause):
    write_pipeline(tmp_path, steps, doubles=np.ones((1, 2)))
    with pytest.raises(ModelError, match=cause):
        load_versions("tried", tmp_path, get_runtime(), catalog.get)
