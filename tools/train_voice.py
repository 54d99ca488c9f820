"""Train a small WaveFlow voice on a folder of speech.

    python -m tools.train_voice SPEECH_DIR RUN_DIR

Run the same command again to resume. `tools.export_voice` stores the result as a model.
"""

import random
import time
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
import typer
from pystoi import stoi
from pytorch_optimizer import SOAP

from tensorserve.models.waveflow.config import NetworkConfig, WaveFlowConfig
from tools.speech import Corpus, speech_files
from tools.voice_losses import SpectralLoss, negative_log_likelihood
from tools.waveflow_torch import WaveFlow

CHECKPOINT = "checkpoint.pt"
WARM_UP_STEPS = 30
DECAY_SHARE = 0.5


@torch.no_grad()
def initialize(network: WaveFlow) -> None:
    """Start as quiet noise, with an upsampler that interpolates and standardizes the mel."""
    for stage, (gain, bias) in zip(network.encoder, [(0.5, 5.8), (1.0, -3.0)], strict=True):
        factor = stage.stride[1]
        stage.weight.zero_()
        stage.weight[0, 0, 1] = gain * (
            1 - (torch.arange(2 * factor) - factor + 0.5).abs() / factor
        )
        stage.bias.fill_(bias)
    count = len(network.decoder)
    for index, flow in enumerate(network.decoder):
        # Audio is about twenty times smaller than z, and grows by a like factor in each flow.
        flow.input_proj.weight.mul_(10 ** (1 - index / (count - 1)))
        flow.input_proj.bias.zero_()
        flow.output_proj.weight.zero_()
        flow.output_proj.bias.copy_(torch.tensor([3.0 / count, 0]))


@torch.no_grad()
def intelligibility(network: WaveFlow, clips: Corpus, sample_rate: int, device: str) -> float:
    noise = torch.Generator().manual_seed(0)
    scores = []
    for mel, audio in clips.clips:
        z = torch.randn(1, len(audio), generator=noise)
        made = network.synthesize(torch.from_numpy(mel)[None].to(device), z.to(device))
        scores.append(stoi(audio, made[0].cpu().numpy(), sample_rate))
    return float(np.mean(scores))


def main(
    speech: Path,
    run: Path,
    extra: Annotated[Path | None, typer.Option(help="More speech, for 3 excerpts in 4.")] = None,
    hold_out: Annotated[int, typer.Option(help="Last files of SPEECH kept unseen.")] = 6,
    channels: int = 16,
    flows: int = 4,
    steps: int = 1200,
    likelihood_weight: float = 0.25,
    envelope_weight: float = 2.0,
    batch: int = 4,
    frames: int = 24,
    learning_rate: float = 3e-3,
    report_every: int = 100,
    device: str = "cpu",
) -> None:
    """Train with spectral losses through the inverse, and the likelihood through the forward."""
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    config = WaveFlowConfig(model=NetworkConfig(channels=channels, n_flows=flows, n_group=8))
    rate = config.data.sample_rate
    seen, unseen = speech_files(speech, hold_out)
    own = Corpus(seen, config.data)
    other = Corpus(speech_files(extra, 0)[0], config.data) if extra else own
    # Progress is read from two unseen clips, which leaves the others fit for a final test.
    validation = Corpus(unseen[:2] or seen[:2], config.data)

    network = WaveFlow(config)
    initialize(network)
    network.to(device)
    optimizer = SOAP(network.parameters(), lr=learning_rate, weight_decay=0, betas=(0.9, 0.97))
    spectral = SpectralLoss(rate, device)
    run.mkdir(parents=True, exist_ok=True)
    done = 0
    if (run / CHECKPOINT).exists():
        state = torch.load(run / CHECKPOINT, map_location=device)
        network.load_state_dict(state["network"])
        optimizer.load_state_dict(state["optimizer"])
        done = state["step"]

    losses = []
    for step in range(done + 1, steps + 1):
        draw = random.Random(step)
        excerpts = [(other if i % 4 else own).excerpt(frames, draw) for i in range(batch)]
        draw.shuffle(excerpts)
        mel, audio = (torch.stack(part).to(device) for part in zip(*excerpts, strict=True))
        made = network.synthesize(mel, torch.randn_like(audio))
        loss = (
            spectral.mel_distance(made, audio)
            + envelope_weight * spectral.envelope_distance(made, audio)
            # One excerpt is enough to keep the flow a usable density model.
            + likelihood_weight * negative_log_likelihood(*network.encode(audio[:1], mel[:1]))
        )
        optimizer.zero_grad()
        loss.backward()
        for group in optimizer.param_groups:
            remaining = (steps - step + 1) / (steps * DECAY_SHARE)
            group["lr"] = learning_rate * min(1, step / WARM_UP_STEPS, remaining)
        if torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0).isfinite():
            optimizer.step()
        losses.append(loss.item())

        if step % report_every == 0 or step == steps:
            state = {
                "config": config.model_dump_json(),
                "network": network.state_dict(),
                "optimizer": optimizer.state_dict(),
                "step": step,
            }
            torch.save(state, run / "partial.pt")
            (run / "partial.pt").replace(run / CHECKPOINT)
            score = intelligibility(network, validation, rate, device)
            print(
                f"step {step}: loss {np.median(losses):.3f}, STOI {score:.3f}, "
                f"{time.process_time() / 60:.1f} CPU minutes",
                flush=True,
            )
            losses.clear()


if __name__ == "__main__":
    typer.run(main)
