"""A folder of speech as training examples."""

import random
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.errors import InvalidValueError
from tensorserve.kernels.runtime import Runtime, RuntimeConfig
from tensorserve.models.audio import read_audio
from tensorserve.models.waveflow.config import AudioConfig
from tensorserve.models.waveflow.frontend import mel_spectrogram

SUFFIXES = {".wav", ".flac", ".ogg", ".mp3", ".m4a", ".opus", ".webm"}


def speech_files(folder: Path, hold_out: int) -> tuple[list[Path], list[Path]]:
    """The files to train on, and the last `hold_out` by name to evaluate on."""
    files = sorted(path for path in folder.rglob("*") if path.suffix.lower() in SUFFIXES)
    if len(files) <= hold_out:
        raise SystemExit(f"{folder} has {len(files)} audio files; more than {hold_out} are needed")
    return files[: len(files) - hold_out], files[len(files) - hold_out :]


def _clip(file: Path, config: AudioConfig, runtime: Runtime) -> tuple[Array, Array]:
    try:
        return mel_spectrogram(*read_audio(file), config, runtime)
    except InvalidValueError as error:
        raise SystemExit(f"{file}: {error}") from None


class Corpus:
    def __init__(self, files: list[Path], config: AudioConfig, frames: int) -> None:
        self.hop, self.frames = config.hop_length, frames
        # The GPU is left to PyTorch.
        runtime = Runtime(RuntimeConfig(device="cpu"))
        self.clips = [_clip(file, config, runtime) for file in files]
        self._starts = [max(0, mel.shape[1] - frames + 1) for mel, _ in self.clips]
        self._running_starts = list(accumulate(self._starts))

    def excerpt(self, draw: random.Random) -> tuple[Tensor, Tensor]:
        """A random stretch of mel and its audio; every frame is about equally likely."""
        [index] = draw.choices(range(len(self.clips)), cum_weights=self._running_starts)
        mel, audio = self.clips[index]
        start = draw.randrange(self._starts[index])
        stop = start + self.frames
        return (
            torch.from_numpy(np.array(mel[:, start:stop])),
            torch.from_numpy(audio[start * self.hop : stop * self.hop]),
        )
