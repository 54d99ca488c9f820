"""JSON near the limit on its size, through a real server."""

import json

import numpy as np
import pytest

from benchmarks import large_json
from benchmarks.large_json import listed, measure, v1, v2

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def server():
    with large_json.accounting_server() as running:
        yield running
        assert "Traceback" not in running.log


def output(server, request):
    account = measure(server, request)
    assert account.used_megabytes < account.reserved_megabytes
    reply = account.response.raise_for_status().json()
    return reply["outputs"][0] if "outputs" in reply else reply["output"]


@pytest.mark.parametrize("shape", [[2**24 - 1], [256, 256, 256], [2**24 + 1], [20_000_000]])
def test_more_elements_than_simdjson_counts(server, shape):
    count, equation = int(np.prod(shape)), "ijk"[: len(shape)] + "->"
    data = listed(b"1", count, b"5")
    tensor = b'{"dtype":"float64","shape":%a,"data":%b}' % (shape, data)
    assert output(server, v1(equation, tensor))["data"] == count + 4
    assert output(server, v2("einsum", "FP64", shape, data, equation=equation))["data"] == [
        count + 4
    ]


def test_millions_of_rows_with_one_nan(server):
    rows = listed(b"[1]", 15_000_000, b"[NaN]")
    assert output(server, v1("ij->j", rows))["data"] == ["NaN"]


def test_millions_of_empty_rows(server):
    account = measure(server, v1("ij", b'{"shape":[20000000,0],"data":[]}'))
    assert account.response.content.endswith(listed(b"[]", 20_000_000) + b"}}")
    assert account.used_megabytes < account.reserved_megabytes


def test_a_result_of_nan(server):
    account = measure(server, large_json.writing(False)["NaN"]())
    assert account.response.content.endswith(listed(listed(b'"NaN"', 3000), 3000) + b"}}")
    assert account.used_megabytes < account.reserved_megabytes


@pytest.mark.parametrize("on_v2", [False, True])
@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("Two million parameters", "keys and values"),
        ("Objects", "keys and values"),
        ("Ragged at the end", "ragged"),
        ("Ones, then null", "None"),
        ("A long list as a parameter", "unknown parameter"),
    ],
)
def test_refusals(server, on_v2, case, cause):
    account = measure(server, large_json.reading(on_v2)[case]())
    assert cause in account.response.json()["error"]
    assert account.used_megabytes < account.reserved_megabytes


def test_a_long_permutation_as_a_parameter(server):
    x = list(range(400_000))
    data, options = json.dumps(x).encode(), {"axis": 0, "perm": x[::-1]}
    on_v1 = "/v1/shuffle_dim", json.dumps({"x": x, **options}).encode()
    for request in (on_v1, v2("shuffle_dim", "INT64", [len(x)], data, **options)):
        assert output(server, request)["data"] == x[::-1]
