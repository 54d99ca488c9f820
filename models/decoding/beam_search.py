"""Beam search, with the results of Paddle's `BeamSearchDecoder`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tensorserve.kernels.arrays import Array, Shape, shared_batch
from tensorserve.kernels.errors import InvalidValueError
from tensorserve.kernels.runtime import Runtime, Tensor, get_runtime
from tensorserve.models.decoding.decoder import Decoder
from tensorserve.models.decoding.ranking import EXCLUDED, LogitsError, rank
from tensorserve.models.decoding.structures import map_leaves


class BeamOutput(NamedTuple):
    scores: Array
    predicted_ids: Array
    parent_ids: Array


class BeamState(NamedTuple):
    cell_states: Any
    log_probs: Array
    finished: Array
    lengths: Array


class BeamSearchDecoder(Decoder):
    """`cell` maps (inputs, states) to (outputs, states), on batch and beam merged into one axis."""

    def __init__(
        self,
        cell: Callable[..., tuple[Any, Any]],
        start_token: int,
        end_token: int,
        beam_size: int,
        embedding_fn: Callable[[Array], Any] | None = None,
        output_fn: Callable[[Any], Array] | None = None,
    ) -> None:
        if (
            isinstance(beam_size, bool)
            or not isinstance(beam_size, int | np.integer)
            or beam_size < 1
        ):
            raise InvalidValueError("beam_size must be an integer of 1 or more", "beam_size")
        self.cell = cell
        self.start_token, self.end_token, self.beam_size = start_token, end_token, beam_size
        self.embedding_fn, self.output_fn = embedding_fn, output_fn

    @property
    def tracks_own_finished(self) -> bool:
        return True

    @staticmethod
    def tile_beam_merge_with_batch(x: ArrayLike, beam_size: int) -> Array:
        """Repeat each row for its beams, as an extra argument of the cell needs."""
        return np.repeat(x, beam_size, axis=0)

    def initialize(self, inits: Any) -> tuple[Any, BeamState, Array]:
        shapes: list[Shape] = []
        map_leaves(lambda leaf: shapes.append(np.shape(leaf)), inits)
        shape = shared_batch(shapes, "states"), self.beam_size
        states = self._spread(inits)
        log_probs = np.full(shape, EXCLUDED, np.float32)
        log_probs[:, 0] = 0
        finished = np.zeros(shape, bool)
        inputs = self._embed(np.full(shape, self.start_token, np.int64))
        return inputs, BeamState(states, log_probs, finished, np.zeros(shape, np.int64)), finished

    def step(
        self, time: Array, inputs: Any, states: BeamState, **kwargs: Any
    ) -> tuple[BeamOutput, BeamState, Any, Array]:
        logits, cell_states = self._advance(inputs, states, **kwargs)
        scores, parents, tokens = rank(
            logits, states.log_probs, states.finished, self.end_token, self._runtime()
        )
        inherited = np.arange(len(parents))[:, None], parents
        was_finished = states.finished[inherited]
        finished = was_finished | (tokens == self.end_token) | (scores == -np.inf)
        next_states = BeamState(
            self._inherit(cell_states, inherited),
            scores,
            finished,
            states.lengths[inherited] + ~was_finished,
        )
        return BeamOutput(scores, tokens, parents), next_states, self._embed(tokens), finished

    def finalize(
        self, outputs: BeamOutput, final_states: BeamState, sequence_lengths: Array
    ) -> tuple[Array, BeamState]:
        """Follow each final beam back through its parents."""
        ids = np.empty_like(outputs.predicted_ids)
        rows, beams = np.indices(ids.shape[1:])
        for time in reversed(range(len(ids))):
            ids[time] = outputs.predicted_ids[time, rows, beams]
            beams = outputs.parent_ids[time, rows, beams]
        return ids, final_states

    def _embed(self, tokens: Array) -> Any:
        return self.embedding_fn(tokens) if self.embedding_fn else tokens

    def _runtime(self) -> Runtime:
        return get_runtime()

    def _spread(self, inits: Any) -> Any:
        """The cell's first states, for every beam."""
        return map_leaves(lambda x: np.repeat(np.expand_dims(x, 1), self.beam_size, 1), inits)

    def _advance(self, inputs: Any, states: BeamState, **kwargs: Any) -> tuple[Tensor, Any]:
        """Every beam's logits, and the cell's next states."""
        batch, beams = states.finished.shape
        merged = map_leaves(
            lambda x: np.reshape(x, (batch * beams, *np.shape(x)[2:])), (inputs, states.cell_states)
        )
        outputs, cell_states = map_leaves(
            lambda x: np.reshape(x, (batch, beams, *np.shape(x)[1:])), self.cell(*merged, **kwargs)
        )
        logits = np.asarray(self.output_fn(outputs) if self.output_fn else outputs)
        if logits.shape[:-1] != (batch, beams):
            raise LogitsError(f"the logits must be (batch, beam, vocabulary), not {logits.shape}")
        return logits, cell_states

    def _inherit(self, cell_states: Any, parents: tuple[Array, Array]) -> Any:
        """Give each new beam the states of its parent, which is at (item, beam)."""
        return map_leaves(lambda x: x[parents], cell_states)
