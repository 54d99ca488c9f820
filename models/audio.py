"""Reading and writing audio files."""

import struct
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import numpy as np
import soundfile

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.errors import InvalidValueError

_BLOCK_SAMPLES = 2**20
_PCM16_SCALE = 32768


def read_audio(
    file: Path | BinaryIO, allow: Callable[[int, int], None] | None = None
) -> tuple[Array, int]:
    """Decode WAV, FLAC, OGG or MP3 to mono float32, and give its sample rate.

    `allow` is told the total and the added bytes as they are decoded, and may raise.
    """
    blocks: list[Array] = [np.empty(0, np.float32)]
    size = 0
    try:
        with soundfile.SoundFile(file) as sound:
            # A header's length may be absent or false, so the limit is on what really comes out.
            frames = max(1, _BLOCK_SAMPLES // sound.channels)
            while len(block := sound.read(frames, "float32", always_2d=True)):
                blocks.append(block.mean(axis=1))
                size += blocks[-1].nbytes
                if allow:
                    allow(size, blocks[-1].nbytes)
            return np.concatenate(blocks), int(sound.samplerate)
    except soundfile.LibsndfileError as error:
        raise InvalidValueError(
            f"cannot read the audio as WAV, FLAC, OGG or MP3: {error.error_string}", "audio"
        ) from None


def wav_header(samples: int, sample_rate: int) -> bytes:
    """The header of a mono 16-bit WAV.

    libsndfile seeks back to fill in the length, which a stream cannot do. With the true length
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
