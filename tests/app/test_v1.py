import gzip
import io
import json
import wave

import numpy as np
import pytest
import soundfile

from tensorserve.http import v1, v2
from tests.makers import DATA, decibels, npy, random_mel

NPY, NPZ = "application/x-npy", "application/x-npz"


def echo(server, tensor):
    """Send a tensor, given as JSON text, through a transpose that changes nothing."""
    return server.post("/v1/einsum", content=f'{{"equation": "...", "operands": [{tensor}]}}')


def npz(**arrays):
    np.savez_compressed(file := io.BytesIO(), **arrays)
    return file.getvalue()


def samples(response):
    assert response.headers["content-type"] == "audio/wav"
    with wave.open(io.BytesIO(response.content)) as file:
        frames = file.readframes(file.getnframes())
        assert (file.getframerate(), len(frames)) == (22050, 2 * file.getnframes())
    return np.frombuffer(frames, "<i2") / 32768


def test_every_example_in_the_openapi_document_works(server):
    document = server.get("/openapi.json").json()
    kernel = document["paths"]["/v1/avg_pool3d"]["post"]["requestBody"]["content"][
        "application/json"
    ]
    assert kernel["schema"]["properties"]["kernel_size"]["anyOf"][0]["maximum"] == 255
    tried = set()
    for path, item in document["paths"].items():
        post = item.get("post", {})
        if "repository" in path or not post:
            continue
        names = {
            each["name"]: each["example"] for each in post["parameters"] if each["in"] == "path"
        }
        body = post["requestBody"]["content"]["application/json"]
        example = body.get("example") or body["examples"]["chain"]["value"]
        response = server.post(path.format(**names), json=example)
        assert response.status_code == 200, (path, response.text)
        tried.add(path)
    assert {"/v1/pool", "/v1/einsum/plan", "/v1/models/{name}/infer"} < tried


def test_the_document_has_every_route_and_a_schema_for_every_success(server):
    paths = server.get("/openapi.json").json()["paths"]
    routes = {
        each.path for router in (v1, v2) for each in router.router.routes + router.TENSOR_ROUTES
    }
    assert {path for path in routes if "{task}" not in path} < paths.keys()
    for path, item in paths.items():
        [entry] = item.values()
        assert any(each["schema"] for each in entry["responses"]["200"]["content"].values()), path


@pytest.mark.parametrize(
    ("content", "status", "cause"),
    [
        ("{", 400, "not valid JSON"),
        (b'"\xff"', 400, "not valid JSON"),
        ("[" * 9999, 400, "not valid JSON"),
        ("[]", 400, "one JSON object"),
        ('{"equation": "i", "shapes": [[1]], "other": 1}', 422, "equation, "),
        ('{"equation": "i", "shapes": [["1"]]}', 422, "shapes"),
        (json.dumps({"equation": "...,...", "shapes": [[2**62] * 18] * 2}), 422, "shapes"),
    ],
)
def test_a_route_without_tensors_has_the_same_errors(server, content, status, cause):
    response = server.post("/v1/einsum/plan", content=content)
    assert (response.status_code, cause in response.text) == (status, True), response.text


