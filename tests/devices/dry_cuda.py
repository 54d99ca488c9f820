"""What the real CUDA provider asks of the device. tests/extended/test_devices.py runs these."""

import gc
import itertools
import os

import numpy as np
import pytest

import tensorserve
from tensorserve.kernels.errors import DeviceError, DeviceMemoryError
from tensorserve.kernels.runtime import DeviceTensor, GraphError, get_runtime
from tensorserve.models.decoding.step_model import StepModel
from tensorserve.models.generation.cache import Rows
from tensorserve.models.generation.export import open_network
from tensorserve.models.onnx.session import OnnxSession
from tests.devices.cases import CASES, FLOAT32, random
from tests.devices.cuda_stand_in import counted, variable
from tests.makers import minilm_inputs, random_mel, random_waveflow, write_minilm, write_onnx
from tests.models.test_step_model import write_step_model
from tests.text_makers import write_decoder, write_encoder_decoder

ON_CUDA = [*FLOAT32, *(name for name in CASES if "float64" in name or "float32" in name)]


@pytest.fixture(autouse=True)
def sound_launches():
    gc.collect()
    get_runtime().trim()
    with counted() as change:
        yield
    assert change["bad_grids"] == 0


@pytest.mark.parametrize("name", CASES)
def test_an_operation_runs_with_no_node_on_the_cpu(name, caplog):
    CASES[name]()
    with counted() as change:
        result = CASES[name]()
    assert "on the CPU" not in caplog.text
    if name in ON_CUDA:
        assert change["launches"] > 0 and change["syncs"] <= 4
        assert change["bytes_down"] == result.nbytes


def test_an_einsum_moves_only_its_operands_and_its_result():
    operands = random(60, 70, 8), random(80, 8, 70), random(80, 90), random(90)
    with counted() as change:
        result = tensorserve.einsum("abx,cxb,cd,d->da", *operands)
    assert change["bytes_up"] <= 1.01 * sum(each.nbytes for each in operands)
    assert (change["downloads"], change["bytes_down"]) == (1, result.nbytes)


def test_poolings_share_one_arena_which_is_given_back():
    x = np.zeros((4, 64, 128, 128), np.float32)
    with counted() as change:
        for kernel, stride in itertools.product(range(2, 12), (1, 2, 3)):
            tensorserve.avg_pool3d(x, kernel, stride)
        get_runtime().trim()
    assert x.nbytes <= change["peak"] <= 20 * x.nbytes
    assert change["bytes_held"] <= 0


def test_running_out_of_memory_leaves_the_device_working():
    x = np.zeros((4, 128, 256, 256), np.float32)
    capacity = variable("capacity")
    before, capacity.value = capacity.value, variable("bytes_held").value + 2**25
    try:
        with pytest.raises(DeviceMemoryError):
            tensorserve.avg_pool3d(x, 2, 2)
        with pytest.raises(DeviceMemoryError):
            get_runtime().to_device(x)
        assert tensorserve.avg_pool3d(x[:1, :8], 2, 2).shape == (1, 4, 128, 128)
    finally:
        capacity.value = before


@pytest.fixture(scope="module")
def voice():
    return tensorserve.WaveFlow(*random_waveflow(channels=64))


@pytest.mark.parametrize("task", ["synthesize", "encode"])
def test_waveflow_stays_on_the_device(voice, task, caplog):
    def measure(batch, frames):
        mel, signal = np.stack([random_mel(frames)] * batch), random(batch, 256 * frames)
        tensors = {"mel": mel, "z" if task == "synthesize" else "audio": signal}
        job = voice.operations[task].plan(tensors, {}, get_runtime())
        get_runtime().trim()
        with counted() as change:
            job.run()
        return change, mel.nbytes + 2 * signal.nbytes, job.cost.device_bytes

    measure(1, 2)
    for batch in 1, 4:
        change, needed, planned = measure(batch, 215)
        assert change["bytes_up"] + change["bytes_down"] <= 1.5 * needed
        assert change["syncs"] <= 50 and change["launches"] <= 8000
        assert planned / 6 <= change["peak"] <= planned
        if batch == 1:
            alone = change["launches"]
    assert change["launches"] <= 1.2 * alone
    assert "on the CPU" not in caplog.text


