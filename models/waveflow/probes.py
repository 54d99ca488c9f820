"""Made-up speech, for measuring a model without a recording of its voice."""

import numpy as np

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.runtime import Runtime
from tensorserve.models.waveflow.config import AudioConfig
from tensorserve.models.waveflow.frontend import mel_spectrogram


def _vowel(config: AudioConfig, samples: int, draw: np.random.Generator) -> Array:
    time = np.arange(samples) / config.sample_rate
    pitch = 200 + 40 * np.sin(2 * np.pi * 1.5 * time)
    phase = 2 * np.pi * np.cumsum(pitch) / config.sample_rate
    harmonics = sum(np.sin(n * phase) / (1 + (n / 3) ** 2) for n in range(1, 20))
    return harmonics + 0.01 * draw.standard_normal(samples)


def _mel(audio: Array, config: AudioConfig, runtime: Runtime) -> Array:
    return mel_spectrogram(audio.astype(np.float32), config.sample_rate, config, runtime)[0]


def vowel_mel(
    config: AudioConfig, samples: int, draw: np.random.Generator, runtime: Runtime
) -> Array:
    """A held vowel. A trained voice carries its pitch furthest, and with it any disturbance."""
    # Speech is mostly well below its peak.
    return _mel(_vowel(config, samples, draw), config, runtime) - np.float32(1)


def extreme_mels(
    config: AudioConfig, samples: int, draw: np.random.Generator, runtime: Runtime
) -> Array:
    """A vowel and a hiss at full volume, each of which fades to silence."""
    fade = np.exp(np.interp(np.arange(samples) / samples, [0.5, 0.9], [0, -14]))
    sounds = _vowel(config, samples, draw), draw.standard_normal(samples)
    return np.stack([_mel(sound * fade, config, runtime) for sound in sounds])
