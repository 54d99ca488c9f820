"""Transformers' greedy and beam searches for one prompt, as `Decoder`s.

`step` takes the keyword `cell`, which gives the logits that follow a `Feed`. So a search can be run
by `dynamic_decode`, or a step at a time beside others.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorserve.kernels.arrays import FLOAT32, Array
from tensorserve.kernels.errors import ModelFaultError
from tensorserve.kernels.runtime import Runtime
from tensorserve.models.decoding import Decoder
from tensorserve.models.decoding.ranking import best_candidates, log_softmax
from tensorserve.models.generation.processors import Processor
from tensorserve.models.generation.sampling import Sampler
from tensorserve.models.generation.settings import Settings


class Feed(NamedTuple):
    """What the network reads next, a row for each beam."""

    tokens: list[int]
    parents: list[int]
    """The row of the last step that each continues."""


class Hypothesis(NamedTuple):
    score: float
    tokens: Array


class State(NamedTuple):
    sequences: Array
    """(beams, length), with the prompt."""
    scores: Array
    ended: tuple[Hypothesis, ...] = ()
    """Best first."""


class Search(Decoder):
    def __init__(
        self,
        settings: Settings,
        new_tokens: int,
        processors: Sequence[Processor],
        sampler: Sampler | None,
    ) -> None:
        self._settings, self._new_tokens = settings, new_tokens
        self._processors, self._sampler = processors, sampler

    def initialize(self, inits: Sequence[int]) -> tuple[Feed, State, Array]:
        """The first step's logits are those of the whole prompt, `inits`."""
        self._prompt_length = len(inits)
        state = State(np.array([inits], np.int64), np.zeros(1, FLOAT32))
        return Feed([inits[-1]], [0]), state, np.array([False])

    def settled(self, state: State) -> Array:
        """The new tokens that no later step can change."""
        return (state.ended[0].tokens if state.ended else state.sequences[0])[self._prompt_length :]

    def is_end(self, token: int) -> bool:
        return token in self._settings.eos_token_id

    def _process(self, state: State, scores: Array) -> None:
        for tokens, row in zip(state.sequences, scores, strict=True):
            for processor in self._processors:
                processor(tokens, row)


def _checked(logits: Array) -> Array:
    if not np.isfinite(logits.max(axis=1)).all():
        raise ModelFaultError("the model's logits hold NaN or +inf, or are all -inf")
    return logits


def _stuck() -> ModelFaultError:
    return ModelFaultError("the model's generation settings leave no token that may follow")


class SingleSearch(Search):
    """Takes the likeliest token, or with a sampler draws one."""

    def step(
        self, time: Array, inputs: Feed, states: State, **kwargs: Any
    ) -> tuple[Array, State, Feed, Array]:
        scores = _checked(kwargs["cell"](inputs))
        if self._processors:
            self._process(states, scores := scores.copy())
        if self._sampler:
            # Noise would be lost in the rounding of large scores.
            scores = self._sampler.perturbed(scores - max(scores.max(), np.finfo(FLOAT32).min))
        token = int(scores.argmax())
        if scores[0, token] == -np.inf:
            raise _stuck()
        finished = self.is_end(token) or time[0] + 1 >= self._new_tokens
        state = State(np.append(states.sequences, [[token]], axis=1), states.scores)
        return np.array([token]), state, Feed([token], [0]), np.array([finished])


class BeamSearch(Search):
    """A beam that ends leaves the beam, and is ranked among the ended with a length penalty."""

    def __init__(
        self,
        settings: Settings,
        new_tokens: int,
        processors: Sequence[Processor],
        sampler: Sampler | None,
        stops: Callable[[Array], bool],
        runtime: Runtime,
    ) -> None:
        """`stops` tells whether new tokens hold a stop string."""
        super().__init__(settings, new_tokens, processors, sampler)
        self._stops, self._runtime = stops, runtime

    def settled(self, state: State) -> Array:
        return state.sequences[:0, 0] if len(state.sequences) else super().settled(state)

    def step(
        self, time: Array, inputs: Feed, states: State, **kwargs: Any
    ) -> tuple[Array, State, Feed, Array]:
        settings, length = self._settings, int(time[0]) + 1
        scores, parents, tokens = self._candidates(states, _checked(kwargs["cell"](inputs)))
        sequences = np.column_stack([states.sequences[parents], tokens])
        ended, going = list(states.ended), []
        for place, sequence in enumerate(sequences):
            if not (
                length >= self._new_tokens
                or self.is_end(sequence[-1])
                or self._stops(sequence[self._prompt_length :])
            ):
                going.append(place)
            elif place < settings.num_beams:
                score = float(scores[place]) / length**settings.length_penalty
                ended.append(Hypothesis(score, sequence))
        ended = sorted(ended, key=lambda each: -each.score)[: settings.num_beams]
        going = sorted(going, key=lambda place: -scores[place])[: settings.num_beams]
        if going and not self._may_improve(float(scores[going[0]]), length, ended):
            going = []
        if not going and not ended:
            raise _stuck()
        state = State(sequences[going], scores[going], tuple(ended))
        feed = Feed(tokens[going].tolist(), parents[going].tolist())
        return np.array([len(going)]), state, feed, np.array([not going])

    def _candidates(self, state: State, logits: Array) -> tuple[Array, Array, Array]:
        """Enough of them that all beams can go on, however many end."""
        count = (1 + max(1, len(self._settings.eos_token_id))) * self._settings.num_beams
        log_probs = log_softmax(logits, self._runtime)
        self._process(state, log_probs)
        ranked = self._sampler.perturbed(log_probs) if self._sampler else log_probs
        keys, parents, tokens = best_candidates(ranked, state.scores, count, self._runtime)
        parents, tokens = parents[keys > -np.inf], tokens[keys > -np.inf]
        return log_probs[parents, tokens] + state.scores[parents], parents, tokens

    def _may_improve(self, best: float, length: int, ended: list[Hypothesis]) -> bool:
        early, penalty = self._settings.early_stopping, self._settings.length_penalty
        if len(ended) < self._settings.num_beams:
            return True
        if early == "never" and penalty > 0:
            length = self._new_tokens
        return early is not True and bool(best / length**penalty > ended[-1].score)
