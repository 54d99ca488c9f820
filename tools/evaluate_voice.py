"""Measure a voice on the clips that training held out.

python -m tools.evaluate_voice SPEECH_DIR [--model REPOSITORY/NAME]
"""

from pathlib import Path

import numpy as np
import typer
from pystoi import stoi

from tensorserve import WaveFlow
from tensorserve.models.audio import read_audio
from tools.speech import speech_files


def main(speech: Path, model: Path | None = None, hold_out: int = 6) -> None:
    voice = WaveFlow.load(model)
    print("clip, STOI, extended STOI, log-mel error, nats per sample, stream match in dB")
    rows = []
    for file in speech_files(speech, hold_out)[1]:
        mel, audio = voice.mel(*read_audio(file))
        made = voice.synthesize(mel, seed=0)
        streamed = np.concatenate(list(voice.stream(mel, seed=0)))
        # Padded back to whole frames, so that both mels are aligned.
        again = voice.mel(np.pad(made, (0, len(audio) - len(made))), voice.sample_rate).mel
        rows.append(
            [
                stoi(audio[: len(made)], made, voice.sample_rate),
                stoi(audio[: len(made)], made, voice.sample_rate, extended=True),
                np.abs(again - mel)[:, :-2].mean(),
                voice.encode(audio, mel).log_likelihood,
                10 * np.log10(np.sum(made**2) / np.sum((made - streamed) ** 2)),
            ]
        )
        print(file.stem, *(f"{value:.3f}" for value in rows[-1]), sep=", ")
    print("mean", *(f"{value:.3f}" for value in np.mean(rows, axis=0)), sep=", ")


if __name__ == "__main__":
    typer.run(main)
