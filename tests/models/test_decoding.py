from collections import namedtuple

import numpy as np
import pytest

from tensorserve import BeamSearchDecoder, Decoder, dynamic_decode, inference_mode
from tensorserve.kernels.cancellation import Cancellation
from tensorserve.kernels.errors import CancelledError
from tensorserve.scheduling.lanes import run_as_request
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
    cancellation = Cancellation()
    with pytest.raises(CancelledError):
        run_as_request(
            lambda: dynamic_decode(Counter([99]), np.zeros(1), on_step=cancellation.cancel),
            cancellation,
        )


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