def test_complex_tensors_travel_on_v1_and_are_refused_by_name_on_v2(server):
    x = {"dtype": "complex64", "data": [[1, 2], [0, 1]]}
    reply = server.post("/v1/einsum", json={"equation": "i,i", "operands": [x, x]}).json()
    assert reply["output"] == {"dtype": "complex64", "shape": [], "data": [-4, 4]}
    tensor = {"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}
    request = {"inputs": [tensor], "parameters": {"equation": "i->", "dtype": "complex64"}}
    assert server.post("/v2/models/einsum/infer", json=request).status_code == 400


@pytest.mark.parametrize("count", [3, 900])
@pytest.mark.parametrize(
    "dtype", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
)
def test_values_survive_the_trip_exactly(server, dtype, count):
    size = np.dtype(dtype).itemsize
    x = np.frombuffer(np.random.default_rng(0).bytes(2 * count * size), dtype).reshape(2, count)
    x = x.view("u1") > 127 if dtype == "?" else x
    for data in (x.tolist(), x.ravel().tolist()):
        tensor = json.dumps({"dtype": x.dtype.name, "shape": x.shape, "data": data})
        output = echo(server, tensor).json()["output"]
        np.testing.assert_array_equal(np.array(output["data"], output["dtype"]), x, strict=True)


@pytest.mark.parametrize(
    ("tensor", "dtype", "data"),
    [
        ('[1, NaN, "Infinity", -Infinity]', "float64", [1, "NaN", "Infinity", "-Infinity"]),
        ('"NaN"', "float64", "NaN"),
        ("7", "int64", 7),
        ("[true, false]", "bool", [True, False]),
        (str([2**63] * 200), "uint64", [2**63] * 200),
        (str([1] * 900 + [0.5]), "float64", [1] * 900 + [0.5]),
        ("[[], []]", "float64", [[], []]),
        ('{"dtype": "int8", "data": [2.0]}', "int8", [2]),
    ],
)
def test_bare_values_are_typed_as_numpy_types_them(server, tensor, dtype, data):
    output = echo(server, tensor).json()["output"]
    assert (output["dtype"], output["data"]) == (dtype, data)


@pytest.mark.parametrize("padding", ["", "1, " * 900], ids=["short", "long"])
@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        ("[[%s1, 2], [3]]", "ragged"),
        ("[%s1, [2]]", "ragged"),
        ("[%s1, [2, 3], []]", "ragged"),
        ("[%s1, null]", "None"),
        ('[%s1, "2"]', "'2'"),
        ("[%s1e999]", "cannot hold"),
        ("[%s99999999999999999999]", "cannot hold"),
        ('{"dtype": "uint8", "data": [%s256]}', "cannot hold"),
        ('{"dtype": "uint64", "data": [%s-1]}', "cannot hold"),
        ('{"dtype": "int32", "data": [%s1.5]}', "cannot hold"),
        ('{"dtype": "float16", "data": [%s1e6]}', "cannot hold"),
        ('{"dtype": "float32", "data": [%strue]}', "True"),
        ('{"dtype": "bool", "data": [%s2]}', "cannot hold"),
        ('{"dtype": "complex64", "data": [%s1]}', "imaginary"),
        ('{"dtype": "float128", "data": [%s1]}', "dtype"),
        ('{"shape": [2], "data": [%s1]}', "shape"),
        ('{"shape": [-1], "data": [%s1]}', "shape"),
    ],
)
def test_bad_tensors_are_refused_on_both_parsing_paths(server, tensor, cause, padding):
    response = echo(server, tensor % padding)
    assert (response.status_code, response.json()["field"]) == (422, "operands")
    assert cause in response.json()["error"]


@pytest.mark.parametrize("relay", [np.asarray, np.asfortranarray, lambda x: x.astype(">f4")])
def test_npy_in_and_out(server, relay):
    x = np.arange(48, dtype=np.float32).reshape(1, 2, 4, 6)
    response = server.post(
        "/v1/avg_pool3d?kernel_size=2,2,2&stride=2&ceil_mode=true",
        content=gzip.compress(npy(relay(x))),
        headers={"Content-Type": NPY, "Accept": NPY, "Content-Encoding": "gzip"},
    )
    expected = x.reshape(1, 1, 2, 2, 2, 3, 2).mean((2, 4, 6))
    np.testing.assert_array_equal(np.load(io.BytesIO(response.content)), expected, strict=True)


def test_npz_in_and_out_with_a_chunked_upload(server):
    body = npz(b=np.eye(2) * 2, a=np.array([[1.0, 2, 3], [4, 5, 6]]))
    response = server.post(
        "/v1/einsum?equation=ij,jk->ki",
        content=iter([body[:99], body[99:]]),
        headers={"Content-Type": NPZ, "Accept": NPZ},
    )
    assert np.load(io.BytesIO(response.content))["output"].tolist() == [[2, 8], [4, 10], [6, 12]]


def test_a_drawn_seed_gives_the_same_permutation_again(server):
    request = {"content": npy(np.arange(50)), "headers": {"Content-Type": NPY, "Accept": NPY}}
    first = server.post("/v1/shuffle_dim?axis=0", **request)
    seed = int(first.headers["Tensorserve-Seed"])
    again = server.post(
        "/v1/shuffle_dim", json={"x": list(range(50)), "axis": 0, "seed": seed}
    ).json()
    assert (
        again["perm"]["data"]
        == again["output"]["data"]
        == np.load(io.BytesIO(first.content)).tolist()
    )


