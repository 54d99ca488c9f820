from collections import namedtuple
from contextvars import copy_context

import numpy as np
import pytest

from tensorserve import BeamSearchDecoder, Decoder, dynamic_decode, inference_mode
from tensorserve.kernels.cancellation import Cancellation, current_cancellation
from tensorserve.kernels.errors import CancelledError
from tensorserve.kernels.runtime import get_runtime
from tensorserve.models.decoding import ranking
from tests.makers import DATA

CASE = dict(np.load(DATA / "decoder" / "beam_gru.npz"))
Pair = namedtuple("Pair", "time count")


class Counter(Decoder):
    def __init__(self, ends):
        self.ends = np.array(ends)

    def initialize(self, inits):
        return None, inits, self.ends < 0

    def step(self, time, inputs, states, on_step=None):
        if on_step:
            on_step()
        outputs = {"pair": Pair(np.repeat(time, len(self.ends)), states.copy())}
        return outputs, states + 1, None, self.ends == time


@pytest.mark.parametrize("shape", [(3,), (3, 1), (3, 3, 2)])
@pytest.mark.parametrize(("impute", "final"), [(False, [4, 4, 4]), (True, [1, 3, 4])])
def test_lengths_and_states_follow_paddles_static_mode(shape, impute, final):
    outputs, states, lengths = dynamic_decode(
        Counter([0, 2, 3]), np.zeros(shape), impute_finished=impute, return_length=True
    )
    assert (lengths.tolist(), states.shape) == ([1, 3, 4], shape)
    assert states.reshape(3, -1)[:, -1].tolist() == final
    assert outputs["pair"].time.tolist() == [[0, 1, 2, 3]] * 3


@pytest.mark.parametrize(("limit", "steps"), [(-1, 1), (0, 1), (2, 3), (None, 10)])
def test_one_step_more_than_the_limit_runs(limit, steps):
    outputs, _ = dynamic_decode(Counter([9, 0]), np.zeros(2), limit, output_time_major=True)
    assert outputs["pair"].count.shape == (steps, 2)


def test_a_finished_batch_gives_empty_outputs_and_leaves_its_states_writable():
    inits = np.zeros(2)
    with inference_mode():
        outputs, _, lengths = dynamic_decode(Counter([-1, -1]), inits, return_length=True)
    assert (outputs.shape, lengths.tolist(), inits.flags.writeable) == ((2, 0), [0, 0], True)


def test_a_decode_is_cancelled_between_steps():
    cancellation, context = Cancellation(), copy_context()
    context.run(current_cancellation.set, cancellation)
    with pytest.raises(CancelledError):
        context.run(dynamic_decode, Counter([99]), np.zeros(1), on_step=cancellation.cancel)


def gru(x, h):
    xr, xu, xc = np.split(x @ CASE["weight_ih"].T + CASE["bias_ih"], 3, axis=1)
    hr, hu, hc = np.split(h @ CASE["weight_hh"].T + CASE["bias_hh"], 3, axis=1)
    reset, update = 1 / (1 + np.exp(-xr - hr)), 1 / (1 + np.exp(-xu - hu))
    h = update * h + (1 - update) * np.tanh(xc + reset * hc)
    return h, h


@pytest.mark.parametrize("prefix", ["", "short_"])
def test_beam_search_gives_paddles_results(prefix):
    decoder = BeamSearchDecoder(
        gru,
        *(int(CASE[name]) for name in ("start_token", "end_token", "beam_size")),
        embedding_fn=CASE["embedding"].__getitem__,
        output_fn=lambda h: h @ CASE["out_weight"] + CASE["out_bias"],
    )
    limit = int(CASE[f"{prefix}max_step_num"])
    ids, states, lengths = dynamic_decode(
        decoder, CASE["initial_states"], limit, return_length=True
    )
    for got, name in ((ids, "ids"), (lengths, "lengths"), (states.finished, "finished")):
        np.testing.assert_array_equal(got, CASE[prefix + name])
    np.testing.assert_allclose(states.log_probs, CASE[f"{prefix}scores"], 0, 1e-5)
    np.testing.assert_allclose(states.cell_states, CASE[f"{prefix}final_cell_states"], 0, 1e-5)


@pytest.mark.parametrize(
    ("logits", "best"),
    [([1, 3, 3, 3, 1, 3], [1, 2, 3]), ([-np.inf, -900, 0, 5], [3, 2, 1]), ([0, 1], [1, 0, 0])],
)
def test_ties_go_to_the_lower_index_and_scores_stay_finite(logits, best):
    decoder = BeamSearchDecoder(lambda tokens, h: (np.float32([logits] * len(h)), h), 0, 0, 3)
    ids, states = dynamic_decode(decoder, np.zeros((1, 1)), 0)
    assert ids[0, 0].tolist() == best
    assert np.isfinite(states.log_probs).all()


def scripted(*steps):
    """A cell that gives each step's logits by the last token."""

    def cell(tokens, time):
        return np.float32([steps[time[0]][token] for token in tokens]), time + 1

    return cell


def test_a_beam_with_no_possible_token_drops_out():
    never = [-np.inf] * 3
    cell = scripted({0: [-np.inf, 0, 0]}, {1: never, 2: never})
    ids, states, lengths = dynamic_decode(
        BeamSearchDecoder(cell, 0, 1, 2), np.zeros(1, int), return_length=True
    )
    assert (ids[0, 0, 0], lengths[0, 0]) == (1, 1)
    np.testing.assert_allclose(states.log_probs[0, 0], np.log(0.5), 1e-6)


@pytest.mark.parametrize(
    ("logits", "cause"), [([-np.inf] * 3, "-inf"), ([0, np.nan, 0], "NaN"), ([np.inf, 0, 0], "NaN")]
)
def test_logits_that_leave_no_beam_are_refused(logits, cause):
    with pytest.raises(ValueError, match=cause):
        dynamic_decode(BeamSearchDecoder(scripted({0: logits}), 0, 1, 2), np.zeros(1, int))


@pytest.mark.parametrize("seed", range(6))
def test_a_gpu_ranks_as_the_cpu_does(seed):
    """Few distinct values, so that candidates tie within and across beams."""
    draw, runtime = np.random.default_rng(seed), get_runtime()
    row = draw.choice(np.float32([-np.inf, 0, 1]), 40)
    logits = np.tile(row, (3, 5, 1))
    logits[0, 1] = -np.inf
    scores, finished = draw.choice(np.float32([-1, -8]), (3, 5)), draw.random((3, 5)) < 0.2
    expected = ranking._rank_on_host(logits, scores, finished, 7, runtime.host)
    got = ranking._rank_on_device(runtime.to_device(logits), 40, scores, finished, 7, runtime)
    np.testing.assert_array_equal(got[1], expected[1])
    np.testing.assert_allclose(got[0], expected[0], 1e-6)
