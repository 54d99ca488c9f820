"""From a file of audio or a mel to a WAV file, for `tensorserve vocode`."""

from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import Progress

from tensorserve.codecs.npy import read_npy, read_npz
from tensorserve.kernels.arrays import Array
from tensorserve.kernels.errors import InvalidValueError, excerpt
from tensorserve.models.audio import read_audio, wav_bytes
from tensorserve.models.waveflow import WaveFlow
from tensorserve.models.waveflow.flows import progress_listener

_WHOLE_SECONDS = 30
"""Longer audio is vocoded in chunks, whose memory does not grow with the length."""


def vocode_file(source: Path, target: Path, model: Path | None, **parameters: Any) -> None:
    """`parameters` are those of `WaveFlow.synthesize`."""
    if not target.parent.is_dir():
        raise InvalidValueError(f"there is no folder {target.parent}")
    if target.exists() and target.samefile(source):
        raise InvalidValueError("the output would overwrite the input")
    vocoder = WaveFlow.load(model)
    if source.suffix.lower() in (".npy", ".npz"):
        speech = _synthesize(vocoder, _read_mel(source), parameters)
    elif parameters.get("mel_scale", "ln") != "ln":
        raise InvalidValueError(f"--mel-scale describes a mel, but {source.name} is audio")
    else:
        recording, rate = read_audio(source)
        speech = _synthesize(vocoder, vocoder.mel(recording, rate).mel, parameters)
        # The mel is that of the recording at full scale.
        speech *= recording.std() / (speech.std() or 1)
    target.write_bytes(wav_bytes(speech, vocoder.sample_rate))


def _read_mel(source: Path) -> Array:
    if source.suffix.lower() == ".npy":
        mel = read_npy(source.read_bytes(), "mel")
    else:
        arrays = read_npz(source.read_bytes(), lambda total, added: None)
        if "mel" not in arrays and len(arrays) != 1:
            raise InvalidValueError(
                f"{source.name} must hold one array, or one named mel; "
                f"it holds {excerpt(list(arrays))}"
            )
        mel = arrays["mel"] if "mel" in arrays else arrays.popitem()[1]
    if mel.ndim == 3 and len(mel) != 1:
        raise InvalidValueError(f"a WAV holds one mel, but {source.name} has a batch of {len(mel)}")
    return mel[0] if mel.ndim == 3 else mel


def _synthesize(vocoder: WaveFlow, mel: Array, parameters: dict[str, Any]) -> Array:
    samples = mel.size / vocoder.config.data.n_mels * vocoder.config.data.hop_length
    with Progress(console=Console(stderr=True)) as progress:
        task = progress.add_task("Synthesizing", total=1)
        if samples <= _WHOLE_SECONDS * vocoder.sample_rate:
            token = progress_listener.set(lambda share: progress.advance(task, share))
            try:
                chunks = [vocoder.synthesize(mel, **parameters)]
            finally:
                progress_listener.reset(token)
        else:
            chunks = []
            for chunk in vocoder.stream(mel, **parameters):
                chunks.append(chunk)
                progress.advance(task, len(chunk) / samples)
        progress.update(task, completed=1)
    return np.concatenate(chunks)
