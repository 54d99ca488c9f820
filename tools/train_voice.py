"""Train a WaveFlow voice on a folder of speech, store it, and compare it with the bundled one.

    python -m tools.train_voice SPEECH_DIR RUN_DIR --minutes 240

Run the same command again to resume.
"""

import math
import time
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer

from tensorserve.models.waveflow.config import AudioConfig
from tools import voice_sizes
from tools.evaluate_voice import compare
from tools.export_voice import export
from tools.speech import Corpus, speech_files
from tools.voice_sizes import BUNDLED_CHANNELS, BUNDLED_FLOWS, BUNDLED_STEPS
from tools.voice_training import CHECKPOINT, Recipe, Training

SAVE_EVERY_SECONDS = 60


def train(
    training: Training,
    run: Path,
    validation: Corpus,
    seconds: float,
    steps: float,
    report_every: int,
) -> None:
    """Until the seconds or the steps are spent, counting those of earlier sittings."""
    started, saved, losses = time.monotonic() - training.seconds, training.seconds, []
    while (spent := max(training.seconds / seconds, training.steps / steps)) < 1:
        losses.append(training.step(share_left=1 - spent))
        training.seconds = time.monotonic() - started
        if training.seconds - saved >= SAVE_EVERY_SECONDS:
            training.save(run)
            saved = training.seconds
        if training.steps % report_every == 0:
            print(
                f"step {training.steps}: loss {np.median(losses):.3f}, "
                f"STOI {training.intelligibility(validation):.3f}, "
                f"{training.seconds / 60:.1f} minutes",
                flush=True,
            )
            losses.clear()
    training.save(run)


def main(
    speech: Path,
    run: Path,
    minutes: Annotated[
        float | None, typer.Option(min=0.01, help="The budget, which also chooses the size.")
    ] = None,
    extra: Annotated[Path | None, typer.Option(help="More speech, for 3 excerpts in 4.")] = None,
    hold_out: Annotated[int, typer.Option(min=0, help="Last files of SPEECH kept unseen.")] = 6,
    channels: Annotated[int | None, typer.Option(help="Default: by --minutes, or 16.")] = None,
    flows: int = BUNDLED_FLOWS,
    steps: Annotated[int | None, typer.Option(help="Default: by --minutes, or 1200.")] = None,
    likelihood_weight: float = 0.25,
    envelope_weight: float = 2.0,
    batch: Annotated[int | None, typer.Option(help="Default: 4 on a CPU, else 16.")] = None,
    frames: int = 24,
    learning_rate: float = 3e-3,
    report_every: int = 100,
    device: Annotated[str | None, typer.Option(help="Default: cuda if there is one.")] = None,
) -> None:
    """Train a voice, store it as RUN/voice, and compare it with the bundled one."""
    torch.set_flush_denormal(True)
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    corpus = partial(Corpus, config=AudioConfig(), frames=frames)
    seen, unseen = speech_files(speech, hold_out)
    own = corpus(seen)
    other = corpus(speech_files(extra, 0)[0]) if extra else own
    # Progress is read from two unseen clips, which leaves the others fit for a final test.
    validation = corpus(unseen[:2] or seen[:2])
    batch = batch or (4 if device == "cpu" else 16)
    recipe = Recipe(own, other, device, batch, learning_rate, likelihood_weight, envelope_weight)

    run.mkdir(parents=True, exist_ok=True)
    seconds = 60 * (minutes or math.inf)
    if (run / CHECKPOINT).exists():
        training = Training.resume(run, recipe)
    elif minutes and not channels:
        started, step_time = time.monotonic(), partial(voice_sizes.seconds_per_step, recipe=recipe)
        training = Training(voice_sizes.largest_voice(flows, seconds, step_time), recipe)
        training.seconds = time.monotonic() - started
    else:
        training = Training(voice_sizes.voice_config(channels or BUNDLED_CHANNELS, flows), recipe)
    print(
        f"Training {training.config.model.channels} channels "
        f"({voice_sizes.stored_bytes(training.config) / 1e6:.1f} MB) on {device}, "
        f"from step {training.steps}",
        flush=True,
    )
    last_step = steps or (math.inf if minutes else BUNDLED_STEPS)
    train(training, run, validation, seconds, last_step, report_every)
    print(f"Stored {export(run, run / 'voice')} after {training.steps} steps", flush=True)
    if unseen:
        report = compare(unseen, run / "voice")
        (run / "report.md").write_text(f"{report}\n")
        print(report)


if __name__ == "__main__":
    typer.run(main)
