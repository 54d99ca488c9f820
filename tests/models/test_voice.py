import numpy as np
import pytest

from tensorserve import WaveFlow
from tensorserve.models.audio import read_audio
from tensorserve.models.waveflow.model import BUNDLED_VOICE
from tests.makers import DATA, decibels
from tests.processes import ROOT


@pytest.fixture(scope="module")
def voice():
    return WaveFlow.load()


@pytest.fixture(scope="module")
def speech(voice):
    return voice.mel(*read_audio(ROOT / "app" / "web" / "sample.wav"))


def test_the_bundled_voice_is_small_and_follows_its_mel(voice, speech):
    assert sum(file.stat().st_size for file in BUNDLED_VOICE.rglob("*") if file.is_file()) < 5e6
    again = voice.mel(voice.synthesize(speech.mel, seed=0), 22050).mel
    assert np.corrcoef(again.ravel(), speech.mel[:, : again.shape[1]].ravel())[0, 1] > 0.9


def test_speech_survives_the_round_trip(voice, speech):
    z = voice.encode(speech.audio, speech.mel).z
    np.testing.assert_allclose(voice.synthesize(speech.mel, z), speech.audio, 0, 1e-4)


def test_a_stream_of_speech_matches_the_whole(voice, speech):
    streamed = np.concatenate(list(voice.stream(speech.mel, seed=0)))
    assert decibels(voice.synthesize(speech.mel, seed=0), streamed) > 40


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
