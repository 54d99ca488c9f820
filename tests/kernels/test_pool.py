import numpy as np
import pytest
from hypothesis import assume, given, settings

from tensorserve import pool
from tensorserve.kernels.errors import LimitError
from tensorserve.kernels.pooling import POOL
from tensorserve.kernels.pooling.operation import lay_out
from tensorserve.kernels.pooling.parameters import PoolParameters
from tensorserve.kernels.pooling.passes import plan_pooling
from tensorserve.kernels.runtime import get_runtime
from tensorserve.kernels.runtime.costs import pooling as tuned
from tests import references
from tests.pooling_cases import assert_pooled, calls, every_lowering, random_tensor

MODES = ["mean", "max", "min"]


def assert_equals_the_reference(x, **parameters):
    expected = references.pool(x, **parameters)
    assert_pooled(pool(x, **parameters), expected, x, parameters["mode"])


@settings(max_examples=200)
@given(call=calls())
def test_equals_the_reference(lowering, call):
    x, parameters = call
    if references.pool(x, **parameters) is None:
        with pytest.raises(ValueError, match=r"kernel_size .* does not fit"):
            pool(x, **parameters)
    else:
        assert_equals_the_reference(x, **parameters)


@settings(max_examples=100)
@given(calls())
def test_every_lowering_that_applies_is_right(call):
    x, parameters = call
    expected = references.pool(x, **parameters)
    assume(expected is not None)
    volume, shape = lay_out(x.shape, x.dtype, PoolParameters.check(parameters))
    for got in every_lowering(volume, x):
        assert_pooled(got.reshape(shape), expected, x, parameters["mode"])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize(
    "windows",
    [
        {"kernel_size": (2, 2)},
        {"kernel_size": (3, 3), "stride": (2, 2), "padding": (1, 1)},
        {"kernel_size": (90, 130)},
        {"output_size": (7, 9)},
    ],
)
def test_nan_and_infinity_stay_in_their_windows(mode, dtype, windows):
    for spoiler in (np.nan, -np.nan, np.inf, -np.inf):
        x = random_tensor((3, 90, 130), dtype)
        x[1, 20, 41] = x[0, 45, 6] = x[2, :30, :40] = spoiler
        assert_equals_the_reference(x, axes=(1, 2), mode=mode, **windows)


@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "u8"])
@pytest.mark.parametrize("mode", MODES)
def test_wide_integers_are_exact_in_vector_loops_too(dtype, mode):
    for seed in range(8):
        x = random_tensor((8, 96), dtype, seed)
        volume, shape = lay_out(x.shape, x.dtype, PoolParameters(kernel_size=(2, 16), mode=mode))
        expected = references.pool(x, (0, 1), (2, 16), mode=mode)
        for got in every_lowering(volume, x):
            assert_pooled(got.reshape(shape), expected, x, mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("shape", "dtype", "axes", "windows"),
    [
        ((130, 131, 132), "i2", (0, 1, 2), {"output_size": (1, 1, 1)}),
        ((100, 99, 98), "u1", (0, 1, 2), {"kernel_size": (91, 90, 93), "stride": (1, 2, 1)}),
        ((60, 200, 210), "i2", (0, 1, 2), {"output_size": (23, 64, 47)}),
        ((400, 601, 3), "u1", (0, 1), {"output_size": (224, 224)}),
        ((3_000_001,), "f4", (0,), {"output_size": (3,)}),
        ((2, 700_001), "f4", (1,), {"output_size": (1003,)}),
        ((300_000, 2), "i2", (0,), {"kernel_size": (4801,), "ceil_mode": True}),
        ((500, 5), "f4", (1,), {"kernel_size": (2001,), "stride": (1,), "padding": (1000,)}),
        ((5, 5), "f4", (1,), {"kernel_size": (2**30,), "ceil_mode": True}),
    ],
)
def test_large_tensors_and_windows(shape, dtype, axes, windows, mode):
    assert_equals_the_reference(random_tensor(shape, dtype), axes=axes, mode=mode, **windows)


@settings(max_examples=60)
@given(call=calls())
def test_pooling_one_axis_at_a_time_in_slabs(monkeypatch, call):
    x, parameters = call
    expected = references.pool(x, **parameters)
    assume(expected is not None)
    monkeypatch.setattr(tuned, "LARGEST_PIECE", 0)
    monkeypatch.setattr(tuned, "ALL_RUNS_TILES", 0)
    runtime = get_runtime().host
    volume, shape = lay_out(x.shape, x.dtype, PoolParameters.check(parameters))
    got = plan_pooling(volume, shape, runtime.target).run(x, runtime)
    assert_pooled(got, expected, x, parameters["mode"])


@pytest.mark.parametrize("shape", [(3_000_000,), (300_000, 3), (5000, 40), (8000,)])
@pytest.mark.parametrize("count", [1, 7])
def test_long_means_do_not_drift(shape, count):
    got = pool(np.full(shape, 0.1, np.float32), output_size=count, axes=0)
    np.testing.assert_allclose(got, 0.1, rtol=2e-5)


