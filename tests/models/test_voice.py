import numpy as np
import pytest

from tensorserve import WaveFlow
from tensorserve.kernels.errors import InvalidValueError
from tensorserve.kernels.runtime import get_runtime, use_runtime
from tensorserve.models.audio import read_audio
from tensorserve.models.waveflow.config import AudioConfig
from tensorserve.models.waveflow.frontend import filter_bank, mel_spectrogram
from tensorserve.models.waveflow.mel_scales import natural_log
from tensorserve.models.waveflow.model import BUNDLED_VOICE
from tests.makers import DATA, decibels, random_mel
from tests.processes import ROOT


@pytest.fixture(scope="module")
def voice():
    return WaveFlow.load()


@pytest.fixture(scope="module")
def speech(voice):
    return voice.mel(*read_audio(ROOT / "app" / "web" / "sample.wav"))


def test_the_bundled_voice_is_small_and_follows_its_mel(voice, speech):
    assert sum(file.stat().st_size for file in BUNDLED_VOICE.rglob("*") if file.is_file()) < 8e6
    again = voice.mel(voice.synthesize(speech.mel, seed=0), 22050).mel
    assert np.corrcoef(again.ravel(), speech.mel[:, : again.shape[1]].ravel())[0, 1] > 0.9


def test_speech_survives_the_round_trip(voice, speech):
    z = voice.encode(speech.audio, speech.mel).z
    np.testing.assert_allclose(voice.synthesize(speech.mel, z), speech.audio, 0, 1e-4)


def test_a_stream_of_speech_matches_the_whole(voice, speech):
    streamed = np.concatenate(list(voice.stream(speech.mel, seed=0)))
    assert decibels(voice.synthesize(speech.mel, seed=0), streamed) > 40


def test_int8_speech_is_near_float32s_whole_and_streamed(speech):
    with use_runtime(get_runtime().host):
        voice = WaveFlow.load()
    exact = voice.synthesize(speech.mel, seed=0)
    whole = voice.synthesize(speech.mel, seed=0, precision="int8")
    streamed = np.concatenate(list(voice.stream(speech.mel, seed=0, precision="int8")))
    assert 25 < decibels(exact, whole) < 60
    assert 25 < decibels(exact, streamed) < 60
    assert decibels(whole, streamed) > 40


@pytest.mark.parametrize("samples", [5000, 5001, 5120])
def test_the_front_end_equals_librosas(voice, samples):
    case = np.load(DATA / "frontend.npz")
    mel, audio = voice.mel(case["audio"][:samples], 22050)
    np.testing.assert_allclose(mel, case[f"mel_{samples}"], 0, 1e-3)
    delay = (5120 - samples) // 2
    scaled = case["audio"][:samples] * 0.999 / abs(case["audio"][:samples]).max()
    np.testing.assert_allclose(audio[delay : delay + samples], scaled, 0, 1e-6)


def test_silence_and_batches(voice):
    mel, audio = voice.mel(np.zeros((2, 300), np.int16), 22050)
    assert (mel.shape, audio.shape, audio.any()) == ((2, 80, 2), (2, 512), False)
    np.testing.assert_allclose(mel, np.log(1e-5), 1e-6)


def test_mel_scales_up_only_what_reaches_minus_60_dbfs(voice):
    tone = np.sin(np.arange(2560) / 8)
    assert abs(voice.mel(0.0011 * tone, 22050).audio).max() == pytest.approx(0.999)
    np.testing.assert_allclose(voice.mel(0.0009 * tone, 22050).audio, 0.0009 * tone, 1e-6)


SCALES = {"log10": lambda mel: mel / np.log(10), "db": lambda mel: mel * 20 / np.log(10)}


@pytest.mark.parametrize(("scale", "convert"), [*SCALES.items(), ("linear", np.exp)])
def test_a_mel_on_any_scale_gives_the_same_audio(voice, speech, scale, convert):
    mel = speech.mel[:, 40:50]
    audio = voice.synthesize(mel, seed=0)
    np.testing.assert_allclose(
        voice.synthesize(convert(mel), seed=0, mel_scale=scale), audio, 0, 1e-4
    )
    streamed = np.concatenate(list(voice.stream(convert(mel), seed=0, mel_scale=scale)))
    np.testing.assert_allclose(streamed, audio, 0, 1e-4)
    z = voice.encode(audio, convert(mel), mel_scale=scale).z
    np.testing.assert_allclose(z, voice.encode(audio, mel).z, 0, 1e-2)


def test_a_mel_on_the_wrong_scale_is_refused(voice, speech):
    mel, db = speech.mel, SCALES["db"](speech.mel)
    for values, scale in [
        (db, "ln"),
        (np.maximum(db - db.max(), -80), "ln"),
        (np.maximum(db + 15, -55), "ln"),
        (np.stack([mel] * 3 + [db]), "ln"),
        (np.exp(mel), "ln"),
        (np.exp(mel), "db"),
        (db, "log10"),
        (mel, "linear"),
        (mel, "decibels"),
    ]:
        with pytest.raises(InvalidValueError, match="mel_scale") as refusal:
            voice.synthesize(values, mel_scale=scale)
        assert refusal.value.field == "mel_scale"


def test_natural_logarithms_from_other_tools_are_taken_as_they_are(speech):
    draw, power = np.random.default_rng(0), 2 * speech.mel
    floored = [np.pad(power, [(0, 0), (0, 300)], constant_values=low) for low in (-36, -87.3, 0)]
    drawn = [random_mel(2000), draw.random((80, 9)), draw.normal(size=(80, 9)), np.zeros((80, 9))]
    for mel in [power, power + 2 * np.log(32768) + 6, *floored, *drawn]:
        np.testing.assert_array_equal(natural_log(mel[None], "ln")[0], mel)


@pytest.mark.parametrize(
    ("n_fft", "win_length", "fmax"),
    [(1024, 1024, 8000), (2048, 1200, None), (400, 400, None), (441, 300, 7600), (257, 257, None)],
)
def test_the_front_end_equals_numpys_transform_at_any_length(speech, n_fft, win_length, fmax):
    config = AudioConfig(n_fft=n_fft, win_length=win_length, fmax=fmax, n_mels=40)
    audio = speech.audio[:51200]
    mel, _ = mel_spectrogram(audio, 22050, config, get_runtime().host)
    padded = np.pad(audio, ((n_fft - 256) // 2, (n_fft - 255) // 2), "reflect").astype(float)
    frames = np.lib.stride_tricks.sliding_window_view(padded * 0.999 / abs(audio).max(), n_fft)
    spare = n_fft - win_length
    window = np.pad(np.hanning(win_length + 1)[:-1], (spare // 2, spare - spare // 2))
    expected = filter_bank(config) @ abs(np.fft.rfft(frames[::256] * window)).T
    np.testing.assert_allclose(mel, np.log(np.maximum(expected, 1e-5)), 0, 1e-3)
