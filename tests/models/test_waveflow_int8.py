import numpy as np
import pytest

from tensorserve import WaveFlow
from tensorserve.kernels.runtime import Runtime, RuntimeConfig, Target
from tensorserve.kernels.runtime.costs import waveflow as costs
from tensorserve.models.waveflow import quantized_flows
from tensorserve.models.waveflow.quantized import Quantized
from tests.makers import decibels, random_waveflow


def on_cpu(made, threads=2):
    return WaveFlow(*made, Runtime(RuntimeConfig(device="cpu", threads=threads)))


def speech_like(model, frames, seed=0):
    """A mel within the range of real ones, which a random one is not."""
    draw = np.random.default_rng(seed)
    audio = draw.standard_normal(256 * frames) * np.repeat(draw.random(frames) ** 3, 256)
    return model.mel(audio, model.sample_rate).mel


@pytest.mark.parametrize(
    ("channels", "n_group", "kernel_size", "paired"),
    [
        (5, 8, (3, 3), False),
        (24, 8, (3, 3), False),
        (24, 8, (3, 3), True),
        (4, 32, (3, 5), True),
        (4, 32, (2, 4), True),
        (4, 8, (1, 1), True),
    ],
)
def test_it_stays_near_float32(monkeypatch, channels, n_group, kernel_size, paired):
    monkeypatch.setattr(costs, "INT8_PAIRS_MIN_CHANNELS", 1 if paired else 999)
    layout = {"channels": channels, "n_group": n_group, "kernel_size": kernel_size}
    model = on_cpu(random_waveflow(n_flows=2, **layout))
    mel = speech_like(model, 9)
    exact, rounded = (model.synthesize(mel, seed=1, precision=p) for p in ("float32", "int8"))
    assert 45 < decibels(exact, rounded) < 90
    np.testing.assert_array_equal(model.synthesize(mel, seed=1), exact)


@pytest.mark.parametrize(("paired", "unrounded"), [(False, 0), (True, 0), (True, 0.5)])
def test_audio_depends_on_neither_threads_nor_batch(monkeypatch, paired, unrounded):
    monkeypatch.setattr(costs, "INT8_PAIRS_MIN_CHANNELS", 1 if paired else 999)
    monkeypatch.setattr(costs, "MIN_TILE_ELEMENTS", 1)
    monkeypatch.setattr(quantized_flows, "_MAX_UNROUNDED", unrounded)
    monkeypatch.setattr(quantized_flows, "_MAX_ERROR", 0)
    made = random_waveflow(channels=24, n_flows=2, n_group=8)
    alone, shared = on_cpu(made, threads=1), on_cpu(made, threads=5)
    mels = np.stack([speech_like(alone, 31, seed) for seed in range(2)])
    z = np.random.default_rng(0).standard_normal((2, 7800), np.float32)
    expected = alone.synthesize(mels[1], z[1], precision="int8")
    np.testing.assert_array_equal(shared.synthesize(mels[1], z[1], precision="int8"), expected)
    np.testing.assert_array_equal(shared.synthesize(mels, z, precision="int8")[1], expected)


def test_two_products_fit_the_16_bits_of_processors_without_vnni():
    convolution, draw = Quantized(4, (3, 3), (1, 1)), np.random.default_rng(0)
    kernel, condition = draw.normal(size=(4, 4, 3, 3)), draw.normal(size=(6, 4))
    matrix = convolution.rounded(kernel, condition, {"kernel": 0.1}, np.zeros(4))["kernel"]
    assert 2**14 < 2 * 255 * np.abs(matrix.astype(int)).max() < 2**15


def test_a_model_that_does_nothing_gives_its_noise_back():
    config, weights = random_waveflow(channels=3, n_flows=4, n_group=8)
    model = on_cpu((config, {name: np.zeros_like(array) for name, array in weights.items()}))
    z = np.random.default_rng(0).standard_normal(512, np.float32)
    np.testing.assert_array_equal(model.synthesize(speech_like(model, 2), z, precision="int8"), z)


def test_it_is_refused_on_a_gpu_and_when_misspelt():
    runtime = Runtime(RuntimeConfig(device="cpu"))
    runtime.target = Target(tiled=False)
    model = WaveFlow(*random_waveflow(channels=3, n_flows=2), runtime)
    for precision, cause in (("int8", "only on a CPU"), ("int4", "'float32' or 'int8'")):
        with pytest.raises(ValueError, match=cause) as caught:
            model.stream(np.full((80, 3), -5), precision=precision)
        assert caught.value.field == "precision"
