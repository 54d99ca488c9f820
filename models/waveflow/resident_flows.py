"""The flows on a GPU. The mel and the signal go up once, and the result comes down once."""

from collections.abc import Callable

import numpy as np

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.cancellation import check_cancelled
from tensorserve.kernels.errors import DeviceMemoryError
from tensorserve.kernels.runtime import Runtime, Tensor, to_host
from tensorserve.kernels.runtime.costs import waveflow as costs
from tensorserve.models.waveflow import resident_network as network
from tensorserve.models.waveflow.config import LAYERS, WaveFlowConfig
from tensorserve.models.waveflow.network import row_orders
from tensorserve.models.waveflow.upsampler import frames_under


class ResidentFlows:
    def __init__(self, config: WaveFlowConfig, weights: dict[str, Array], runtime: Runtime) -> None:
        self._config, self._runtime = config, runtime
        self._shapes = shapes = network.Shapes(config.model, config.data.n_mels)
        self._condition_program = network.condition_program(config, weights)
        permutations, self._condition_rows = row_orders(config.model)
        self._weights: list[dict[str, Tensor]] = []
        for flow, permutation in enumerate(permutations):
            named = network.flow_weights(shapes, weights, flow)
            named["permutation"] = permutation.astype(np.int32)
            self._weights.append({name: runtime.to_device(x) for name, x in named.items()})

    def invert(
        self, mel: Array, z: Array, first_column: int, report: Callable[[float], object]
    ) -> Array:
        feeds_of = self._prepare(mel, z, first_column, rows=1)
        program, signal = network.inverse_program(self._shapes), _by_position(z)
        for flow in reversed(range(len(self._weights))):
            [signal] = self._runtime.run_on_device(program, feeds_of(flow) | {"signal": signal})
            report(1 / len(self._weights))
        return _by_item(signal, len(z))

    def transform(self, mel: Array, x: Array) -> tuple[Array, Array]:
        rows = self._rows_at_once(x.size)
        feeds_of = self._prepare(mel, x, 0, rows)
        program, signal = network.forward_program(self._shapes, rows == 1), _by_position(x)
        log_scales: Tensor = np.zeros((1, signal.shape[1]), np.float32)
        for flow in range(len(self._weights)):
            feeds = feeds_of(flow) | {"signal": signal, "log_scales": log_scales}
            signal, log_scales = self._runtime.run_on_device(program, feeds)
        log_det = to_host(log_scales)[0, :-1].reshape(len(x), -1).sum(axis=1, dtype=np.float64)
        return _by_item(signal, len(x)), log_det

    def device_bytes(self, samples: int, forward: bool) -> int:
        return self._bytes(samples, self._rows_at_once(samples) if forward else 1)

    def _bytes(self, samples: int, rows: int) -> int:
        shapes, layout = self._shapes, self._config.model
        condition = shapes.chunks * shapes.width
        lags = sum(layout.dilations(depth)[0] for depth in range(LAYERS))
        kept = (layout.kernel_size[0] - 1) * lags * shapes.width if rows == 1 else rows * condition
        layer = shapes.taps * (shapes.width + 3 * LAYERS) + 8 * shapes.width + condition
        running = condition + (kept + rows * layer) / layout.n_group + 4
        upsampling = 2 * condition + 3 * shapes.bands
        # The arena grows in doubling steps, so it holds up to twice what is in use.
        return int(2 * 4 * samples * max(upsampling, running))

    def _rows_at_once(self, samples: int) -> int:
        runtime, rows = self._runtime, self._config.model.n_group - 1
        memory = runtime.device.memory_bytes or runtime.config.max_intermediate_bytes
        fits = self._bytes(samples, rows) <= costs.ALL_ROWS_MEMORY * memory
        countable = samples * self._shapes.taps * self._shapes.width < runtime.target.max_elements
        return rows if fits and countable else 1

    def _prepare(
        self, mel: Array, signal: Array, first_column: int, rows: int
    ) -> Callable[[int], dict[str, Tensor]]:
        """Make what all flows read, and give the function that names it for one."""
        shapes, run = self._shapes, self._runtime.run_on_device
        batch, height, columns = signal.shape
        widest = shapes.width * max(height * shapes.chunks, rows * shapes.taps)
        if (batch * columns + 1) * widest > self._runtime.target.max_elements:
            raise DeviceMemoryError(
                f"{signal.size:,} samples are more than a GPU takes in one call; "
                "stream the audio, or send it in parts"
            )
        frames, wanted = frames_under(mel, first_column, columns, self._config)
        bounds = {"first": np.array([wanted.start]), "last": np.array([wanted.stop])}
        chunks = run(self._condition_program, {"frames": frames, **bounds})
        *taps, mask = run(network.taps_program(), network.taps_feeds(shapes, batch, columns, rows))
        shared = {f"taps{depth}": each for depth, each in enumerate(taps)} | {"mask": mask}

        def feeds_of(flow: int) -> dict[str, Tensor]:
            check_cancelled()
            condition = {
                f"condition{row}.{chunk}": chunks[source * shapes.chunks + chunk]
                for row, source in enumerate(self._condition_rows[flow])
                for chunk in range(shapes.chunks)
            }
            return shared | condition | self._weights[flow]

        return feeds_of


def _by_position(signal: Array) -> Tensor:
    """From (batch, rows, columns) to (rows, positions, 1), with the spare position."""
    rows = signal.swapaxes(0, 1).reshape(signal.shape[1], -1, 1)
    return np.pad(rows, [(0, 0), (0, 1), (0, 0)])


def _by_item(signal: Tensor, batch: int) -> Array:
    rows = to_host(signal)[:, :-1]
    return rows.reshape(len(rows), batch, -1).swapaxes(0, 1)
