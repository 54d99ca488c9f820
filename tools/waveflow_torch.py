"""WaveFlow in eager PyTorch: the network that voices are trained as, and the speed baseline.

Its state dict has the names and shapes of `weights.safetensors`.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from tensorserve.models.waveflow.config import LAYERS, LEAKY_SLOPE, WaveFlowConfig


class Layer(nn.Module):
    def __init__(self, config: WaveFlowConfig, index: int) -> None:
        super().__init__()
        channels, kernel = config.model.channels, config.model.kernel_size
        dilation = config.model.dilations(index)
        self.history = (kernel[0] - 1) * dilation[0]
        left, right = config.model.width_padding(index)
        self.surplus = left - right
        self.conv = nn.Conv2d(channels, 2 * channels, kernel, padding=(0, left), dilation=dilation)
        self.condition_proj = nn.Conv2d(config.data.n_mels, 2 * channels, 1)
        self.out_proj = nn.Conv2d(channels, 2 * channels, 1)

    def forward(
        self, hidden: Tensor, condition: Tensor, past: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Give the next hidden rows, the skip output, and the rows to cache."""
        if past is None:
            rows = functional.pad(hidden, (0, 0, self.history, 0))
        else:
            rows = torch.cat([past, hidden], dim=2)
        convolved = self.conv(rows)
        if self.surplus:
            convolved = convolved[..., : -self.surplus]
        content, gate = (convolved + self.condition_proj(condition)).chunk(2, dim=1)
        residual, skip = self.out_proj(content.tanh() * gate.sigmoid()).chunk(2, dim=1)
        return hidden + residual, skip, rows[:, :, hidden.shape[2] :]


class Flow(nn.Module):
    def __init__(self, config: WaveFlowConfig) -> None:
        super().__init__()
        self.input_proj = nn.Conv2d(1, config.model.channels, 1)
        self.resnet = nn.ModuleList(Layer(config, index) for index in range(LAYERS))
        self.output_proj = nn.Conv2d(config.model.channels, 2, 1)

    def forward(
        self, rows: Tensor, condition: Tensor, caches: list[Tensor | None]
    ) -> tuple[Tensor, ...]:
        """The log-scale and shift for the rows after `rows`. Updates `caches`."""
        hidden, total = self.input_proj(rows), None
        for index, layer in enumerate(self.resnet):
            hidden, skip, caches[index] = layer(hidden, condition, caches[index])
            total = skip if total is None else total + skip
        return tuple(self.output_proj(total).chunk(2, dim=1))


def invert_flow(
    flow: Callable[..., Sequence[Tensor]], z: Tensor, conditions: Sequence[Tensor]
) -> Tensor:
    """Undo one flow, a row at a time."""
    noise = z.split(1, dim=2)
    rows, caches = [noise[0]], [None] * LAYERS
    for row in range(1, len(noise)):
        log_scale, shift = flow(rows[-1], conditions[row], caches)
        rows.append((noise[row] - shift) * (-log_scale).exp())
    return torch.cat(rows, dim=2)


class WaveFlow(nn.Module):
    def __init__(self, config: WaveFlowConfig) -> None:
        super().__init__()
        self.layout = config.model
        self.encoder = nn.ModuleList(
            nn.ConvTranspose2d(1, 1, (3, 2 * factor), (1, factor), (1, factor // 2))
            for factor in config.model.upsample_factors
        )
        self.decoder = nn.ModuleList(Flow(config) for _ in range(config.model.n_flows))

    def encode(self, audio: Tensor, mel: Tensor) -> tuple[Tensor, Tensor]:
        """z and each item's log-determinant."""
        x, condition = self.fold(audio, mel)
        log_det = audio.new_zeros(len(audio))
        for index, flow in enumerate(self.decoder):
            log_scale, shift = flow(x[:, :, :-1], condition[:, :, 1:], [None] * LAYERS)
            x = torch.cat([x[:, :, :1], x[:, :, 1:] * log_scale.exp() + shift], dim=2)
            log_det = log_det + log_scale.sum(dim=(1, 2, 3))
            order = self.layout.permutation(index)
            x, condition = x[:, :, order], condition[:, :, order]
        return x.transpose(2, 3).flatten(1), log_det

    def synthesize(self, mel: Tensor, z: Tensor) -> Tensor:
        return self.invert(*self.fold(z, mel))

    def invert(
        self, x: Tensor, condition: Tensor, undo: Callable[..., Tensor] = invert_flow
    ) -> Tensor:
        """From folded noise to audio. `undo` may be a compiled stand-in for `invert_flow`."""
        conditions = [row.contiguous() for row in condition.split(1, dim=2)]
        for index in range(len(self.decoder)):
            conditions = [conditions[row] for row in self.layout.permutation(index)]
        for index, flow in reversed(list(enumerate(self.decoder))):
            order = self.layout.permutation(index)
            conditions = [conditions[row] for row in order]
            x = undo(flow, x[:, :, order], conditions)
        return x.transpose(2, 3).flatten(1)

    def fold(self, signal: Tensor, mel: Tensor) -> tuple[Tensor, Tensor]:
        condition = mel[:, None]
        for stage in self.encoder:
            condition = functional.leaky_relu(stage(condition), LEAKY_SLOPE)
        rows = self.layout.n_group
        length = signal.shape[1] // rows * rows
        x, condition = (
            part[..., :length].unflatten(2, (-1, rows)).transpose(2, 3)
            for part in (signal[:, None], condition[:, 0])
        )
        return x, condition
