"""Beam search, with the results of Paddle's `BeamSearchDecoder`."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from tensorserve.kernels.arrays import FLOAT32, FLOAT64, Array, DType, Shape, shared_batch
from tensorserve.kernels.errors import InvalidValueError
from tensorserve.kernels.runtime import Graph, Program, get_runtime
from tensorserve.models.decoding.decoder import Decoder
from tensorserve.models.decoding.structures import map_leaves

_EXCLUDED = -1e9
"""Paddle's score for a candidate that must lose to every real one."""


class BeamOutput(NamedTuple):
    scores: Array
    predicted_ids: Array
    parent_ids: Array


class BeamState(NamedTuple):
    cell_states: Any
    log_probs: Array
    finished: Array
    lengths: Array


@cache
def _ranking_program(dtype: DType) -> Program:
    """The best candidates of all beams. TopK puts the lower index first in a tie."""
    graph = Graph()
    logits, scores, only_end = (graph.input(dtype) for _ in range(3))
    finished, beam_size = graph.input(bool), graph.input(np.int64)
    log_probs = graph.op("Where", finished, only_end, graph.op("LogSoftmax", logits))
    candidates = graph.op("Flatten", graph.op("Add", log_probs, scores))
    return graph.finish(*graph.op_with_outputs(2, "TopK", candidates, beam_size))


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
        states = map_leaves(lambda x: np.repeat(np.expand_dims(x, 1), self.beam_size, 1), inits)
        log_probs = np.full(shape, _EXCLUDED, np.float32)
        log_probs[:, 0] = 0
        finished = np.zeros(shape, bool)
        inputs = self._embed(np.full(shape, self.start_token, np.int64))
        return inputs, BeamState(states, log_probs, finished, np.zeros(shape, np.int64)), finished

    def step(
        self, time: Array, inputs: Any, states: BeamState, **kwargs: Any
    ) -> tuple[BeamOutput, BeamState, Any, Array]:
        batch, beams = states.finished.shape
        merged = map_leaves(
            lambda x: np.reshape(x, (batch * beams, *np.shape(x)[2:])), (inputs, states.cell_states)
        )
        outputs, cell_states = map_leaves(
            lambda x: np.reshape(x, (batch, beams, *np.shape(x)[1:])), self.cell(*merged, **kwargs)
        )
        logits = np.asarray(self.output_fn(outputs) if self.output_fn else outputs)
        scores, best = self._rank(logits, states)
        parents, tokens = np.divmod(best, logits.shape[-1])

        inherited = np.arange(batch)[:, None], parents
        was_finished = states.finished[inherited]
        finished = was_finished | (tokens == self.end_token)
        next_states = BeamState(
            map_leaves(lambda x: x[inherited], cell_states),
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

    def _rank(self, logits: Array, states: BeamState) -> list[Array]:
        if logits.ndim != 3 or not 0 <= self.end_token < logits.shape[-1]:
            raise InvalidValueError(
                f"the logits must be (batch, beam, vocabulary) and include the end token "
                f"{self.end_token}; their shape is {logits.shape}"
            )
        if not np.isfinite(logits.max(axis=-1)[~states.finished]).all():
            raise InvalidValueError("the cell gave NaN or infinite logits", "states")
        dtype = FLOAT64 if logits.dtype == FLOAT64 else FLOAT32
        only_end = np.full(logits.shape[-1], _EXCLUDED, dtype)
        only_end[self.end_token] = 0
        return get_runtime().run(
            _ranking_program(dtype),
            logits.astype(dtype, copy=False),
            states.log_probs[..., None].astype(dtype, copy=False),
            only_end,
            states.finished[..., None],
            np.array([self.beam_size], np.int64),
        )
