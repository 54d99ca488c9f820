"""A GPU's answers beside the CPU's, with `--device cuda` or `--device webgpu`.

Inputs are tiny, since the software adapter runs these too.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import ml_dtypes
import numpy as np
import pytest

from tensorserve import WaveFlow
from tensorserve.kernels.errors import DeviceMemoryError
from tensorserve.kernels.runtime import DeviceTensor, get_runtime, to_host, use_runtime
from tensorserve.kernels.runtime.costs import waveflow as costs
from tensorserve.models.decoding.step_model import StepModel
from tensorserve.models.repository.loading import load_versions
from tests.devices.cases import CASES, FLOAT32, random
from tests.makers import DATA, random_mel, random_waveflow, write_gru, write_onnx
from tests.text_makers import write_decoder, write_encoder_decoder

pytestmark = pytest.mark.gpu


def on_both(call):
    got = call()
    with use_runtime(get_runtime().host):
        return got, call()


@pytest.mark.parametrize("name", CASES)
def test_an_operation_agrees_with_the_cpu(name, caplog):
    got, expected = on_both(CASES[name])
    assert got.dtype == expected.dtype
    if got.dtype.kind in "biu":
        np.testing.assert_array_equal(got, expected)
    else:
        tolerance = 50 * np.finfo(got.dtype).eps
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(got, expected, 0, min(tolerance, 4e-3) * scale)
    assert name not in FLOAT32 or "on the CPU" not in caplog.text


@pytest.fixture(scope="module")
def voices():
    return on_both(lambda: WaveFlow(*random_waveflow(channels=6, n_flows=2, n_group=8)))


MEL, SIGNAL = np.stack([random_mel(3), random_mel(3, seed=1)]), random(2, 600)


def test_synthesis_agrees_with_the_cpu(voices, caplog):
    np.testing.assert_allclose(*(voice.synthesize(MEL, SIGNAL) for voice in voices), 0, 2e-5)
    assert "on the CPU" not in caplog.text


@pytest.mark.parametrize("memory", [0.5, 0], ids=["all rows", "row by row"])
def test_encoding_agrees_with_the_cpu(voices, monkeypatch, caplog, memory):
    monkeypatch.setattr(costs, "ALL_ROWS_MEMORY", memory)
    for got, expected in zip(*(voice.encode(SIGNAL, MEL) for voice in voices), strict=True):
        np.testing.assert_allclose(got, expected, 1e-5, 2e-5)
    assert "on the CPU" not in caplog.text


def test_a_mel_agrees_with_the_cpu(voices):
    np.testing.assert_allclose(*(voice.mel(SIGNAL, 22050).mel for voice in voices), 0, 1e-3)


def test_a_users_model_agrees_with_the_cpu(tmp_path):
    text = """g (float[N, 3, H, W] x) => (float[N, 5] y, int64[N] best) {
        c = Conv<pads = [1, 1, 1, 1]>(x, kernel)  r = Relu(c)  p = GlobalAveragePool(r)
        f = Flatten(p)  l = MatMul(f, dense)  y = Softmax(l)
        wide = Cast<to = 11>(y)  best = ArgMax<axis = 1, keepdims = 0>(wide) }"""
    write_onnx(tmp_path, text, kernel=random(4, 3, 3, 3), dense=random(4, 5))
    feeds = {"x": random(2, 3, 6, 7)}
    got, expected = on_both(lambda: get_runtime().load_model(tmp_path / "1/model.onnx").run(feeds))
    np.testing.assert_allclose(got["y"], expected["y"], 0, 1e-5)
    np.testing.assert_array_equal(got["best"], expected["best"])


def test_a_step_model_gives_paddles_results(tmp_path):
    case = np.load(DATA / "decoder" / "beam_gru.npz")
    write_gru(tmp_path)
    parameters = {name: int(case[name]) for name in ("beam_size", "max_step_num")}
    operation = StepModel(tmp_path / "1", get_runtime()).operation
    results = operation.call({"h": case["initial_states"]}, parameters)
    np.testing.assert_array_equal(results["ids"], case["ids"])
    np.testing.assert_allclose(results["scores"], case["scores"], 0, 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int64", "uint8", "bool"])
@pytest.mark.parametrize("shape", [(), (3, 5)])
def test_a_tensor_comes_back_as_it_went(dtype, shape):
    array = np.asarray(random(3, 5, dtype=dtype)[() if shape else (0, 0)])
    held = get_runtime().to_device(array)
    assert isinstance(held, DeviceTensor) and held.device == get_runtime().device.name
    assert (held.shape, held.dtype, held.nbytes) == (array.shape, array.dtype, array.nbytes)
    np.testing.assert_array_equal(to_host(held), array)


def test_bfloat16_goes_through_a_users_model(tmp_path):
    write_onnx(tmp_path, "g (bfloat16[N] x) => (bfloat16[M] y) { y = Concat<axis = 0>(x, x) }")
    session, x = get_runtime().load_model(tmp_path / "1/model.onnx"), random(3)
    x = x.astype(ml_dtypes.bfloat16)
    held = session.run_resident({"x": x}, ["y"])["y"]
    assert to_host(held).tolist() == x.tolist() * 2
    assert session.run({"x": held})["y"].tolist() == x.tolist() * 4


def test_threads_share_the_device():
    calls = [CASES[name] for name in ("pool mean", "einsum chain", "avg_pool3d same")]
    expected = [call() for call in calls]
    with ThreadPoolExecutor(4) as pool:
        for number, got in enumerate(pool.map(lambda call: call(), calls * 20)):
            np.testing.assert_array_equal(got, expected[number % 3])


def test_too_large_a_tensor_is_refused_and_the_next_run_works(tmp_path):
    text = """g (float[1] x, int64[2] size) => (float y) {
        large = Expand(x, size)  y = ReduceMax<keepdims = 0>(large) }"""
    write_onnx(tmp_path, text)
    session, x = get_runtime().load_model(tmp_path / "1/model.onnx"), np.float32([3])
    with pytest.raises(DeviceMemoryError):
        session.run({"x": x, "size": np.array([2**20, 2**20])})
    assert session.run({"x": x, "size": np.array([2, 2])})["y"] == 3


@pytest.mark.parametrize(
    "write", [write_decoder, write_encoder_decoder, partial(write_encoder_decoder, merged=True)]
)
def test_generation_agrees_with_the_cpu(tmp_path, caplog, write):
    write(tmp_path, min_length=99)
    requests = [("Hello", 1, 3), ("a", 2, 5), ("The quick fox", 1, 4)]

    def generate():
        model = load_versions("text", tmp_path, get_runtime()).served["1"].operation("generate")

        def ask(prompt, beams, count):
            parameters = {"num_beams": beams, "max_new_tokens": count}
            return model.call({"prompt": np.array([prompt], object)}, parameters)["ids"].tolist()

        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(ask, *zip(*requests, strict=True)))

    got, expected = on_both(generate)
    assert got == expected and "alone" not in caplog.text
