import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.http
import tritonclient.http.aio
from prometheus_client.parser import text_string_to_metric_families

from tests.makers import DATA, binary_request, triton_inputs

X = np.arange(8, dtype=np.float32).reshape(1, 2, 2, 2)


def test_health_metadata_config_and_index(triton):
    assert (
        triton.is_server_live() and triton.is_server_ready() and triton.is_model_ready("scale", "2")
    )
    assert not triton.is_model_ready("engine") and not triton.is_model_ready("scale", "3")
    assert "binary_tensor_data" in triton.get_server_metadata()["extensions"]
    metadata = triton.get_model_metadata("scale")
    assert metadata["versions"] == ["2", "10"]
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 2]}]
    config = triton.get_model_config("lookup")
    assert (config["max_batch_size"], config["input"][0]["data_type"]) == (8, "TYPE_INT64")
    index = {entry["name"]: entry for entry in triton.get_model_repository_index()}
    assert (index["engine"]["state"], index["waveflow"]["state"]) == ("UNAVAILABLE", "READY")
    assert "tensorrt_plan" in index["engine"]["reason"]


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary", [True, False])
def test_sync_client_with_non_finite_values(triton, binary, compression):
    x = np.array([np.nan, np.inf, -np.inf, 1.5], np.float16)
    result = triton.infer(
        "shuffle_dim",
        triton_inputs({"x": x}, binary),
        outputs=[tritonclient.http.InferRequestedOutput("output", binary)],
        parameters={"axis": 0, "perm": "3,2,1,0"},
        request_id="r1",
        request_compression_algorithm=compression,
    )
    np.testing.assert_array_equal(result.as_numpy("output"), x[::-1], strict=True)
    assert (result.get_response()["id"], result.as_numpy("perm")) == ("r1", None)


def test_aio_client(server):
    case = np.load(DATA / "waveflow" / "g8_c8" / "case.npz")

    async def calls():
        async with tritonclient.http.aio.InferenceServerClient(server.address) as client:
            assert await client.is_server_ready()
            return await asyncio.gather(
                client.infer(
                    "avg_pool3d", triton_inputs({"x": X}), parameters={"kernel_size": "2,2,2"}
                ),
                client.infer("golden", triton_inputs({"mel": case["mel"], "z": case["z"]})),
                client.infer(
                    "golden",
                    triton_inputs({"mel": case["mel"], "audio": case["audio_in"]}),
                    parameters={"task": "encode"},
                ),
            )

    pooled, synthesized, encoded = asyncio.run(calls())
    assert pooled.as_numpy("output").item() == 3.5
    assert synthesized.as_numpy("sample_rate").item() == 22050
    np.testing.assert_allclose(synthesized.as_numpy("audio"), case["audio"], 0, 1e-4)
    np.testing.assert_allclose(encoded.as_numpy("z"), case["z_out"], 0, 1e-4)


def test_mixed_and_unaligned_tensors(triton):
    inputs = triton_inputs({"odd": np.array([1, 2, 3], np.int8), "wide": np.array([1.0, 10, 100])})
    inputs += triton_inputs({"text": np.array([2, 2, 2], np.int32)}, binary=False)
    assert (
        triton.infer("einsum", inputs, parameters={"equation": "i,i,i"}).as_numpy("output") == 642
    )


def test_versions_and_statistics(triton):
    inputs = triton_inputs({"x": np.ones((1, 2), np.float32)})
    before = triton.get_inference_statistics("scale", "2")["model_stats"][0]["inference_count"]
    assert triton.infer("scale", inputs).as_numpy("y").tolist() == [[10, 10]]
    assert triton.infer("scale", inputs, "2").as_numpy("y").tolist() == [[2, 2]]
    [after] = [
        s
        for s in triton.get_inference_statistics()["model_stats"]
        if (s["name"], s["version"]) == ("scale", "2")
    ]
    assert after["inference_count"] == before + 1


@pytest.mark.parametrize("binary", [True, False])
def test_string_tensors(triton, binary):
    tensors = {"a": np.array(["né[", ""], object), "b": np.array(["e", "\N{SNOWMAN}"], object)}
    joined = triton.infer("join", triton_inputs(tensors, binary)).as_numpy("c")
    assert [text.decode() for text in joined] == ["né[e", "\N{SNOWMAN}"]


def test_a_raw_request(server):
    headers = {"Inference-Header-Content-Length": "0"}
    response = server.post("/v2/models/scale/infer", content=X.tobytes(), headers=headers)
    assert response.content.endswith((X * 10).tobytes())


def test_greedy_decoding(triton):
    case = np.load(DATA / "decoder" / "beam_gru.npz")
    ids = triton.infer("gru", triton_inputs({"h": case["initial_states"]})).as_numpy("ids")
    assert ids[:, 0, 0].tolist() == case["step_ids"][:, 0, 0].tolist()


def test_batches_give_each_request_its_own_answer_or_error(server):
    def ask(index):
        tensor = {"name": "index", "datatype": "INT64", "shape": [2], "data": [index, 1]}
        return server.post("/v2/models/lookup/infer", json={"inputs": [tensor]})

    indices = [*range(12), 500, *range(12, 24)]
    with ThreadPoolExecutor(len(indices)) as pool:
        for index, response in zip(indices, pool.map(ask, indices), strict=True):
            if index == 500:
                assert (response.status_code, "out of data bounds" in response.text) == (400, True)
            else:
                assert response.json()["outputs"][0]["data"] == [2 * index, 2]
    batches = server.metric('tensorserve_batch_size_count{model="lookup"')
    assert (
        batches
        == server.metric('tensorserve_batch_size_bucket{le="8.0",model="lookup"')
        < len(indices)
    )


