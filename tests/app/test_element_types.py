"""The types that NumPy's files, JSON or the protocol lack, through every form that carries them."""

import io
import json

import ml_dtypes
import numpy as np
import pytest
import tritonclient.http

from tensorserve.codecs.text_parameters import from_text
from tests.makers import npy, triton_inputs, write_onnx
from tests.processes import running_server

NPY, NPZ = "application/x-npy", "application/x-npz"


@pytest.fixture(scope="module")
def halver(tmp_path_factory):
    root = tmp_path_factory.mktemp("bfloat16")
    graph = """g (bfloat16[N] x) => (bfloat16[N] y) {
        wide = Cast<to = 1>(x)  less = Mul(wide, half)  y = Cast<to = 16>(less) }"""
    write_onnx(root / "halve", graph, half=np.array(0.5, np.float32))
    with running_server(model_repository=root) as running:
        yield running


def bfloats(count):
    values = np.resize([1.5, -3e38, 0.1, 1e-30, np.inf, np.nan, 0, 255], count)
    return values.astype(ml_dtypes.bfloat16)


def assert_halved(got, x):
    np.testing.assert_array_equal(np.array(got, np.float32), x.astype(np.float32) / 2)


@pytest.mark.parametrize("count", [1, 4, 8, 70_000])
def test_bfloat16_in_json(halver, count):
    x = bfloats(count)
    data = x.astype(float).tolist()
    for tensor in (data, {"dtype": "bfloat16", "data": data}):
        y = halver.post("/v1/models/halve/infer", content=json.dumps({"x": tensor})).json()["y"]
        assert y["dtype"] == "bfloat16"
        assert_halved(y["data"], x)
    inputs = [{"name": "x", "datatype": "BF16", "shape": [count], "data": data}]
    reply = halver.post("/v2/models/halve/infer", content=json.dumps({"inputs": inputs}))
    [y] = reply.json()["outputs"]
    assert y["datatype"] == "BF16"
    assert_halved(y["data"], x)


def test_bfloat16_through_tritons_client(halver):
    x = bfloats(100)
    with tritonclient.http.InferenceServerClient(halver.address) as client:
        assert client.get_model_metadata("halve")["inputs"][0]["datatype"] == "BF16"
        assert_halved(client.infer("halve", triton_inputs({"x": x})).as_numpy("y"), x)


def test_bfloat16_is_refused_beyond_its_range_and_is_float32_in_npy(halver):
    path = "/v1/models/halve/infer"
    assert "cannot hold" in halver.post(path, json={"x": [3.4e38]}).json()["error"]
    y = np.load(io.BytesIO(halver.post(path, json={"x": [3]}, headers={"Accept": NPY}).content))
    np.testing.assert_array_equal(y, np.float32([1.5]), strict=True)


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("shape", [(), (2, 0), (2, 3), (300, 200)])
def test_complex_in_every_form_of_v1(halver, dtype, shape):
    pairs = np.random.default_rng(0).standard_normal((*shape, 2)).astype(np.finfo(dtype).dtype)
    x = pairs.view(dtype)[..., 0]
    np.savez(archive := io.BytesIO(), x=x)
    tensors = [
        {"dtype": dtype, "shape": shape, "data": data.tolist()}
        for data in (pairs, pairs.reshape(-1, 2))
    ]
    bodies = [(NPY, npy(x)), (NPZ, archive.getvalue())]
    bodies += [("application/json", json.dumps({"operands": [each]})) for each in tensors]
    for form, content in bodies:
        headers = {"Content-Type": form, "Accept": form}
        reply = halver.post("/v1/einsum?equation=...", content=content, headers=headers)
        if form == "application/json":
            output = reply.json()["output"]
            assert (output["dtype"], output["shape"]) == (dtype, list(shape))
            assert np.array(output["data"], pairs.dtype).tolist() == pairs.tolist()
        else:
            loaded = np.load(io.BytesIO(reply.content))
            np.testing.assert_array_equal(
                loaded if form == NPY else loaded["output"], x, strict=True
            )


@pytest.mark.parametrize("length", [1, 100, 200])
def test_a_thousand_operands(halver, length):
    operands = np.ones((1000, length))
    operands[[0, -1]] = 3
    path = "/v1/einsum?equation=" + ",".join("i" * 1000)
    np.savez(archive := io.BytesIO(), *operands)
    for request in (
        {"content": archive.getvalue(), "headers": {"Content-Type": NPZ}},
        {"json": {"operands": operands.tolist()}},
        {"json": {"operands": [{"dtype": "float32", "data": row} for row in operands.tolist()]}},
    ):
        assert halver.post(path, **request).json()["output"]["data"] == 9 * length


@pytest.mark.parametrize(
    ("text", "either", "list_only"),
    [
        ("2", 2, [2]),
        ("[2]", [2], [2]),
        ("2,", [2], [2]),
        ("(2,)", [2], [2]),
        ("1, 2", [1, 2], [1, 2]),
        ("[]", [], []),
        ("1,,2", [1, "", 2], [1, "", 2]),
    ],
)
def test_a_bare_integer_is_a_list_only_where_it_must_be(text, either, list_only):
    assert from_text(text, {"integer", "array"}) == either
    assert from_text(text, {"array"}) == list_only


def test_a_bare_kernel_size_in_a_query_does_not_guess_the_axes(halver):
    def pool(query):
        return halver.post(f"/v1/pool?{query}", json={"x": [[1, 3, 5, 7]]})

    assert "axes" in pool("kernel_size=2").json()["error"]
    for query in ("kernel_size=2,", "kernel_size=2&axes=1"):
        assert pool(query).json()["output"]["data"] == [[2, 6]]
    assert halver.post("/v1/shuffle_dim?axis=0&perm=0", json={"x": [5]}).is_success
