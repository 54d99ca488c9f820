"""Damaged input is answered with a client error, never a 500, a hang or a crash."""

import io
import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorserve.kernels.errors import ModelError
from tensorserve.models.audio import wav_bytes
from tensorserve.models.waveflow.pdparams import read_pdparams
from tests.makers import binary_request, npy

X = np.ones((1, 2, 2, 2), np.float32)
np.savez_compressed(ARCHIVE := io.BytesIO(), x=X)
STRINGS = json.dumps(
    {
        "inputs": [
            {"name": n, "datatype": "BYTES", "shape": [1], "parameters": {"binary_data_size": 5}}
            for n in "ab"
        ]
    }
)
REQUESTS = [
    ("/v2/models/avg_pool3d/infer", binary_request({"x": X}, kernel_size="2,2,2")),
    (
        "/v2/models/join/infer",
        {
            "content": STRINGS.encode() + b"\1\0\0\0a" * 2,
            "headers": {"Inference-Header-Content-Length": str(len(STRINGS))},
        },
    ),
    ("/v1/avg_pool3d", {"content": npy(X), "headers": {"Content-Type": "application/x-npy"}}),
    (
        "/v1/avg_pool3d",
        {"content": ARCHIVE.getvalue(), "headers": {"Content-Type": "application/x-npz"}},
    ),
    (
        "/v1/einsum",
        {
            "content": b'{"equation": "...ij,ji->...", "operands": [[[[1,2,3],[4,5,6],[7,8,9]]], '
            b'{"dtype": "int8", "shape": [3,3], "data": [1,2,3,4,5,6,7,8,9]}]}'
        },
    ),
    (
        "/v1/models/waveflow/mel",
        {
            "content": wav_bytes(np.ones(40), 22050),
            "headers": {"Content-Type": "audio/wav", "Accept": "audio/wav"},
        },
    ),
]
EDITS = st.lists(
    st.tuples(
        st.integers(0, 999),
        st.integers(0, 2),
        st.binary(max_size=2) | st.sampled_from([b"9", b"-", b"[", b"]", b'"', b"."]),
    ),
    min_size=1,
    max_size=3,
)
JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.sampled_from(["x", "FP32", "BYTES", "NaN", "1,2"]),
    lambda inner: (
        st.lists(inner, max_size=10)
        | st.dictionaries(
            st.sampled_from(["data", "shape", "dtype", "binary_data_size", "name"]), inner
        )
    ),
    max_leaves=12,
)


def damaged(content, edits):
    for position, removed, added in edits:
        position %= len(content)
        content = content[:position] + added + content[position + removed :]
    return content


@pytest.mark.parametrize(("path", "request_"), REQUESTS)
@settings(max_examples=150)
@given(edits=EDITS)
def test_damaged_bodies(server, path, request_, edits):
    # Long JSON has a parser of its own.
    padding = b" " * 3000 * (path == "/v1/einsum" and len(edits) > 1)
    response = server.post(
        path, **request_ | {"content": damaged(request_["content"], edits) + padding}
    )
    assert response.status_code in (200, 400, 413, 422), server.log[-2000:]


@settings(max_examples=400)
@given(
    key=st.sampled_from(
        [
            "name",
            "datatype",
            "shape",
            "data",
            "parameters",
            "id",
            "outputs",
            "axis",
            "perm",
            "seed",
            "timeout",
            "x",
        ]
    ),
    value=JSON,
)
def test_any_json_value_in_any_place(server, key, value):
    tensor = {"name": "x", "datatype": "FP32", "shape": [2], "data": [1, 2], "parameters": {}}
    request = {"inputs": [tensor], "parameters": {"axis": 0}}
    (tensor if key in tensor else request if key in ("id", "outputs") else request["parameters"])[
        key
    ] = value
    assert server.post("/v2/models/shuffle_dim/infer", content=json.dumps(request)).status_code in (
        200,
        400,
        413,
    )
    flat = json.dumps({"x": [1, 2], "axis": 0, key: value}) + " " * 3000
    assert server.post("/v1/shuffle_dim", content=flat).status_code in (200, 413, 422)


@settings(max_examples=1000)
@given(protocol=st.sampled_from([2, 4]), edits=EDITS)
def test_damaged_checkpoints(protocol, edits):
    content = damaged(pickle.dumps({"a": X, "b": ("name", np.arange(3))}, protocol), edits)
    try:
        arrays = read_pdparams(io.BytesIO(content))
    except ModelError as error:
        assert "checkpoint" in str(error)
    else:
        assert all(array.dtype.kind in "fi" for array in arrays.values())
