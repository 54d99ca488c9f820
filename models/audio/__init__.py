"""Reading and writing audio files."""

from tensorserve.models.audio.reading import read_audio
from tensorserve.models.audio.wav import pcm16, wav_bytes, wav_header

__all__ = ["pcm16", "read_audio", "wav_bytes", "wav_header"]
