"""Recorded results and rejections, through every interface."""

import json

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

import tensorserve
from tests.makers import DATA, triton_inputs

CASES = [
    pytest.param(json.loads(line), id=f"{file.parent.name}-{file.stem}-{number}")
    for file in sorted(DATA.glob("*/*.jsonl"))
    for number, line in enumerate(file.read_text().splitlines())
]
TOLERANCE = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-13, "int64": 0}


def operands(case):
    if "data" in case:
        return [np.array(case["data"], case["dtype"]).reshape(case["shape"])]
    shapes = case.get("shapes") or [case["shape"]]
    return [np.arange(1, np.prod(s) + 1).astype(case["dtype"]).reshape(s) for s in shapes]


def as_json(array):
    return {"dtype": array.dtype.name, "shape": array.shape, "data": array.ravel().tolist()}


def assert_result(got, case):
    assert (list(got.shape), got.dtype) == (case["out_shape"], case["dtype"])
    tolerance = TOLERANCE[case["dtype"]]
    np.testing.assert_allclose(got.ravel(), np.array(case["out"], float), tolerance, tolerance)


@pytest.mark.parametrize("case", CASES)
def test_case(case, server, triton):
    arrays, name = operands(case), case.get("op", "avg_pool3d")
    if name == "einsum":
        parameters, tensors = {"equation": case["equation"]}, dict(zip("zyx", arrays, strict=False))
        request = {"operands": list(map(as_json, arrays))}
    else:
        parameters, tensors, request = case["params"], {"x": arrays[0]}, {"x": as_json(arrays[0])}
    response = server.post(f"/v1/{name}", json=request | parameters)

    def from_python():
        if name == "einsum":
            return tensorserve.einsum(case["equation"], *arrays)
        return tensorserve.avg_pool3d(arrays[0], **parameters)

    def from_triton(binary):
        result = triton.infer(name, triton_inputs(tensors, binary), parameters=parameters)
        return result.as_numpy("output")

    if "error" not in case:
        output = response.json()["output"]
        from_json = np.array(output["data"], output["dtype"]).reshape(output["shape"])
        for got in (from_python(), from_json, from_triton(True), from_triton(False)):
            assert_result(got, case)
        return

    field = "x" if case["error"] in ("shape", "dtype") else case["error"]
    with pytest.raises(ValueError, match=field):
        from_python()
    assert (response.status_code, response.json()["field"]) == (422, field)
    # On /v2, a string of digits is a list.
    if not (
        field in ("kernel_size", "stride", "padding") and isinstance(parameters.get(field), str)
    ):
        with pytest.raises(InferenceServerException, match=rf"\[400\].*{field}"):
            from_triton(True)
