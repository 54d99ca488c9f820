"""Finding out what a network can do, by trying it when it is loaded."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.errors import ModelError, ModelFaultError
from tensorserve.models.generation.cache import DECODER, Cache, Rows
from tensorserve.models.generation.network import Network
from tensorserve.models.onnx.graph import nodes

_LENGTHS = 3, 9, 6
_ROUNDING = {2: 5e-2, 4: 1e-3, 8: 1e-3}
"""By a float's bytes, as a share of the logits' standard deviation."""
_MIXING = "DynamicQuantize", "QAttention", "Random", "Bernoulli", "Multinomial"
"""Operators whose effect on other rows a trial might miss."""


class Abilities(NamedTuple):
    vocabulary: int
    bytes_per_token: list[int]
    """Of the cache, for the decoder and for the encoder."""
    reads_in_parts: bool
    """Whether a prompt may be read a part at a time."""
    runs_alone_because: str
    """Empty if requests may share its steps."""


def try_out(network: Network, context: int | None) -> Abilities:
    try:
        logits, cache = _begin(network, [0, 0])
        vocabulary = logits.shape[1]
        network.bytes_per_token(cache)
        # Beams need two rows.
        logits, cache = network.advance(network.gather([Rows(cache, [0, 0])]), np.zeros((2, 1)))
    except ModelFaultError as error:
        raise ModelError(f"it cannot decode: {error}") from None
    sizes = network.bytes_per_token(cache)
    if np.isnan(logits).any():
        raise ModelError("it cannot decode: its logits are NaN")
    rng = np.random.default_rng(0)
    prompts = [rng.integers(vocabulary, size=length).tolist() for length in _LENGTHS]
    rounding = _ROUNDING[min(tensor.dtype.itemsize for tensor in cache.tensors.values())]

    def agree(comparison: Callable[[], tuple[Array, Array]]) -> bool:
        try:
            lone, other = comparison()
        except ModelFaultError:
            return False
        return np.allclose(lone, other, rtol=0, atol=rounding * lone.std(where=np.isfinite(lone)))

    in_parts = not network.has_encoder and agree(lambda: _read_both_ways(network, prompts[1]))
    outline = network.first.outline
    operators = {node.op_type for node in nodes(outline.graph)} if outline else set()
    if mixing := sorted(name for name in operators if name.startswith(_MIXING)):
        reason = f"its {mixing[0]} nodes work across the batch"
    elif not agree(lambda: _step_both_ways(network, prompts, context)):
        reason = "its logits changed when a trial was padded and shared its step"
    else:
        reason = ""
    return Abilities(vocabulary, sizes, in_parts, reason)


def _begin(network: Network, prompt: list[int]) -> tuple[Array, Cache]:
    return network.begin(prompt[:1], prompt) if network.has_encoder else network.begin(prompt)


def _read_both_ways(network: Network, prompt: list[int]) -> tuple[Array, Array]:
    _, cache = network.begin(prompt[:4])
    return network.begin(prompt)[0], network.advance(cache, np.array([prompt[4:]]))[0]


def _step_both_ways(
    network: Network, prompts: list[list[int]], context: int | None
) -> tuple[Array, Array]:
    caches = [_begin(network, prompt)[1] for prompt in prompts]
    tokens = np.array([prompt[-1:] for prompt in prompts])
    lone = [network.advance(cache, tokens[row, None])[0] for row, cache in enumerate(caches[:-1])]
    together = network.gather([Rows(cache, [0]) for cache in caches])
    positions = together.lengths[:, DECODER, None].copy()
    # Some rotary embeddings are scaled by the furthest position of the whole batch.
    positions[-1] = context - 1 if context else positions[-1]
    return np.concatenate(lone), network.advance(together, tokens, positions)[0][:-1]
