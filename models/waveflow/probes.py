"""Made-up speech, for measuring a model without a recording of its voice."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.runtime import Runtime
from tensorserve.models.waveflow.config import AudioConfig
from tensorserve.models.waveflow.frontend import MEL_FLOOR, filter_bank, mel_spectrogram


def _vowel(config: AudioConfig, samples: int, draw: np.random.Generator) -> Array:
    time = np.arange(samples) / config.sample_rate
    pitch = 200 + 40 * np.sin(2 * np.pi * 1.5 * time)
    phase = 2 * np.pi * np.cumsum(pitch) / config.sample_rate
    harmonics = sum(np.sin(n * phase) / (1 + (n / 3) ** 2) for n in range(1, 20))
    return harmonics + 0.01 * draw.standard_normal(samples)


def vowel_mel(
    config: AudioConfig, samples: int, draw: np.random.Generator, runtime: Runtime
) -> Array:
    """A held vowel. A trained voice carries its pitch furthest, and with it any disturbance."""
    vowel = _vowel(config, samples, draw).astype(np.float32)
    mel, _ = mel_spectrogram(vowel, config.sample_rate, config, runtime)
    # Speech is mostly well below its peak.
    return mel - np.float32(1)


def extreme_mels(config: AudioConfig, samples: int, draw: np.random.Generator) -> Array:
    """A vowel and a hiss at full volume, each of which fades to silence.

    The same to the last bit in any process. The front end's is not, where ONNX Runtime shares its
    long sums out among threads.
    """
    fade = np.exp(np.interp(np.arange(samples) / samples, [0.5, 0.9], [0, -14]))
    sounds = np.stack([_vowel(config, samples, draw), draw.standard_normal(samples)]) * fade
    sounds /= np.abs(sounds).max(axis=1, keepdims=True)
    margin = config.n_fft - config.hop_length
    padding = margin // 2, margin - margin // 2 + -samples % config.hop_length
    padded = np.pad(sounds, [(0, 0), padding], mode="reflect")
    frames = sliding_window_view(padded, config.n_fft, axis=1)[:, :: config.hop_length]
    windowed = frames[..., : config.win_length] * np.hanning(config.win_length + 1)[:-1]
    spectra = np.abs(np.fft.rfft(windowed, config.n_fft))
    mel = np.einsum("mk,sfk->smf", filter_bank(config), spectra)
    return np.asarray(np.log(np.maximum(mel, MEL_FLOOR)), np.float32)
