"""The memory that a request can come to hold, whoever it shares its steps with."""

import math

from tensorserve.kernels.errors import LimitError
from tensorserve.kernels.operation import Cost
from tensorserve.kernels.runtime import Runtime
from tensorserve.models.generation.cache import DECODER, ENCODER
from tensorserve.models.generation.last_logits import cuts_early
from tensorserve.models.generation.network import Network
from tensorserve.models.generation.scheduler import Policy
from tensorserve.models.generation.settings import Architecture
from tensorserve.models.generation.trial import Abilities

_CACHE_COPIES = 3
"""In a step: as given, as made, and what a layer derives from it."""
_LOGITS_COPIES = 8
"""With the log-probabilities, their noise and their ranking."""
_ATTENTION_COPIES = 4
_ACTIVATIONS = 24
"""Held at once for a token, in units of the model's width."""
_TOKENS_AT_ONCE = 256
_PADDING_SHARE = 1 / 64
"""Of the weights. A batch's padding then takes about as long to go through as another step."""
_PADDING_RANGE = 64, 1024
_BYTES_PER_RESULT_TOKEN = 1000
"""A piece that waits to be sent."""


class Footprint:
    def __init__(self, network: Network, architecture: Architecture, abilities: Abilities) -> None:
        self._abilities, self._paired = abilities, network.has_encoder
        self._context = architecture.context or math.inf
        self._heads, self._head_size = max(network.heads, architecture.heads), network.head_size
        graph = network.first.outline.graph if network.first.outline else None
        self._logits_of_all = not self._paired and not (graph and cuts_early(graph))
        self._weights = sum(math.prod(each.dims) for each in graph.initializer) if graph else 0
        padded = abilities.bytes_per_token[ENCODER if self._paired else DECODER]
        padding = int(4 * self._weights * _PADDING_SHARE / max(1, padded))
        shares = not abilities.runs_alone_because
        self.policy = Policy(
            shares,
            min(max(padding, _PADDING_RANGE[0]), _PADDING_RANGE[1]) if shares else 0,
            _TOKENS_AT_ONCE if abilities.reads_in_parts else None,
        )

    def cost(self, prompt: int, source: int, new: int, beams: int, runtime: Runtime) -> Cost:
        """Takes lengths in tokens. How long it will run is only a guess, but the memory is not."""
        lengths, side = [prompt + new, source], ENCODER if self._paired else DECODER
        lengths[side] = int(min(lengths[side] + self.policy.most_padding, self._context + 1))
        sizes, vocabulary = self._abilities.bytes_per_token, self._abilities.vocabulary
        cache = beams * (lengths[DECODER] * sizes[DECODER] + lengths[ENCODER] * sizes[ENCODER])
        whole = source or prompt
        part = min(whole, self.policy.tokens_at_once or whole)
        reading = self._heads * (_ATTENTION_COPIES * whole + _ACTIVATIONS * self._head_size)
        reading += vocabulary if self._logits_of_all else 0
        network = _CACHE_COPIES * cache + 4 * part * reading
        search = 4 * _LOGITS_COPIES * beams * vocabulary
        if network + search > (limit := runtime.config.max_intermediate_bytes):
            what = f"the working memory in bytes for {whole} tokens and {new} new ones"
            raise LimitError(what, network + search, "max_intermediate_bytes", limit)
        on_device = 0 if runtime.device.memory_bytes is None else network
        return Cost(
            2.0 * self._weights * (whole + beams * new),
            new * _BYTES_PER_RESULT_TOKEN,
            network + search - on_device,
            on_device,
            guessed=True,
        )