def changed(**changes):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 2]}
    return {"json": {"inputs": [tensor | changes.pop("tensor", {})], **changes}}


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"content": json.dumps(changed()["json"])[:-3]}, "not valid JSON"),
        (changed(tensor={"shape": [-1, 2]}), "0 or more"),
        (changed(tensor={"shape": [2, 1]}), "must have the shape"),
        (changed(tensor={"datatype": "FP64"}), "float32"),
        (changed(tensor={"name": "other"}), "unknown input"),
        (changed(tensor={"parameters": {"shared_memory_region": "a"}}), "not supported"),
        (changed(outputs=[{"name": "z"}]), "unknown output"),
        (changed(outputs=[{"name": "y", "parameters": {"classification": -1}}]), "equal to 0"),
        (changed(parameters={"sequence_id": 4}), "not supported"),
        (changed(inputs=[4]), "should be an object"),
        (changed(tensor={"datatype": "COMPLEX64"}), "no complex type"),
        ({"content": "{}", "headers": {"Inference-Header-Content-Length": "9"}}, "has 2 bytes"),
        (
            binary_request({"x": X[0, 0]})
            | {"content": binary_request({"x": X[0, 0]})["content"] + b"0"},
            "follow",
        ),
    ],
)
def test_invalid_requests_get_400(server, request_, cause):
    response = server.post("/v2/models/scale/infer", **request_)
    assert (response.status_code, cause in response.json()["error"]) == (400, True), response.text


def test_a_repeated_envelope_keeps_each_request_s_own_data_id_and_types(server):
    def pool(data, divisor, name):
        tensor = {"name": "x", "datatype": "FP32", "shape": [1, 1, 1, 1], "data": [data]}
        text = json.dumps({"id": name, "inputs": [tensor], "parameters": {"divisor_override": "?"}})
        return server.post("/v2/models/avg_pool3d/infer", content=text.replace('"?"', divisor))

    for data, divisor in ((3, "1"), (5, "1"), (7, "null")):
        reply = pool(data, divisor, f"r{data}").json()
        assert (reply["id"], reply["outputs"][0]["data"]) == (f"r{data}", [data])
    for divisor in ("true", "1.0", "1e999"):
        assert pool(3, divisor, "r").json()["field"] == "divisor_override"


def test_clients_own_parameters_are_ignored_by_a_model_and_refused_by_an_operation(server):
    mlserver = {"content_type": "np", "headers": None}
    request = changed(tensor={"parameters": mlserver}, parameters=mlserver | {"trace": "a"})
    assert server.post("/v2/models/scale/infer", **request).json()["outputs"][0]["data"] == [10, 20]
    request["json"]["parameters"] |= {"axis": 0, "priority": 2}
    refused = server.post("/v2/models/shuffle_dim/infer", **request)
    assert (refused.status_code, refused.json()["field"]) == (400, "trace")
    del request["json"]["parameters"]["trace"]
    assert server.post("/v2/models/shuffle_dim/infer", **request).status_code == 200


@pytest.mark.parametrize("binary", [True, False])
def test_classification_gives_tritons_strings(triton, binary):
    def classes(model, name, x, count):
        output = tritonclient.http.InferRequestedOutput(name, binary, class_count=count)
        got = triton.infer(model, triton_inputs({"x": x}), outputs=[output]).as_numpy(name)
        return got.astype(str).tolist()

    scores = np.float32([[1, 5, 10, 4], [np.nan, 0, 0, 7]])
    assert classes("fruit", "scores", scores, 2) == [
        ["10.000000:2:apple", "5.000000:1:pickle"],
        ["7.000000:3", "0.000000:1:pickle"],
    ]
    assert classes("scale", "y", np.float32([[1, 3]]), 9) == ["30.000000:1", "10.000000:0"]


def test_the_configuration_has_numbers_and_defaults_as_tritons_does(triton):
    config = triton.get_model_config("fruit")
    [given], [made] = config["input"], config["output"]
    assert (given["dims"], given["format"], given["optional"]) == ([4], "FORMAT_NONE", False)
    assert made["label_filename"] == "labels.txt"


def test_latency_is_counted_by_version_in_buckets_at_most_twice_apart(server, triton):
    triton.infer("scale", triton_inputs({"x": np.ones((1, 2), np.float32)}), "2")
    [family] = [
        each
        for each in text_string_to_metric_families(server.get("/metrics").text)
        if each.name == "tensorserve_request_seconds"
    ]
    own = [s for s in family.samples if (s.labels["model"], s.labels["version"]) == ("scale", "2")]
    bounds = np.array([float(s.labels["le"]) for s in own if "le" in s.labels][:-1])
    assert (bounds[1:] <= 2 * bounds[:-1]).all() and bounds[0] < 2e-4 and bounds[-1] > 900
    [statistics] = triton.get_inference_statistics("scale", "2")["model_stats"]
    [count] = [s.value for s in own if s.name.endswith("_count")]
    assert count == statistics["inference_stats"]["compute_output"]["count"] > 0
