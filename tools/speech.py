"""A folder of speech as training examples."""

import random
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tensorserve.models.audio import read_audio
from tensorserve.models.waveflow.config import AudioConfig
from tensorserve.models.waveflow.frontend import mel_spectrogram

SUFFIXES = {".wav", ".flac", ".ogg", ".mp3"}


def speech_files(folder: Path, hold_out: int) -> tuple[list[Path], list[Path]]:
    """The files to train on, and the last `hold_out` by name to evaluate on."""
    files = sorted(path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES)
    if len(files) <= hold_out:
        raise SystemExit(f"{folder} has {len(files)} audio files; more than {hold_out} are needed")
    return files[: len(files) - hold_out], files[len(files) - hold_out :]


class Corpus:
    def __init__(self, files: list[Path], config: AudioConfig) -> None:
        self.hop = config.hop_length
        self.clips = [mel_spectrogram(*read_audio(file), config) for file in files]

    def excerpt(self, frames: int, draw: random.Random) -> tuple[Tensor, Tensor]:
        """A random stretch of mel and its audio; every frame is about equally likely."""
        starts = [max(0, mel.shape[1] - frames + 1) for mel, _ in self.clips]
        [index] = draw.choices(range(len(starts)), starts)
        mel, audio = self.clips[index]
        start = draw.randrange(starts[index])
        return (
            torch.from_numpy(np.array(mel[:, start : start + frames])),
            torch.from_numpy(audio[start * self.hop : (start + frames) * self.hop]),
        )