def test_the_bundled_voice_runs(caplog):
    voice = tensorserve.WaveFlow.load()
    assert voice.mel(random(5000), 22050).mel.shape == (80, 20)
    assert sum(map(len, voice.stream(random_mel(90)))) == len(voice.synthesize(random_mel(90)))
    assert "on the CPU" not in caplog.text


def test_a_decoders_states_and_logits_stay_on_the_device(tmp_path, caplog):
    body = "row = Gather(table, token)  logits = Add(row, h)  next = Tanh(logits)"
    write_step_model(tmp_path, body, "float[N, 30000]", table=random(4, 30_000))
    operation, h = StepModel(tmp_path / "1", get_runtime()).operation, random(2, 30_000)
    with counted() as change:
        ids = operation.call({"h": h}, {"beam_size": 4, "max_step_num": 19})["ids"]
    assert ids.shape == (2, 20, 4)
    assert change["bytes_up"] <= 4 * h.nbytes + 20 * 500 and change["bytes_down"] <= 20 * 500
    assert "on the CPU" not in caplog.text


@pytest.mark.parametrize("write", [write_decoder, write_encoder_decoder])
def test_a_text_models_cache_stays_on_the_device(tmp_path, write):
    write(tmp_path)
    network = open_network(tmp_path / "1", get_runtime())
    begun = [
        network.begin([0], [1] * length) if network.has_encoder else network.begin([1] * length)
        for length in (900, 850)
    ]
    with counted() as change:
        cache = network.gather([Rows(cache, [0, 0]) for _, cache in begun])
        logits, cache = network.advance(cache, np.ones((4, 1), int))
        cache = network.gather([Rows(cache, [3, 2])])
    assert all(isinstance(tensor, DeviceTensor) for tensor in cache.tensors.values())
    assert network.bytes_per_token(cache)[0] == 128 and cache.lengths.max() <= 851
    # Only the mask goes up: one number for a token, of which the cache holds 32.
    assert change["bytes_up"] < 4 * 901 * 32 and change["bytes_down"] < logits.nbytes + 4 * 901 * 32


def test_a_transformer_loads_and_runs(tmp_path):
    held = variable("bytes_held").value
    session = get_runtime().load_model(write_minilm(tmp_path, ""))
    assert variable("bytes_held").value > held + 80e6
    with counted() as change:
        [hidden] = session.run(minilm_inputs(batch=3, tokens=12)).values()
    assert hidden.shape == (3, 12, 384) and change["launches"] > 30
    del session
    gc.collect()
    get_runtime().trim()
    assert variable("bytes_held").value <= held


@pytest.mark.parametrize("node", ["Conv(x, w)", "ReduceMax(x, axes)"])
def test_a_model_that_needs_the_missing_cudnn_does_not_load(tmp_path, node):
    text = f"g (float[N, 3, 4] x) => (float[N, 1, W] y) {{ y = {node} }}"
    write_onnx(tmp_path, text, w=random(1, 3, 3), axes=np.array([1]))
    with pytest.raises(DeviceError, match="cuDNN"):
        OnnxSession(tmp_path / "1/model.onnx", get_runtime()).try_out()


def test_a_graphs_error_is_not_the_devices(tmp_path):
    write_onnx(tmp_path, "g (float[N] x, float[M] y) => (float[N] z) { z = Add(x, y) }")
    session = get_runtime().load_model(tmp_path / "1/model.onnx")
    with pytest.raises(GraphError, match="broadcast"):
        session.run({"x": random(2), "y": random(3)})
    variable("launch_status").value = 700
    try:
        with pytest.raises(DeviceError, match="cuda device failed"):
            session.run({"x": random(2), "y": random(2)})
    finally:
        variable("launch_status").value = 0


def test_a_forked_child_is_told_that_it_has_no_gpu():
    if not (child := os.fork()):
        try:
            CASES["einsum product"]()
        except DeviceError as error:
            os._exit(0 if "spawn" in str(error) else 1)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
