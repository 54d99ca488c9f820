"""Sequences of different lengths share a run only where padding is shown to change nothing."""

import logging

import numpy as np
import pytest

from tensorserve.kernels.runtime import get_runtime
from tests.makers import load_onnx

GRAPH = """g (int64[B, S] input_ids, int64[B, S] attention_mask)
    => (float[B, S] each, float[B, 1] pooled, float[B, S, S] pairs) {
    values = Gather(table, input_ids)  mask = Cast<to = 1>(attention_mask)  seen = Mul(values, mask)
    %s
    each = Add(values, pooled)
    column = Unsqueeze(values, two)  row = Unsqueeze(values, one)  pairs = Mul(column, row) }"""
MASKED = "pooled = ReduceSum(seen, one)"


def sequence(*mask):
    return {"input_ids": np.arange(len(mask))[None] % 40, "attention_mask": np.array([mask])}


def jobs(folder, pooling, requests):
    weights = {
        "table": np.arange(1, 41, dtype=np.float32),
        "one": np.array([1]),
        "two": np.array([2]),
    }
    operation = load_onnx(folder, GRAPH % pooling, "max_batch_size: 8", **weights).default_operation
    return [operation.plan(each, {}, get_runtime()) for each in requests]


def test_each_caller_gets_its_own_answer_in_its_own_shape(tmp_path):
    requests = [sequence(1, 1, 1), sequence(1), sequence(0, 1, 1, 0, 1, 1)]
    planned = jobs(tmp_path, MASKED, requests)
    assert len({job.batchable.key for job in planned}) == 1
    for job, merged in zip(planned, planned[0].batchable.run_together(requests), strict=True):
        for name, alone in job.run().items():
            np.testing.assert_array_equal(merged[name], alone, strict=True)


@pytest.mark.parametrize(
    "pooling", ["pooled = ReduceSum(values, one)", "pooled = ReduceMean(seen, one)"]
)
def test_a_model_that_sees_its_padding_is_not_padded(tmp_path, caplog, pooling):
    caplog.set_level(logging.INFO)
    short, long = jobs(tmp_path, pooling, [sequence(1), sequence(1, 1)])
    assert short.batchable.key != long.batchable.key
    assert "padding changes its output" in caplog.text


@pytest.mark.parametrize(
    "mask", [(0, 0), (1, 2), (1, -1), (1,) * 129], ids=["empty", "2", "-1", "long"]
)
def test_a_request_unlike_those_tried_is_not_padded(tmp_path, mask):
    usual, odd = jobs(tmp_path, MASKED, [sequence(1), sequence(*mask)])
    assert usual.batchable.key != odd.batchable.key
