"""A WaveFlow model's settings, and the weights that they call for."""

import math
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from tensorserve.kernels.arrays import Shape

Precision = Literal["float32", "int8"]

LAYERS = 8
HALVES = ("content", "gate")
"""The arguments of tanh and of the sigmoid. Computing them apart saves splitting them."""
LEAKY_SLOPE = 0.4

_HEIGHT_DILATIONS = {
    8: (1, 1, 1, 1, 1, 1, 1, 1),
    16: (1, 1, 1, 1, 1, 1, 1, 1),
    32: (1, 2, 4, 1, 2, 4, 1, 2),
    64: (1, 2, 4, 8, 16, 1, 2, 4),
    128: (1, 2, 4, 8, 16, 32, 64, 1),
}

KernelSide = Annotated[int, Field(ge=1, le=15)]


class AudioConfig(BaseModel):
    """How audio becomes a mel. Names and defaults are PaddleSpeech's."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    sample_rate: int = Field(22050, ge=1000, le=384_000)
    n_fft: int = Field(1024, ge=2, le=8192)
    win_length: PositiveInt = 1024
    hop_length: PositiveInt = 256
    fmin: float = Field(0, ge=0)
    fmax: float | None = 8000
    """None means half the sample rate."""
    n_mels: int = Field(80, ge=1, le=1024)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if max(self.win_length, self.hop_length) > self.n_fft:
            raise ValueError("win_length and hop_length must not exceed n_fft")
        if self.fmin >= (self.fmax or self.sample_rate / 2):
            raise ValueError("fmin must be below fmax")
        return self


class NetworkConfig(BaseModel):
    """The network's layout. Names and defaults are PaddleSpeech's."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    upsample_factors: tuple[PositiveInt, ...] = Field((16, 16), min_length=1, max_length=8)
    n_flows: int = Field(8, ge=2, le=256, multiple_of=2)
    n_layers: Literal[8] = 8
    n_group: Literal[8, 16, 32, 64, 128] = 16
    channels: PositiveInt = 128
    kernel_size: tuple[KernelSide, KernelSide] = (3, 3)
    sigma: float = Field(1.0, gt=0)

    def dilations(self, layer: int) -> tuple[int, int]:
        """A layer's dilation down the rows and along the columns."""
        return _HEIGHT_DILATIONS[self.n_group][layer], 2**layer

    def width_padding(self, layer: int) -> tuple[int, int]:
        total = (self.kernel_size[1] - 1) * self.dilations(layer)[1]
        return total - total // 2, total // 2

    def permutation(self, flow: int) -> list[int]:
        """The order of the rows after a flow. Each is its own inverse."""
        rows = self.n_group
        last = rows - 1 if flow < self.n_flows // 2 else rows // 2 - 1
        return [(last - row) % rows for row in range(rows)]

    def default_samples(self, frames: int) -> int:
        """How much audio a mel gives when no noise sets the length."""
        return self.condition_length(frames, trimmed=True) // self.n_group * self.n_group

    def condition_length(self, frames: int, trimmed: bool) -> int:
        """Samples that `frames` upsample to. PaddleSpeech's synthesis trims every stage."""
        length = frames
        for factor in self.upsample_factors:
            length = max(0, length * factor + factor % 2 - (factor if trimmed else 0))
        return length


class WaveFlowConfig(BaseModel):
    """The contents of `model.json`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    format_version: Literal[1] = 1
    kind: Literal["waveflow"] = "waveflow"
    data: AudioConfig = AudioConfig()
    model: NetworkConfig = NetworkConfig()
    stream_overlap_frames: int | None = Field(None, ge=0)
    """Context that a streamed chunk needs on each side. Measured at first use when absent."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        factors = self.model.upsample_factors
        if math.prod(factors) != self.data.hop_length:
            raise ValueError(
                f"upsample_factors {list(factors)} multiply to {math.prod(factors)}, "
                f"but hop_length is {self.data.hop_length}"
            )
        return self

    def weight_shapes(self) -> dict[str, Shape]:
        """Every stored array, under PaddleSpeech's names with weight norm folded in."""
        channels = self.model.channels
        kernels: dict[str, Shape] = {
            f"encoder.{stage}": (1, 1, 3, 2 * factor)
            for stage, factor in enumerate(self.model.upsample_factors)
        }
        for flow in range(self.model.n_flows):
            kernels[f"decoder.{flow}.input_proj"] = (channels, 1, 1, 1)
            for layer in range(LAYERS):
                prefix = f"decoder.{flow}.resnet.{layer}"
                kernels[f"{prefix}.conv"] = (2 * channels, channels, *self.model.kernel_size)
                kernels[f"{prefix}.condition_proj"] = (2 * channels, self.data.n_mels, 1, 1)
                kernels[f"{prefix}.out_proj"] = (2 * channels, channels, 1, 1)
            kernels[f"decoder.{flow}.output_proj"] = (2, channels, 1, 1)
        biases = {f"{name}.bias": shape[:1] for name, shape in kernels.items()}
        return {f"{name}.weight": shape for name, shape in kernels.items()} | biases
