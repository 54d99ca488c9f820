from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorserve import WaveFlow
from tensorserve.kernels.runtime import Runtime, RuntimeConfig, Target, get_runtime, use_runtime
from tensorserve.kernels.runtime.costs import waveflow as costs
from tensorserve.models.waveflow.importer import read_checkpoint
from tests import references
from tests.makers import DATA, decibels, random_mel, random_waveflow

GOLDEN = ["g8_c8", "g16_c8", "flows6_g8_c4", "protocol2_g16_c4"]


@cache
def golden(name):
    folder = DATA / "waveflow" / name
    return WaveFlow(*read_checkpoint(str(folder))), dict(np.load(folder / "case.npz"))


# PaddleSpeech's own inverse is wrong for six flows, so that case is checked by its round trip.
@pytest.mark.parametrize("name", [name for name in GOLDEN if "flows6" not in name])
def test_synthesis_matches_paddlespeech(name):
    model, case = golden(name)
    np.testing.assert_allclose(model.synthesize(case["mel"], case["z"]), case["audio"], 0, 1e-4)
    assert model.synthesize(case["mel"]).shape == case["audio"].shape


@pytest.mark.parametrize("name", GOLDEN)
def test_encoding_matches_paddlespeech_and_inverts(name):
    model, case = golden(name)
    z, log_det, log_likelihood = model.encode(case["audio_in"], case["mel"])
    np.testing.assert_allclose(z, case["z_out"], 0, 1e-4)
    np.testing.assert_allclose(log_det, case["log_det_per_item"].ravel(), 1e-4)
    np.testing.assert_allclose(-log_likelihood.mean(), case["loss"].item(), 1e-4)
    audio = case["audio_in"][:, : z.shape[1]]
    np.testing.assert_allclose(model.synthesize(case["mel"], z), audio, 0, 1e-4)


def assert_like_the_reference(config, weights, frames, cut=0):
    mel = random_mel(frames, config.data.n_mels)
    samples = config.model.condition_length(frames, trimmed=False) - cut
    audio = np.random.default_rng(1).normal(0, 0.3, samples).astype(np.float32)
    z, log_det = references.WaveFlow(config, weights).encode(audio, mel)
    model = WaveFlow(config, weights)
    encoded = model.encode(audio, mel)
    np.testing.assert_allclose(encoded.z, z, 0, 2e-5)
    np.testing.assert_allclose(encoded.log_det, log_det, 1e-4, 1e-2)
    np.testing.assert_allclose(model.synthesize(mel, z), audio[: len(z)], 0, 2e-5)


@pytest.fixture(params=["default", "as on a GPU"])
def either_way(request, device):
    runtime = Runtime(RuntimeConfig(device=device))
    if device == "cpu" and request.param != "default":
        runtime.target = Target(tiled=False)
    with use_runtime(runtime):
        yield


@settings(max_examples=15)
@given(
    n_group=st.sampled_from([8, 16, 32, 64, 128]),
    n_flows=st.sampled_from([2, 4, 6]),
    kernel_size=st.sampled_from([(3, 3), (1, 3), (3, 1), (2, 4), (4, 2), (3, 5)]),
    factors=st.sampled_from([(16, 16), (64,), (3, 5, 5), (7, 1, 10)]),
    bands=st.sampled_from([1, 5]),
    frames=st.integers(3, 9),
    cut=st.integers(0, 40),
)
def test_every_configuration(
    either_way, n_group, n_flows, kernel_size, factors, bands, frames, cut
):
    data = {"hop_length": int(np.prod(factors)), "n_mels": bands}
    layout = {"n_group": n_group, "n_flows": n_flows, "kernel_size": kernel_size}
    made = random_waveflow(data, channels=3, upsample_factors=factors, **layout)
    assert_like_the_reference(*made, frames, cut)


@pytest.mark.parametrize(
    ("n_group", "kernel_size", "frames"),
    [(8, (3, 3), 110), (8, (3, 3), 15), (8, (3, 3), 1), (128, (3, 3), 9), (8, (2, 4), 110)],
)
def test_wide_networks_in_tiles(lowering, monkeypatch, n_group, kernel_size, frames):
    monkeypatch.setattr(costs, "MIN_TILE_ELEMENTS", 1)
    layout = {"n_group": n_group, "kernel_size": kernel_size}
    assert_like_the_reference(*random_waveflow(channels=24, n_flows=2, **layout), frames, cut=9)


