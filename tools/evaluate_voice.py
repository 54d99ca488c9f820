"""Measure a voice on the clips that training held out, beside Griffin-Lim on the same mels.

python -m tools.evaluate_voice SPEECH_DIR [--model REPOSITORY/NAME]
"""

from pathlib import Path
from typing import Annotated

import librosa
import numpy as np
import soxr
import typer
from pesq import pesq
from pystoi import stoi

from tensorserve import WaveFlow
from tensorserve.kernels.arrays import Array
from tensorserve.models.audio import read_audio
from tensorserve.models.waveflow.config import AudioConfig
from tools.speech import speech_files

PESQ_RATE = 16000
Scores = dict[str, float]


def griffin_lim(mel: Array, config: AudioConfig) -> Array:
    """librosa's, at its defaults: what a mel gives with no model at all."""
    magnitudes = librosa.feature.inverse.mel_to_stft(
        np.exp(mel),
        sr=config.sample_rate,
        n_fft=config.n_fft,
        power=1,
        fmin=config.fmin,
        fmax=config.fmax,
    )
    padded = librosa.griffinlim(
        magnitudes,
        hop_length=config.hop_length,
        win_length=config.win_length,
        center=False,
        random_state=0,
    )
    return padded[(config.n_fft - config.hop_length) // 2 :][: mel.shape[1] * config.hop_length]


def likeness(made: Array, audio: Array, mel: Array, voice: WaveFlow) -> Scores:
    rate, pair = voice.sample_rate, (audio[: len(made)], made)
    # Padded back to whole frames, so that both mels are aligned.
    again = voice.mel(np.pad(made, (0, len(audio) - len(made))), rate).mel
    return {
        "PESQ": pesq(PESQ_RATE, *(soxr.resample(each, rate, PESQ_RATE) for each in pair), "wb"),
        "STOI": stoi(*pair, rate),
        "Extended STOI": stoi(*pair, rate, extended=True),
        "Log-mel error": np.abs(again - mel)[:, :-2].mean(),
    }


def voice_scores(voice: WaveFlow, file: Path) -> Scores:
    mel, audio = voice.mel(*read_audio(file))
    made = voice.synthesize(mel, seed=0)
    error = np.sum((made - np.concatenate(list(voice.stream(mel, seed=0)))) ** 2)
    return likeness(made, audio, mel, voice) | {
        "Log-likelihood, nats per sample": float(voice.encode(audio, mel).log_likelihood),
        "Match of a stream with the whole, dB": 10 * np.log10(np.sum(made**2) / max(error, 1e-20)),
    }


def baseline_scores(voice: WaveFlow, file: Path) -> Scores:
    mel, audio = voice.mel(*read_audio(file))
    return likeness(griffin_lim(mel, voice.config.data), audio, mel, voice)


def table(columns: dict[str, list[Scores]]) -> str:
    """In Markdown: each measure's mean and range over the clips."""

    def cell(clips: list[Scores], measure: str) -> str:
        values = [clip[measure] for clip in clips if measure in clip]
        return f"{np.mean(values):.2f} ({min(values):.2f} to {max(values):.2f})" if values else ""

    rows = [["Measure", *columns], ["---"] * (len(columns) + 1)]
    for measure in next(iter(columns.values()))[0]:
        rows.append([measure, *(cell(clips, measure) for clips in columns.values())])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def compare(files: list[Path], model: Path | None) -> str:
    voices = {str(model): WaveFlow.load(model)} if model else {}
    voices["Bundled voice"] = WaveFlow.load()
    columns = {name: [voice_scores(each, file) for file in files] for name, each in voices.items()}
    columns["Griffin-Lim"] = [baseline_scores(next(iter(voices.values())), file) for file in files]
    return table(columns)


def main(
    speech: Path,
    model: Annotated[Path | None, typer.Option(help="Measured beside the bundled voice.")] = None,
    hold_out: Annotated[int, typer.Option(min=1, help="Last files of SPEECH to use.")] = 6,
) -> None:
    print(compare(speech_files(speech, hold_out)[1], model))


if __name__ == "__main__":
    typer.run(main)
