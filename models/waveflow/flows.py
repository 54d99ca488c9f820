"""The stack of flows, run forward and in reverse on a signal folded to (batch, rows, columns)."""

from collections.abc import Callable
from contextvars import ContextVar

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.runtime import Runtime
from tensorserve.models.waveflow.config import WaveFlowConfig
from tensorserve.models.waveflow.resident_flows import ResidentFlows
from tensorserve.models.waveflow.tiled_flows import TiledFlows

progress_listener: ContextVar[Callable[[float], object] | None] = ContextVar(
    "progress", default=None
)
"""Called with each share of a synthesis as it is done."""


class Flows:
    """A model's weights on the device. Holds no state, so it serves many calls at once."""

    def __init__(self, config: WaveFlowConfig, weights: dict[str, Array], runtime: Runtime) -> None:
        self.runtime, self._rows = runtime, config.model.n_group
        self._flows = (TiledFlows if runtime.target.tiled else ResidentFlows)(
            config, weights, runtime
        )

    def invert(self, mel: Array, z: Array, first_column: int = 0) -> Array:
        """The audio for noise (batch, samples) that starts at a column of the mel's condition."""
        report = progress_listener.get() or (lambda share: None)
        return self._unfold(self._flows.invert(mel, self._fold(z), first_column, report))

    def transform(self, mel: Array, audio: Array) -> tuple[Array, Array]:
        """z and each item's log-determinant."""
        z, log_det = self._flows.transform(mel, self._fold(audio))
        return self._unfold(z), log_det

    def device_bytes(self, samples: int, forward: bool) -> int:
        """What a call on that many samples in all holds of a GPU's memory."""
        return self._flows.device_bytes(samples, forward)

    def _fold(self, signal: Array) -> Array:
        return signal.reshape(len(signal), -1, self._rows).swapaxes(1, 2).copy()

    def _unfold(self, rows: Array) -> Array:
        return rows.swapaxes(1, 2).copy().reshape(len(rows), -1)
