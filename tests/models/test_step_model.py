import json

import numpy as np
import pytest

from tensorserve.kernels.budget import current_budget
from tensorserve.kernels.errors import InvalidValueError, LimitError, ModelError, ModelFaultError
from tensorserve.kernels.runtime import Runtime, RuntimeConfig, get_runtime
from tensorserve.models.decoding.step_model import StepModel
from tests.makers import DATA, write_gru, write_onnx

TABLE = np.tile(np.float32([0, -50, 1, 2]), (4, 1))
"""Logits by token, under which the end token never wins."""


def write_step_model(folder, body, h="float[N, 2]", following=None, table=TABLE, **changes):
    text = f"g (int64[N] token, {h} h) => (float[N, V] logits, {following or h} next) {{ {body} }}"
    write_onnx(folder, text, table=table)
    manifest = {
        "format_version": 1,
        "kind": "step_decoder",
        "token_input": "token",
        "logits_output": "logits",
        "states": [{"input": "h", "output": "next"}],
        "start_token": 0,
        "end_token": 1,
    }
    (folder / "1/model.json").write_text(json.dumps(manifest | changes))


def step_model(folder, *graph, runtime=None, **options):
    write_step_model(folder, *graph, **options)
    runtime = runtime or get_runtime()
    operation = StepModel(folder / "1", runtime).operation
    return lambda h, **parameters: operation.call({"h": h}, parameters, runtime)


def test_a_step_model_gives_paddles_results(tmp_path):
    case = np.load(DATA / "decoder" / "beam_gru.npz")
    write_gru(tmp_path)
    parameters = {name: int(case[name]) for name in ("beam_size", "max_step_num")}
    operation = StepModel(tmp_path / "1", get_runtime()).operation
    results = operation.call({"h": case["initial_states"]}, parameters)
    for name in "ids", "lengths":
        np.testing.assert_array_equal(results[name], case[name])
    np.testing.assert_allclose(results["scores"], case["scores"], 0, 1e-4)


GROWING = """logits = Gather(table, token)  pads = Constant<value_ints = [0, 0, 0, 10000]>()
next = Pad(h, pads)"""


def test_growing_states_count_against_the_limit(tmp_path, device):
    runtime = Runtime(RuntimeConfig(device=device, max_intermediate_bytes=2**21))
    decode = step_model(tmp_path, GROWING, "float[N, T]", "float[N, U]", runtime=runtime)
    assert decode(np.ones((1, 1), "f"), beam_size=2, max_step_num=3)["ids"].shape == (1, 4, 2)
    with pytest.raises(LimitError, match=r"after 9 steps.*MAX_INTERMEDIATE_BYTES"):
        decode(np.ones((1, 1), "f"), beam_size=2)


def test_the_server_hears_of_growing_states(tmp_path):
    decode = step_model(tmp_path, GROWING, "float[N, T]", "float[N, U]", runtime=get_runtime().host)
    token = current_budget.set((claims := []).append)
    try:
        decode(np.ones((1, 1), "f"), max_step_num=9)
    finally:
        current_budget.reset(token)
    assert claims == sorted(claims) and 3 * 400_000 < claims[-1] < 4 * 400_000


PLAIN = "logits = Gather(table, token)  next = Identity(h)"


@pytest.mark.parametrize(
    ("body", "options", "cause"),
    [
        (PLAIN, {"start_token": 9}, "own tokens"),
        (PLAIN, {"start_token": 9, "h": "float[N, D]"}, "own tokens"),
        (PLAIN, {"end_token": 9}, "outside the vocabulary"),
        (PLAIN.replace("Identity", "Cast<to = 11>"), {"following": "double[N, 2]"}, "fed to h"),
        (GROWING, {"following": "float[N, U]"}, "cannot be fed"),
        ("logits = Identity(table)  next = Identity(h)", {}, "logits must be"),
    ],
)
def test_a_model_that_cannot_decode_does_not_load(tmp_path, body, options, cause):
    with pytest.raises(ModelError, match=cause):
        step_model(tmp_path, body, runtime=get_runtime().host, **options)


@pytest.mark.parametrize(
    ("table", "cause"),
    [(TABLE[:2], "own tokens"), (TABLE * np.nan, "NaN"), (TABLE - np.inf, "-inf")],
)
def test_the_models_faults_are_not_the_callers(tmp_path, table, cause):
    decode = step_model(tmp_path, PLAIN, table=table, runtime=get_runtime().host)
    with pytest.raises(ModelFaultError, match=cause):
        decode(np.ones((1, 2), "f"))


def test_states_that_are_not_numbers_are_the_callers_fault(tmp_path):
    body = "row = Gather(table, token)  logits = Mul(row, h)  next = Identity(h)"
    with pytest.raises(InvalidValueError, match="h holds NaN"):
        step_model(tmp_path, body, "float[N, 4]")(np.float32([[1, np.nan, 1, 1]]))
