"""The `Decoder` contract and the loop that drives it."""

import itertools
import warnings
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from tensorserve.kernels.arrays import Array
from tensorserve.kernels.cancellation import check_cancelled
from tensorserve.kernels.errors import InvalidValueError
from tensorserve.kernels.inference_mode import track
from tensorserve.models.decoding.structures import map_leaves


class Decoder(ABC):
    """Inputs, states and outputs are arrays or nested dicts and sequences of arrays."""

    @abstractmethod
    def initialize(self, inits: Any) -> tuple[Any, Any, Array]:
        """Give the first inputs, the first states and the finished flags."""

    @abstractmethod
    def step(
        self, time: Array, inputs: Any, states: Any, **kwargs: Any
    ) -> tuple[Any, Any, Any, Array]:
        """Give the outputs, next states, next inputs and finished flags. `time` has shape (1,)."""

    def finalize(self, outputs: Any, final_states: Any, sequence_lengths: Array) -> tuple[Any, Any]:
        """Rework the time-major outputs and the final states."""
        return outputs, final_states

    @property
    def tracks_own_finished(self) -> bool:
        """Whether a step's flags replace the earlier ones, as they must if entries move."""
        return False


def dynamic_decode(
    decoder: Decoder,
    inits: Any = None,
    max_step_num: int | None = None,
    output_time_major: bool = False,
    impute_finished: bool = False,
    is_test: bool = False,
    return_length: bool = False,
    **kwargs: Any,
) -> tuple[Any, ...]:
    """Step until every entry is finished, or `max_step_num + 1` steps have run.

    Gives the stacked outputs and the final states, and the lengths if `return_length` is set.
    `is_test` is accepted for Paddle's sake; nothing is kept for training in either case.
    """
    inputs, states, finished = decoder.initialize(inits)
    finished = np.array(finished, bool)
    lengths = np.zeros(finished.shape, np.int64)
    history = []
    for time in itertools.count():
        if finished.all() or (max_step_num is not None and time > max(max_step_num, 0)):
            break
        check_cancelled()
        outputs, next_states, inputs, flags = decoder.step(
            np.array([time], np.int64), inputs, states, **kwargs
        )
        # Copied, since a decoder may fill the same buffer at every step.
        history.append(map_leaves(np.array, outputs))
        flags = np.array(flags, bool)
        if flags.size != finished.size:
            raise InvalidValueError(
                f"step gave finished flags of shape {flags.shape}, initialize {finished.shape}"
            )
        flags = flags.reshape(finished.shape)
        if decoder.tracks_own_finished:
            if hasattr(next_states, "lengths"):
                lengths = np.array(next_states.lengths)
            elif time == 0:
                warnings.warn("the states have no `lengths`, so the lengths stay 0", stacklevel=2)
            states, finished = next_states, flags
        else:
            if impute_finished:
                next_states = map_leaves(partial(_keep_finished, finished), states, next_states)
            lengths += ~finished
            states, finished = next_states, finished | flags

    if history:
        outputs = map_leaves(_stack, *history)
        with suppress(NotImplementedError):
            outputs, states = decoder.finalize(outputs, states, lengths)
    else:
        outputs = np.empty((0, *finished.shape), np.float32)
    outputs = map_leaves(partial(_present, output_time_major), outputs)
    # A state may be the caller's own array, which must not be frozen; a view of it can be.
    states = map_leaves(lambda x: track(x.view()) if isinstance(x, np.ndarray) else x, states)
    return (outputs, states, track(lengths)) if return_length else (outputs, states)


def _keep_finished(finished: Array, old: Any, new: Any) -> Array:
    flags = finished.reshape(-1) if finished.size == len(finished) else finished
    if np.shape(new)[: flags.ndim] != flags.shape:
        raise InvalidValueError(
            f"impute_finished needs states that start with the shape {flags.shape}, "
            f"not {np.shape(new)}"
        )
    mask = flags.reshape(flags.shape + (1,) * (np.ndim(new) - flags.ndim))
    return np.asarray(np.where(mask, old, new))


def _stack(*steps: Array) -> Array:
    shapes = {step.shape for step in steps}
    if len(shapes) > 1:
        raise InvalidValueError(f"an output changed shape between steps: {sorted(shapes)[:2]}")
    return np.stack(steps)


def _present(time_major: bool, output: Any) -> Array:
    array = np.asarray(output)
    return track(array.view() if time_major or array.ndim < 2 else array.swapaxes(0, 1).copy())
