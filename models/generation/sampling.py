"""Drawing tokens at random, as the best of scores with Gumbel noise."""

import numpy as np

from tensorserve.kernels.arrays import Array


class Sampler:
    """Each token has its own noise, so rounding in the scores changes a draw only at a near tie.

    A draw by cumulative probability would be moved by the rounding of all tokens before it.
    """

    def __init__(self, seed: int) -> None:
        self._generator = np.random.Generator(np.random.PCG64(seed))

    def perturbed(self, scores: Array) -> Array:
        """The n best of these are n draws without replacement from the scores' softmax."""
        uniform = self._generator.random(scores.size)
        noisy = scores.flatten()
        possible = np.flatnonzero(noisy > -np.inf)
        with np.errstate(divide="ignore"):
            noisy[possible] -= np.log(-np.log(uniform[possible]))
        return noisy.reshape(scores.shape)