@pytest.mark.parametrize("memory", [0, 0.5])
def test_items_of_a_batch_do_not_meet(either_way, monkeypatch, memory):
    monkeypatch.setattr(costs, "ALL_ROWS_MEMORY", memory)
    config, weights = random_waveflow(channels=5, n_flows=2, n_group=32)
    mel = np.stack([random_mel(4, seed=seed) for seed in range(3)])
    audio = np.random.default_rng(1).normal(0, 0.3, (3, 992)).astype(np.float32)
    model, reference = WaveFlow(config, weights), references.WaveFlow(config, weights)
    z, log_det = map(np.stack, zip(*map(reference.encode, audio, mel), strict=True))
    encoded = model.encode(audio, mel)
    np.testing.assert_allclose(encoded.z, z, 0, 2e-5)
    np.testing.assert_allclose(encoded.log_det, log_det, 1e-4, 1e-2)
    np.testing.assert_allclose(model.synthesize(mel, z), audio, 0, 2e-5)


def test_a_stream_matches_the_whole_on_any_device(either_way):
    model, mel = WaveFlow.load(), random_mel(90)
    chunks = list(model.stream(mel, seed=5))
    assert len(chunks) > 1
    assert decibels(model.synthesize(mel, seed=5), np.concatenate(chunks)) > 40


def test_a_seed_repeats_and_sigma_scales_the_noise():
    model, mel = golden("g8_c8")[0], random_mel(6)
    audio = model.synthesize(mel, seed=3)
    assert audio.shape == (256 * 6 - 272,)
    np.testing.assert_array_equal(audio, model.synthesize(mel, seed=3))
    assert not np.allclose(audio, model.synthesize(mel, seed=4))
    halved = model.encode(model.synthesize(mel, sigma=0.5, seed=3), mel).z
    np.testing.assert_allclose(2 * halved, model.encode(audio, mel).z, atol=1e-4)


def test_threads_share_a_model_and_new_lengths_share_sessions():
    model = golden("g8_c8")[0]
    mels = [random_mel(frames) for frames in range(3, 11)]
    model.synthesize(random_mel(2))
    misses = get_runtime().cache_statistics()["misses"]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda mel: model.synthesize(mel, seed=0), mels))
    assert get_runtime().cache_statistics()["misses"] - misses <= 1
    for mel, audio in zip(mels, together, strict=True):
        np.testing.assert_array_equal(audio, model.synthesize(mel, seed=0))


@pytest.mark.parametrize("name", ["g8_c8", "g16_c8"])
def test_a_stream_matches_the_whole(name):
    model, mel = golden(name)[0], random_mel(420)
    chunks = list(model.stream(mel, seed=5))
    assert len(chunks) > 1
    assert decibels(model.synthesize(mel, seed=5), np.concatenate(chunks)) > 40


@pytest.mark.parametrize(
    ("call", "field", "cause"),
    [
        (lambda m: m.synthesize(random_mel(7).T), "mel", "transposed"),
        (lambda m: m.synthesize(random_mel(7) * np.nan), "mel", "NaN"),
        (lambda m: m.synthesize(random_mel(1)), "mel", "too few frames"),
        (lambda m: m.synthesize(random_mel(2), np.zeros(513)), "z", "covers only 512"),
        (lambda m: m.synthesize(random_mel(2), np.zeros((2, 64))), "z", "shape"),
        (lambda m: m.synthesize(random_mel(2), sigma=-1), "sigma", "greater"),
        (lambda m: m.encode(np.zeros(600), random_mel(2)), "audio", "covers only 512"),
        (lambda m: m.encode(np.zeros(3), random_mel(2)), "audio", "at least 8"),
        (lambda m: m.mel(np.zeros((5000, 2)), 22050), "audio", "mix the channels"),
        (lambda m: m.mel(np.zeros(0), 22050), "audio", "empty"),
    ],
)
def test_bad_input_names_its_cause(call, field, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        call(golden("g8_c8")[0])
    assert caught.value.field == field