@pytest.mark.parametrize(
    "relay",
    [
        np.asfortranarray,
        lambda x: x.astype(">i2"),
        lambda x: x.repeat(2, 2)[:, :, ::2],
        lambda x: x[::-1].copy()[::-1],
        lambda x: x.transpose(1, 3, 0, 2).copy().transpose(2, 0, 3, 1),
    ],
)
def test_memory_layout_does_not_matter(relay):
    x = random_tensor((5, 4, 6, 9), "i2")
    parameters = {"axes": (3, 0), "kernel_size": (4, 2), "mode": "max"}
    assert_pooled(pool(relay(x), **parameters), references.pool(x, **parameters), x, "max")


def test_defaults_and_short_forms():
    x = random_tensor((3, 8, 12), "f4")
    expected = references.pool(x, (1, 2), (2, 2))
    for got in (pool(x, (2, 2)), pool(x, 2, axes=(1, 2)), pool(x, np.array([2]), 2, axes=[-1, 1])):
        assert_pooled(got, expected, x, "mean")
    assert pool(x, np.int64(3), axes=0).shape == (1, 8, 12)
    assert pool(x.reshape(3, *[1] * 40, 8, 12), output_size=[5]).shape == (3, *[1] * 40, 8, 5)


@pytest.mark.parametrize("mode", MODES)
def test_the_result_is_never_the_input(mode):
    x = np.ones((2, 3), np.float32)
    assert not np.shares_memory(pool(x, (1, 1), mode=mode), x)


def test_an_empty_tensor_costs_nothing_however_long_its_axes():
    x = np.empty((2**40, 0, 2**20), np.int8)
    job = POOL.plan({"x": x}, {"output_size": (2**31 - 1, 7), "axes": (0, 2)}, get_runtime())
    assert (job.cost.work, job.run()["output"].shape) == (0, (2**31 - 1, 0, 7))
    with pytest.raises(LimitError, match="MAX_RESULT_BYTES"):
        pool(np.empty((0, 2**62), np.int8), (1,))


def test_a_huge_result_is_refused_before_it_is_made():
    with pytest.raises(LimitError, match="MAX_RESULT_BYTES"):
        pool(np.ones((2, 2)), output_size=(2**31 - 1, 2**31 - 1))


@pytest.mark.parametrize(
    ("arguments", "field", "cause"),
    [
        ({}, "kernel_size", "kernel_size or output_size"),
        ({"kernel_size": 2}, "axes", "which axes"),
        ({"output_size": 2}, "axes", "which axes"),
        ({"kernel_size": (2,), "output_size": (2,)}, "kernel_size", "does not go with"),
        ({"output_size": (2,), "stride": 1}, "stride", "does not go with"),
        ({"output_size": (2,), "padding": (1,)}, "padding", "does not go with"),
        ({"output_size": (2,), "ceil_mode": True}, "ceil_mode", "does not go with"),
        ({"output_size": (0,)}, "output_size", "from 1 to"),
        ({"kernel_size": ()}, "kernel_size", "one to three"),
        ({"kernel_size": (1, 1, 1, 1)}, "kernel_size", "one to three"),
        ({"kernel_size": (2.0,)}, "kernel_size", "integer"),
        ({"kernel_size": (True,)}, "kernel_size", "integer"),
        ({"kernel_size": (1, 1, 1)}, "kernel_size", r"3 numbers; x has shape \(4, 6\)"),
        ({"kernel_size": (5, 5)}, "kernel_size", "4 elements of axis 0"),
        ({"kernel_size": (2, 2), "axes": 0}, "kernel_size", "2 numbers for 1"),
        ({"kernel_size": (2,), "stride": (1, 1)}, "stride", "2 numbers for 1"),
        ({"kernel_size": (2,), "stride": 0}, "stride", "from 1 to"),
        ({"kernel_size": (3,), "padding": 2}, "padding", "half"),
        ({"kernel_size": (4000,), "padding": 2000}, "padding", "more than 1024"),
        ({"kernel_size": 2, "axes": 2}, "axes", "out of range"),
        ({"kernel_size": 2, "axes": (1, -1)}, "axes", "twice"),
        ({"kernel_size": (2,), "mode": "avg"}, "mode", "'mean', 'max' or 'min'"),
        ({"kernel_size": (1,), "x": np.ones((3, 0))}, "x", "axis 1 of x is empty"),
        ({"kernel_size": (1,), "x": np.ones(3, bool)}, "x", "uint8"),
        ({"kernel_size": (1,), "x": np.ones(3, complex)}, "x", "not complex128"),
        ({"kernel_size": (1,), "x": 1.0}, "kernel_size", r"shape \(\)"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, field, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        pool(**{"x": np.ones((4, 6)), **arguments})
    assert caught.value.field == field
