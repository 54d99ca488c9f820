"""Requests that share steps."""

import gc
import threading
from contextvars import copy_context
from queue import SimpleQueue

import numpy as np
import pytest

from tensorserve import TextModel
from tensorserve.kernels.budget import current_budget
from tensorserve.kernels.cancellation import Cancellation, current_cancellation
from tensorserve.kernels.errors import CancelledError, ModelFaultError
from tensorserve.kernels.runtime import get_runtime
from tensorserve.models.generation.cache import Cache
from tensorserve.models.generation.network import Network
from tests.processes import wait_until
from tests.text_makers import CONTEXT, write_decoder, write_encoder_decoder

MIXED = [
    ("a", {"max_new_tokens": 30}),
    ("The quick brown fox", {"max_new_tokens": 5, "do_sample": True, "seed": 1}),
    ("Hello", {"max_new_tokens": 18, "num_beams": 3}),
    ("jumps over the lazy dog " * 2, {"max_new_tokens": 9, "repetition_penalty": 1.5}),
    ("0123456789" * 30, {"max_new_tokens": 12}),
    ("Hi", {"max_new_tokens": 25, "do_sample": True, "top_k": 0, "seed": 2}),
]


class Request:
    """A listener. `after` maps a count of its pieces to what is then done, between two steps."""

    def __init__(self, model, prompt, parameters, after=None):
        self.cancellation, self.claims, self.pieces = Cancellation(), [], 0
        self._after, self._outcomes = after or {}, SimpleQueue()
        tensors, parameters = {"prompt": np.array([prompt], object)}, parameters | {"stream": True}
        self._job = model.operation.plan(tensors, parameters, get_runtime())

    def start(self):
        def enqueue():
            current_cancellation.set(self.cancellation)
            current_budget.set(self.claims.append)
            self._job.enqueue(self)

        copy_context().run(enqueue)

    def piece(self, results):
        self.pieces += 1
        self._after.get(self.pieces, tuple)()

    def done(self, outcome):
        self._outcomes.put(outcome)

    def outcome(self):
        return self._outcomes.get(timeout=60)


@pytest.fixture
def steps(monkeypatch):
    """The cache that each run was given."""
    seen, advance = [], Network.advance

    def watched(network, cache, *more):
        seen.append(cache)
        return advance(network, cache, *more)

    monkeypatch.setattr(Network, "advance", watched)
    return seen


def run_mixed(model, gap):
    """Each request after the first joins at one of the first's tokens."""
    later = [Request(model, *request) for request in MIXED[1:]]
    starts = {1 + gap * index: each.start for index, each in enumerate(later)}
    first = Request(
        model, *MIXED[0], starts if gap else {1: lambda: [each.start() for each in later]}
    )
    first.start()
    return [first, *later], [each.outcome()["ids"].tolist() for each in [first, *later]]


def alone(model):
    return [model.generate(prompt, **parameters).ids.tolist() for prompt, parameters in MIXED]


@pytest.mark.parametrize(
    ("write", "gap"), [(write_decoder, 0), (write_decoder, 2), (write_encoder_decoder, 0)]
)
def test_requests_join_and_leave_and_get_what_they_would_alone(tmp_path, steps, write, gap):
    write(tmp_path, min_length=999)
    model = TextModel.load(tmp_path)
    expected = alone(model)
    steps.clear()
    requests, together = run_mixed(model, gap)
    assert together == expected
    assert max(len(cache.lengths) for cache in steps) >= 6
    # The long prompt would have padded the others too far.
    assert max(np.ptp(cache.lengths, axis=0).max() for cache in steps) <= 64
    held = max(sum(x.nbytes for x in cache.tensors.values()) for cache in steps)
    assert 2 * held < sum(max(each.claims) for each in requests)


@pytest.mark.parametrize(
    "change",
    [
        ("both = Mul(lower, real)", "both = Identity(lower)"),
        ("Gather(places, position_ids)", "Gather(places, columns)"),
        ("hidden = Add(x, seen)", "top = ReduceMax(x) near = Add(x, seen) hidden = Div(near, top)"),
        (
            "hidden = Add(x, seen)",
            "q, s, z = DynamicQuantizeLinear(seen) back = DequantizeLinear(q, s, z) "
            "hidden = Add(x, back)",
        ),
        (
            "x = Add(word, place)",
            "far = ReduceMax(position_ids) half = Constant<value_int = 1000>() "
            "long = Greater(far, half) usual = Add(word, place) x = Where(long, word, usual)",
        ),
    ],
    ids=["no mask", "no positions", "mixed rows", "quantized", "furthest position"],
)
def test_a_graph_on_which_others_would_leave_a_mark_shares_no_steps(tmp_path, steps, change):
    columns = """word = Gather(words, input_ids) past = Shape<start = 2, end = 3>(
        "past_key_values.0.key") ids = Shape<start = 1>(input_ids) n = Squeeze(ids)
        counted = Range(zero, n, one) columns = Add(counted, past)"""
    changes = [change, ("word = Gather(words, input_ids)", columns)]
    write_decoder(tmp_path, changes=changes, min_length=999)
    model = TextModel.load(tmp_path)
    expected = alone(model)
    steps.clear()
    assert run_mixed(model, 2)[1] == expected
    assert all(len({*cache.lengths[:, 0]}) == 1 for cache in steps)


def test_a_cancelled_request_leaves_at_the_next_step(tmp_path):
    write_decoder(tmp_path, min_length=999)
    model = TextModel.load(tmp_path)
    leaving = Request(
        model, "a", {"max_new_tokens": 900}, {5: lambda: leaving.cancellation.cancel()}
    )
    staying = Request(model, "Hello", {}, {1: leaving.start})
    staying.start()
    assert isinstance(leaving.outcome(), CancelledError) and leaving.pieces == 5
    assert staying.outcome()["ids"].tolist() == model.generate("Hello").ids.tolist()


def test_a_step_that_fails_for_one_request_goes_on_for_the_others(tmp_path):
    write_decoder(tmp_path, context=None, min_length=9999)
    model = TextModel.load(tmp_path)
    innocent = Request(model, "b" * (CONTEXT - 30), {"max_new_tokens": 25})
    beyond = Request(model, "a" * (CONTEXT - 15), {"max_new_tokens": 25}, {1: innocent.start})
    beyond.start()
    assert isinstance(failure := beyond.outcome(), ModelFaultError)
    assert f"at a length of {CONTEXT + 1} tokens" in str(failure)
    assert len(innocent.outcome()["ids"]) == 25


def test_a_closed_stream_ends_its_work_and_leaves_no_cache_or_thread(tmp_path, steps):
    write_decoder(tmp_path, min_length=9999)
    stream = TextModel.load(tmp_path).stream("a", max_new_tokens=2000)
    next(stream)
    stream.close()
    wait_until(lambda: all("generate" not in each.name for each in threading.enumerate()))
    assert len(steps) < 2000
    steps.clear()
    gc.collect()
    assert not any(type(each) is Cache for each in gc.get_objects())
