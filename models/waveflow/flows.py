"""The stack of flows, run forward and in reverse on a signal folded to (batch, rows, columns)."""

import threading
from collections.abc import Callable
from contextvars import ContextVar

import numpy as np

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.errors import InvalidValueError
from tensorserve.kernels.runtime import Runtime
from tensorserve.models.waveflow.config import Precision, WaveFlowConfig
from tensorserve.models.waveflow.probes import extreme_mels
from tensorserve.models.waveflow.quantized_flows import QuantizedFlows
from tensorserve.models.waveflow.resident_flows import ResidentFlows
from tensorserve.models.waveflow.tiled_flows import TiledFlows

_PROBE_SAMPLES = 4096

progress_listener: ContextVar[Callable[[float], object] | None] = ContextVar(
    "progress", default=None
)
"""Called with each share of a synthesis as it is done."""


class Flows:
    """A model's weights on the device. Holds no state, so it serves many calls at once."""

    def __init__(self, config: WaveFlowConfig, weights: dict[str, Array], runtime: Runtime) -> None:
        self.runtime, self._config, self._rows = runtime, config, config.model.n_group
        self._flows = (TiledFlows if runtime.target.tiled else ResidentFlows)(
            config, weights, runtime
        )
        self._quantized: QuantizedFlows | None = None
        self._quantizing = threading.Lock()

    def check(self, precision: Precision) -> None:
        if precision == "int8" and not isinstance(self._flows, TiledFlows):
            raise InvalidValueError(
                "precision int8 runs only on a CPU, and this model is on a GPU; "
                "leave precision out, or set TENSORSERVE_DEVICE=cpu",
                "precision",
            )

    def invert(
        self, mel: Array, z: Array, first_column: int = 0, precision: Precision = "float32"
    ) -> Array:
        """The audio for noise (batch, samples) that starts at a column of the mel's condition."""
        report = progress_listener.get() or (lambda share: None)
        flows = self._in_int8() if precision == "int8" else self._flows
        return self._unfold(flows.invert(mel, self._fold(z), first_column, report))

    def transform(self, mel: Array, audio: Array) -> tuple[Array, Array]:
        """z and each item's log-determinant."""
        z, log_det = self._flows.transform(mel, self._fold(audio))
        return self._unfold(z), log_det

    def device_bytes(self, samples: int, forward: bool) -> int:
        """What a call on that many samples in all holds of a GPU's memory."""
        return self._flows.device_bytes(samples, forward)

    def _in_int8(self) -> QuantizedFlows:
        """Made at first use, so that float32 pays nothing for it."""
        assert isinstance(self._flows, TiledFlows)
        with self._quantizing:
            if self._quantized is None:
                draw = np.random.default_rng(0)
                mel = extreme_mels(self._config.data, _PROBE_SAMPLES, draw)
                z = draw.normal(0, self._config.model.sigma, (len(mel), _PROBE_SAMPLES))
                self._quantized = QuantizedFlows(self._flows, mel, self._fold(z.astype(np.float32)))
            return self._quantized

    def _fold(self, signal: Array) -> Array:
        return signal.reshape(len(signal), -1, self._rows).swapaxes(1, 2).copy()

    def _unfold(self, rows: Array) -> Array:
        return rows.swapaxes(1, 2).copy().reshape(len(rows), -1)