@pytest.mark.parametrize(
    ("path", "request_", "status", "cause"),
    [
        ("/v1/einsum", {"content": "{"}, 400, "not valid JSON"),
        ("/v1/einsum", {"content": "[]"}, 400, "one JSON object"),
        ("/v1/einsum", {"content": "[" * 9999}, 413, "MAX_NESTING"),
        (
            "/v1/einsum",
            {"json": {"equation": "i", "operands": [[1]], "optimise": 1}},
            422,
            "optimise",
        ),
        ("/v1/einsum", {"json": {"equation": "...i...", "operands": [[1]]}}, 422, "...i..."),
        ("/v1/einsum", {"content": '{"\\ud800": 1}'}, 422, "parameter name"),
        (
            "/v1/einsum",
            {"json": {"equation": "a,b,c,d,e", "operands": [[1] * 999] * 5}},
            413,
            "MAX_RESULT",
        ),
        (
            "/v1/einsum",
            {"json": {"equation": "a,b,c", "operands": [[1] * 300] * 3}},
            413,
            "binary form",
        ),
        (
            "/v1/einsum",
            {"json": {"equation": "ij", "operands": [{"shape": [10**12, 0], "data": []}]}},
            413,
            "MAX_JSON",
        ),
        (
            "/v1/shuffle_dim",
            {"json": {"x": [1], "axis": 0, "a\0b": "c" * 3000}},
            422,
            "unknown parameter",
        ),
        ("/v1/avg_pool3d", {"json": {}}, 422, "x is missing"),
        (
            "/v1/avg_pool3d",
            {"content": npy(np.array([{}])), "headers": {"Content-Type": NPY}},
            400,
            "pickled",
        ),
        (
            "/v1/avg_pool3d",
            {"content": npy(np.ones(9))[:-1], "headers": {"Content-Type": NPY}},
            400,
            "promises",
        ),
        (
            "/v1/models/waveflow/mel",
            {"content": b"RIFF", "headers": {"Content-Type": "audio/wav"}},
            422,
            "cannot read",
        ),
        ("/v1/models/absent/synthesize", {"json": {}}, 404, "no model"),
        ("/v1/models/gru/synthesize", {"json": {}}, 404, "it can: decode"),
        ("/v1/nothing", {}, 404, "/docs"),
        ("/v2/health/live", {}, 405, "Not Allowed"),
    ],
)
def test_errors_have_the_one_form(server, path, request_, status, cause):
    response = server.post(path, **request_)
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json")
    assert response.json().keys() == {"error", "field"}
    assert cause in response.json()["error"]


def test_an_imported_checkpoint_gives_paddlespeechs_audio(server):
    case = np.load(DATA / "waveflow" / "g8_c8" / "case.npz")
    request = {"mel": case["mel"].tolist(), "z": case["z"].tolist()}
    reply = server.post("/v1/models/golden/synthesize", json=request).json()
    np.testing.assert_allclose(reply["audio"]["data"], case["audio"], 0, 1e-4)
    assert (reply["sample_rate"], reply["seed"]) == (22050, None)

    request = {"mel": case["mel"][0].tolist(), "z": case["z"][0].tolist()}
    wav = server.post("/v1/models/golden/synthesize", json=request, headers={"Accept": "audio/wav"})
    assert abs(case["audio"][0]).max() > 1
    np.testing.assert_allclose(samples(wav), case["audio"][0].clip(-1, 1), 0, 2e-4)


@pytest.mark.parametrize(
    ("kind", "subtype"),
    [("WAV", "PCM_U8"), ("WAV", "FLOAT"), ("FLAC", "PCM_24"), ("OGG", "VORBIS"), ("MP3", None)],
)
def test_mel_reads_audio_files_of_any_rate_and_channels(server, kind, subtype):
    tone = 0.4 * np.sin(np.arange(44100) * 2 * np.pi * 1000 / 44100)
    soundfile.write(
        file := io.BytesIO(), np.stack([tone, tone / 2], 1), 44100, subtype, format=kind
    )
    headers = {"Content-Type": f"audio/{kind.lower()}", "Accept": NPY}
    mel = np.load(
        io.BytesIO(
            server.post("/v1/models/waveflow/mel", content=file.getvalue(), headers=headers).content
        )
    )
    # 1 kHz is mel 15 of the 45.2 that 80 bands span.
    assert (mel.shape, mel[:, 40].argmax()) == ((80, 87), 26)


def test_a_stream_is_a_chunked_wav_that_matches_the_whole(server):
    request = {
        "content": npy(random_mel(200)),
        "headers": {"Content-Type": NPY, "Accept": "audio/wav"},
    }
    streamed = server.post("/v1/models/golden/synthesize?stream=true", **request)
    assert streamed.headers["transfer-encoding"] == "chunked"
    whole = server.post(
        f"/v1/models/golden/synthesize?seed={streamed.headers['Tensorserve-Seed']}", **request
    )
    assert decibels(samples(whole), samples(streamed)) > 40


def test_decode_gives_paddles_beams(server):
    case = np.load(DATA / "decoder" / "beam_gru.npz")
    request = {
        "states": {"h": case["initial_states"].tolist()},
        "beam_size": 3,
        "max_step_num": int(case["max_step_num"]),
    }
    reply = server.post("/v1/models/gru/decode", json=request).json()
    assert (reply["ids"]["data"], reply["lengths"]["data"]) == (
        case["ids"].tolist(),
        case["lengths"].tolist(),
    )
    np.testing.assert_allclose(reply["scores"]["data"], case["scores"], 0, 1e-5)
    refused = server.post("/v1/models/gru/decode", json=request | {"max_step_num": 10**6})
    assert (refused.status_code, "MAX_DECODE_STEPS" in refused.text) == (413, True)


def test_the_plan_orders_a_chain_by_cost(server):
    request = {"equation": "ab,bc,cd->ad", "shapes": [[100, 2], [2, 100], [100, 3]]}
    plan = server.post("/v1/einsum/plan", json=request).json()
    assert [step["operands"] for step in plan["steps"]] == [[1, 2], [0, 3]]
    assert (plan["flops"], plan["naive_flops"]) == (2400, 180_000)
