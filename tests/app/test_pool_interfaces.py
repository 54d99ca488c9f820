"""pool and shuffle_dim, as clients call them."""

import io

import numpy as np
import pytest
import tritonclient.grpc

from tests import references
from tests.makers import triton_inputs
from tests.pooling_cases import random_tensor

SCAN = random_tensor((4, 6, 5), "i2")
EXPECTED = references.pool(SCAN, (0, 1), (2, 2), mode="max")
NPY = {"content-type": "application/x-npy", "accept": "application/x-npy"}


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def test_json(server):
    request = {"x": SCAN.tolist(), "kernel_size": 2, "axes": [0, 1], "mode": "max"}
    output = server.post("/v1/pool", json=request).json()["output"]
    np.testing.assert_array_equal(np.reshape(output["data"], output["shape"]), EXPECTED)


@pytest.mark.parametrize("order", "CF")
def test_npy(server, order):
    body = npy(np.asarray(SCAN, order=order))
    response = server.post("/v1/pool?kernel_size=2&axes=0,1&mode=max", content=body, headers=NPY)
    np.testing.assert_array_equal(np.load(io.BytesIO(response.content)), EXPECTED, strict=True)


def test_a_bare_number_in_a_query_needs_axes(server):
    refusal = server.post("/v1/pool?kernel_size=2", content=npy(SCAN), headers=NPY)
    assert (refusal.status_code, refusal.json()["field"]) == (422, "axes")
    response = server.post("/v1/pool?kernel_size=[2]", content=npy(SCAN), headers=NPY)
    assert np.load(io.BytesIO(response.content)).shape == (4, 6, 2)


@pytest.mark.parametrize("binary", [True, False])
def test_v2(triton, binary):
    parameters = {"kernel_size": 2, "axes": "0,1", "mode": "max"}
    result = triton.infer("pool", triton_inputs({"x": SCAN}, binary), parameters=parameters)
    np.testing.assert_array_equal(result.as_numpy("output"), EXPECTED, strict=True)


def test_grpc(server):
    x = tritonclient.grpc.InferInput("x", SCAN.shape, "INT16").set_data_from_numpy(SCAN)
    with tritonclient.grpc.InferenceServerClient(server.grpc_address) as client:
        parameters = {"output_size": "2,3", "axes": "0,1", "mode": "max"}
        result = client.infer("pool", [x], parameters=parameters)
    np.testing.assert_array_equal(result.as_numpy("output"), EXPECTED, strict=True)


def test_a_bad_perm_is_the_callers_fault(server):
    refusal = server.post("/v1/shuffle_dim", json={"x": [1, 2], "axis": 0, "perm": [1, 1]})
    assert (refusal.status_code, refusal.json()["field"]) == (422, "perm")
