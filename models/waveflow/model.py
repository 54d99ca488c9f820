"""WaveFlow's Python interface."""

from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import NamedTuple, Self

from numpy.typing import ArrayLike

from tensorserve.kernels.arrays import Array, as_array
from tensorserve.kernels.errors import ModelError
from tensorserve.kernels.inference_mode import inference_mode, track
from tensorserve.kernels.runtime import Runtime, get_runtime
from tensorserve.models.repository import layout
from tensorserve.models.waveflow import storage
from tensorserve.models.waveflow.config import Precision, WaveFlowConfig
from tensorserve.models.waveflow.mel_scales import MelScale
from tensorserve.models.waveflow.tasks import Tasks

BUNDLED_VOICE = Path(__file__).parent / "voice"


class Encoding(NamedTuple):
    z: Array
    log_det: Array
    log_likelihood: Array
    """In nats per sample."""


class Features(NamedTuple):
    mel: Array
    audio: Array
    """Scaled and aligned with the mel."""


def _tensors(**values: ArrayLike | None) -> dict[str, Array]:
    return {name: as_array(value, name) for name, value in values.items() if value is not None}


def newest_version(folder: Path) -> Path:
    version = [folder, *layout.version_folders(folder).values()][-1]
    if not (version / layout.MANIFEST).exists():
        raise ModelError(
            f"{folder} holds no WaveFlow model; `tensorserve import-waveflow` makes one"
        )
    return version


class WaveFlow:
    """A vocoder. It keeps no state between calls, so threads may share one."""

    def __init__(
        self, config: WaveFlowConfig, weights: dict[str, Array], runtime: Runtime | None = None
    ) -> None:
        self.config = config
        self.sample_rate = config.data.sample_rate
        self._runtime = runtime or get_runtime()
        self.operations = Tasks(config, weights, self._runtime).operations()

    @classmethod
    def load(cls, path: str | PathLike[str] | None = None) -> Self:
        """Load REPOSITORY/NAME's highest version, one version's folder, or the bundled voice."""
        with inference_mode():
            return cls(*storage.read(newest_version(BUNDLED_VOICE if path is None else Path(path))))

    def synthesize(
        self,
        mel: ArrayLike,
        z: ArrayLike | None = None,
        sigma: float | None = None,
        seed: int | None = None,
        *,
        mel_scale: MelScale = "ln",
        precision: Precision = "float32",
    ) -> Array:
        """Audio for a (bands, frames) mel or a batch. A given `z` is used as it is."""
        parameters = {"sigma": sigma, "seed": seed, "mel_scale": mel_scale, "precision": precision}
        return self.operations["synthesize"].call(
            _tensors(mel=mel, z=z), parameters, self._runtime
        )["audio"]

    def stream(
        self,
        mel: ArrayLike,
        z: ArrayLike | None = None,
        sigma: float | None = None,
        seed: int | None = None,
        *,
        mel_scale: MelScale = "ln",
        precision: Precision = "float32",
    ) -> Iterator[Array]:
        """The audio of `synthesize` in successive chunks, in memory that does not grow with it."""
        parameters = {"sigma": sigma, "seed": seed, "mel_scale": mel_scale, "precision": precision}
        job = self.operations["synthesize"].plan(
            _tensors(mel=mel, z=z), parameters | {"stream": True}, self._runtime
        )
        assert job.stream
        return (track(piece["audio"]) for piece in job.stream().pieces)

    def encode(self, audio: ArrayLike, mel: ArrayLike, *, mel_scale: MelScale = "ln") -> Encoding:
        """The noise from which `synthesize` makes this audio, and the audio's likelihood."""
        tensors, parameters = _tensors(audio=audio, mel=mel), {"mel_scale": mel_scale}
        return Encoding(**self.operations["encode"].call(tensors, parameters, self._runtime))

    def mel(self, audio: ArrayLike, sample_rate: int) -> Features:
        """The mel of mono audio, or of a batch, at any sample rate."""
        parameters = {"sample_rate": sample_rate}
        return Features(
            **self.operations["mel"].call(_tensors(audio=audio), parameters, self._runtime)
        )
