"""The mel, stretched to one column a sample."""

import numpy as np

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.runtime import Graph, Runtime, Value
from tensorserve.models.waveflow.config import LEAKY_SLOPE, WaveFlowConfig


def upsample(graph: Graph, x: Value, config: WaveFlowConfig, weights: dict[str, Array]) -> Value:
    """From (batch, frames, bands) to (batch, samples, bands).

    Each stage is a transposed convolution whose kernel spans three bands and two frames. The
    `factor` outputs between two frames are therefore one matrix product with those six
    neighbours, and come out time-major, as the network reads them.
    """
    bands = config.data.n_mels
    for stage, factor in enumerate(config.model.upsample_factors):
        padded = graph.op("Pad", graph.reshape(x, 0, -1, 1, bands), graph.constant([0, 1] * 4))
        frames = graph.slice(padded, 1, 1), graph.slice(padded, 1, 0, -1)
        neighbours = [
            graph.slice(frame, 3, 2 - tap, 2 - tap + bands) for tap in range(3) for frame in frames
        ]
        kernel = weights[f"encoder.{stage}.weight"].reshape(6, factor).T
        x = graph.op("MatMul", graph.constant(kernel, np.float32), graph.concat(neighbours, 2))
        x = graph.reshape(x, 0, -1, bands)
        if factor > 1:
            x = graph.slice(x, 1, factor // 2, -(factor // 2))
        x = graph.op("Add", x, graph.constant(weights[f"encoder.{stage}.bias"], np.float32))
        x = graph.op("LeakyRelu", x, alpha=LEAKY_SLOPE)
    return x


def frames_under(
    mel: Array, first_column: int, columns: int, config: WaveFlowConfig
) -> tuple[Array, slice]:
    """The part of a (batch, bands, frames) mel that these columns depend on, as `upsample` takes
    it, and where the columns' samples lie in its result."""
    rows, hop = config.model.n_group, config.data.hop_length
    start, stop = first_column * rows, (first_column + columns) * rows
    margin = len(config.model.upsample_factors) + 1
    first_frame = max(0, start // hop - margin)
    frames = mel[..., first_frame : stop // hop + 1 + margin].swapaxes(1, 2)
    return frames, slice(start - first_frame * hop, stop - first_frame * hop)


class Upsampler:
    def __init__(self, config: WaveFlowConfig, weights: dict[str, Array], runtime: Runtime) -> None:
        self._config, self._runtime = config, runtime
        graph = Graph()
        self._program = graph.finish(upsample(graph, graph.input(), config, weights))

    def rows(self, mel: Array, first_column: int, columns: int) -> Array:
        """Part of the folded condition as (rows, columns, bands + 1), the same for any part.

        The last channel is 1, so that the condition's projection adds the bias too.
        """
        rows = self._config.model.n_group
        frames, wanted = frames_under(mel[None], first_column, columns, self._config)
        [samples] = self._runtime.run(self._program, frames)
        folded = np.empty((rows, columns, len(mel) + 1), np.float32)
        folded[..., :-1] = samples[0, wanted].reshape(columns, rows, -1).swapaxes(0, 1)
        folded[..., -1] = 1
        return folded
