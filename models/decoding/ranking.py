"""Choosing the best candidates of all beams, where the logits lie. Ties go to the lower index."""

import math
from functools import cache

import numpy as np

from tensorserve.kernels.arrays import FLOAT32, FLOAT64, Array, DType
from tensorserve.kernels.errors import InvalidValueError
from tensorserve.kernels.runtime import (
    DeviceTensor,
    Graph,
    Program,
    Runtime,
    Tensor,
    Value,
    to_host,
)

EXCLUDED = -1e9
"""Paddle's score for a candidate that must lose to every real one."""
_MOST_ON_DEVICE = 2**24
"""Candidates of one item. Their indices have to be exact in float32."""


class LogitsError(InvalidValueError):
    """A step's logits leave nothing to choose by."""


def rank(
    logits: Tensor, scores: Array, finished: Array, end_token: int, runtime: Runtime
) -> tuple[Array, Array, Array]:
    """The scores, parents and tokens of the next beams, best first, each as (batch, beam).

    `logits` holds a row for each beam. A beam whose logits are all -inf has no candidates.
    """
    vocabulary = math.prod(logits.shape) // scores.size
    if not 0 <= end_token < vocabulary:
        raise LogitsError(f"the {vocabulary} logits do not include the end token {end_token}")
    if (
        isinstance(logits, DeviceTensor)
        and logits.dtype in (FLOAT32, np.float16)
        and vocabulary * scores.shape[1] <= _MOST_ON_DEVICE
    ):
        best, index = _rank_on_device(logits, vocabulary, scores, finished, end_token, runtime)
    else:
        rows = to_host(logits).reshape(*scores.shape, vocabulary)
        best, index = _rank_on_host(rows, scores, finished, end_token, runtime.host)
    if min(best[:, 0].tolist()) <= EXCLUDED:
        raise LogitsError("the logits of every beam are all -inf, so no token can follow", "states")
    return best, *np.divmod(index, vocabulary)


def log_softmax(logits: Array, runtime: Runtime) -> Array:
    return runtime.run(_log_softmax_program(), logits)[0]


def best_candidates(
    log_probs: Array, scores: Array, count: int, runtime: Runtime
) -> tuple[Array, Array, Array]:
    """As `rank`, for one item whose (beam, vocabulary) log-probabilities may have been changed."""
    most = np.array([min(count, log_probs.size)], np.int64)
    best, index = runtime.run(_candidates_program(), log_probs[None], scores[None, :, None], most)
    return best[0], *np.divmod(index[0], log_probs.shape[1])


def _not_numbers() -> LogitsError:
    return LogitsError("the logits hold NaN or +inf", "states")


def _rank_on_host(
    logits: Array, scores: Array, finished: Array, end_token: int, runtime: Runtime
) -> list[Array]:
    dtype = FLOAT64 if logits.dtype == FLOAT64 else FLOAT32
    logits = logits.astype(dtype, copy=False)
    peaks = logits.max(axis=-1)
    if not np.isfinite(peaks).all():
        stuck = (peaks == -np.inf) & ~finished
        if not np.isfinite(peaks[~finished & ~stuck]).all():
            raise _not_numbers()
        # The softmax of such a row is NaN, so it is ranked as a finished one that cannot win.
        scores, finished = np.where(stuck, -np.inf, scores), finished | stuck
    only_end = np.full(logits.shape[-1], EXCLUDED, dtype)
    only_end[end_token] = 0
    return runtime.run(
        _host_program(dtype),
        logits,
        scores[..., None].astype(dtype, copy=False),
        only_end,
        finished[..., None],
        np.array([scores.shape[1]], np.int64),
    )


@cache
def _host_program(dtype: DType) -> Program:
    graph = Graph()
    logits, scores, only_end = (graph.input(dtype) for _ in range(3))
    finished, beam_size = graph.input(bool), graph.input(np.int64)
    log_probs = graph.op("Where", finished, only_end, graph.op("LogSoftmax", logits))
    return _finish_with_best(graph, log_probs, scores, beam_size)


@cache
def _log_softmax_program() -> Program:
    graph = Graph()
    return graph.finish(graph.op("LogSoftmax", graph.input(FLOAT32)))


@cache
def _candidates_program() -> Program:
    graph = Graph()
    return _finish_with_best(graph, *map(graph.input, (FLOAT32, FLOAT32, np.dtype(np.int64))))


def _finish_with_best(graph: Graph, log_probs: Value, scores: Value, count: Value) -> Program:
    """The CPU's TopK puts the lower index first in a tie."""
    candidates = graph.op("Flatten", graph.op("Add", log_probs, scores))
    return graph.finish(*graph.op_with_outputs(2, "TopK", candidates, count))


def _rank_on_device(
    logits: Tensor,
    vocabulary: int,
    scores: Array,
    finished: Array,
    end_token: int,
    runtime: Runtime,
) -> list[Array]:
    batch, beams = scores.shape
    best, index, masses = runtime.run(
        _device_program(logits.dtype),
        logits,
        np.array([batch, beams, vocabulary], np.int64),
        scores[..., None].astype(FLOAT32),
        finished[..., None],
        np.array([beams], np.int64),
        *(np.array(number, FLOAT32) for number in (end_token, vocabulary, beams * vocabulary)),
    )
    if not np.isfinite(masses[..., 0][~finished]).all():
        raise _not_numbers()
    order = np.arange(batch)[:, None], np.lexsort((index, -best))
    return [best[order], index[order]]


@cache
def _device_program(dtype: DType) -> Program:
    """The best candidates in any order, their indices, and sums that show any NaN in a beam.

    A GPU's TopK may take any of the candidates that tie for the last place. So it only finds that
    place's score, and a second one chooses among those that have it by keys that cannot tie.
    """
    graph = Graph(store_constants=True)

    def number(value: float) -> Value:
        return graph.constant(value, FLOAT32)

    given, shape, scores = graph.input(dtype), graph.input(np.int64), graph.input(FLOAT32)
    finished, beams = graph.input(bool), graph.input(np.int64)
    end_token, vocabulary, count = (graph.input(FLOAT32) for _ in range(3))
    logits = graph.op("Reshape", graph.cast(given, FLOAT32), shape)
    # WebGPU has no LogSoftmax. The two bounds keep a row of -inf from becoming NaN.
    peaks = graph.op_with_outputs(2, "TopK", logits, graph.constant([1]))[0]
    shifted = graph.op("Sub", logits, graph.op("Max", peaks, number(float(np.finfo("f").min))))
    masses = graph.op("ReduceSum", graph.op("Exp", shifted), graph.constant([2]))
    log_probs = graph.op("Sub", shifted, graph.op("Log", graph.op("Max", masses, number(1))))

    is_end = graph.op("Equal", graph.op("Range", number(0), vocabulary, number(1)), end_token)
    only_end = graph.op("Where", is_end, number(0), number(EXCLUDED))
    following = graph.op("Where", finished, only_end, log_probs)
    candidates = graph.op("Flatten", graph.op("Add", following, scores))

    last = graph.slice(graph.op_with_outputs(2, "TopK", candidates, beams)[0], 1, -1)
    earliness = graph.op("Neg", graph.op("Range", number(0), count, number(1)))
    keys = graph.op("Where", graph.op("Equal", candidates, last), earliness, number(EXCLUDED))
    keys = graph.op("Where", graph.op("Greater", candidates, last), number(1), keys)
    index = graph.op_with_outputs(2, "TopK", keys, beams)[1]
    return graph.finish(graph.op("GatherElements", candidates, index, axis=1), index, masses)
