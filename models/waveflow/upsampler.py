"""The mel, stretched to one column a sample."""

import numpy as np

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.runtime import Graph, get_runtime
from tensorserve.models.waveflow.config import LEAKY_SLOPE, WaveFlowConfig


class Upsampler:
    """Each stage is a transposed convolution whose kernel spans three bands and two frames.

    The `factor` outputs between two frames are therefore one matrix product with those six
    neighbours, and come out time-major, as the network reads them.
    """

    def __init__(self, config: WaveFlowConfig, weights: dict[str, Array]) -> None:
        self._config = config
        bands = config.data.n_mels
        graph = Graph()
        x = graph.input()
        for stage, factor in enumerate(config.model.upsample_factors):
            padded = graph.op("Pad", graph.reshape(x, -1, 1, bands), graph.constant([1, 0, 1] * 2))
            frames = graph.slice(padded, 0, 1), graph.slice(padded, 0, 0, -1)
            neighbours = [
                graph.slice(frame, 2, 2 - tap, 2 - tap + bands)
                for tap in range(3)
                for frame in frames
            ]
            kernel = weights[f"encoder.{stage}.weight"].reshape(6, factor).T
            x = graph.op("MatMul", graph.constant(kernel, np.float32), graph.concat(neighbours, 1))
            x = graph.reshape(x, -1, bands)
            if factor > 1:
                x = graph.slice(x, 0, factor // 2, -(factor // 2))
            x = graph.op("Add", x, graph.constant(weights[f"encoder.{stage}.bias"], np.float32))
            x = graph.op("LeakyRelu", x, alpha=LEAKY_SLOPE)
        self._program = graph.finish(x)

    def rows(self, mel: Array, first_column: int, columns: int) -> Array:
        """Part of the folded condition as (rows, columns, bands + 1), the same for any part.

        The last channel is 1, so that the condition's projection adds the bias too.
        """
        rows, hop = self._config.model.n_group, self._config.data.hop_length
        start, stop = first_column * rows, (first_column + columns) * rows
        margin = len(self._config.model.upsample_factors) + 1
        first_frame = max(0, start // hop - margin)
        frames = mel[:, first_frame : stop // hop + 1 + margin]
        [samples] = get_runtime().run(self._program, frames.T)
        wanted = samples[start - first_frame * hop :][: stop - start]
        folded = np.empty((rows, columns, len(mel) + 1), np.float32)
        folded[..., :-1] = wanted.reshape(columns, rows, -1).swapaxes(0, 1)
        folded[..., -1] = 1
        return folded
