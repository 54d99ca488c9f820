"""Samples to mono 16-bit WAV."""

import struct

import numpy as np

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.errors import InvalidValueError

_PCM16_SCALE = 32768


def wav_header(samples: int, sample_rate: int) -> bytes:
    """The header of a mono 16-bit WAV.

    Audio libraries seek back to fill in the length, which a stream cannot do. With the true length
    written first, a stream that breaks off is also plainly short of it.
    """
    size = 2 * samples
    if size + 36 >= 2**32:
        raise InvalidValueError("the audio is too long for a WAV file, which holds 4 GiB")
    fmt = struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, sample_rate, 2 * sample_rate, 2, 16)
    riff = struct.pack("<4sI4s", b"RIFF", size + 36, b"WAVE")
    return riff + fmt + struct.pack("<4sI", b"data", size)


def pcm16(audio: Array) -> bytes:
    """Samples beyond full scale are clipped, where a plain cast would wrap them."""
    clipped = np.clip(audio, -1, (_PCM16_SCALE - 1) / _PCM16_SCALE)
    return bytes(np.rint(clipped * _PCM16_SCALE).astype("<i2").tobytes())


def wav_bytes(audio: Array, sample_rate: int) -> bytes:
    return wav_header(len(audio), sample_rate) + pcm16(audio)
