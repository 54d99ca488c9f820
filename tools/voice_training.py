"""A voice in training: its steps and its checkpoint."""

import random
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from pystoi import stoi
from pytorch_optimizer import SOAP

from tensorserve.models.waveflow.config import WaveFlowConfig
from tools.speech import Corpus
from tools.voice_losses import SpectralLoss, negative_log_likelihood
from tools.waveflow_torch import WaveFlow

CHECKPOINT = "checkpoint.pt"
WARM_UP_STEPS = 30
DECAY_SHARE = 0.5


@dataclass(frozen=True)
class Recipe:
    own: Corpus
    other: Corpus
    """Gives three excerpts in four."""
    device: str
    batch: int
    learning_rate: float
    likelihood_weight: float
    envelope_weight: float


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


class Training:
    def __init__(self, config: WaveFlowConfig, recipe: Recipe) -> None:
        self.config, self.recipe = config, recipe
        self.steps, self.seconds = 0, 0.0
        torch.manual_seed(0)
        self.network = WaveFlow(config)
        initialize(self.network)
        self.network.to(recipe.device)
        self._optimizer = SOAP(
            self.network.parameters(), lr=recipe.learning_rate, weight_decay=0, betas=(0.9, 0.97)
        )
        self._spectral = SpectralLoss(config.data.sample_rate, recipe.device)

    @classmethod
    def resume(cls, run: Path, recipe: Recipe) -> Self:
        state = torch.load(run / CHECKPOINT, map_location=recipe.device)
        training = cls(WaveFlowConfig.model_validate_json(state["config"]), recipe)
        training.network.load_state_dict(state["network"])
        training._optimizer.load_state_dict(state["optimizer"])
        training.steps, training.seconds = state["step"], state["seconds"]
        torch.manual_seed(training.steps)
        return training

    def save(self, run: Path) -> None:
        state = {
            "config": self.config.model_dump_json(),
            "network": self.network.state_dict(),
            "optimizer": self._optimizer.state_dict(),
            "step": self.steps,
            "seconds": self.seconds,
        }
        torch.save(state, run / "partial.pt")
        (run / "partial.pt").replace(run / CHECKPOINT)

    def step(self, share_left: float) -> float:
        """Spectral losses through the inverse, and the likelihood through the forward."""
        recipe, network = self.recipe, self.network
        self.steps += 1
        draw = random.Random(self.steps)
        corpora = [recipe.other if item % 4 else recipe.own for item in range(recipe.batch)]
        excerpts = [corpus.excerpt(draw) for corpus in corpora]
        draw.shuffle(excerpts)
        mel, audio = (torch.stack(part).to(recipe.device) for part in zip(*excerpts, strict=True))
        made = network.synthesize(mel, torch.randn_like(audio))
        # One excerpt in four is enough to keep the flow a usable density model.
        few = slice(max(1, recipe.batch // 4))
        loss = (
            self._spectral.mel_distance(made, audio)
            + recipe.envelope_weight * self._spectral.envelope_distance(made, audio)
            + recipe.likelihood_weight
            * negative_log_likelihood(*network.encode(audio[few], mel[few]))
        )
        self._optimizer.zero_grad()
        loss.backward()
        pace = min(1, self.steps / WARM_UP_STEPS, share_left / DECAY_SHARE)
        for group in self._optimizer.param_groups:
            group["lr"] = recipe.learning_rate * pace
        if torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0).isfinite():
            self._optimizer.step()
        return loss.item()

    @torch.no_grad()
    def intelligibility(self, clips: Corpus) -> float:
        noise, device = torch.Generator().manual_seed(0), self.recipe.device
        scores = []
        for mel, audio in clips.clips:
            z = torch.randn(1, len(audio), generator=noise)
            made = self.network.synthesize(torch.from_numpy(mel)[None].to(device), z.to(device))
            scores.append(stoi(audio, made[0].cpu().numpy(), self.config.data.sample_rate))
        return float(np.mean(scores))
