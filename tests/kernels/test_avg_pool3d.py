import itertools

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tensorserve import avg_pool3d
from tensorserve.kernels.errors import LimitError
from tensorserve.kernels.pooling.mindspore import AvgPool3dParameters, lay_out
from tensorserve.kernels.runtime.costs import pooling as tuned
from tests import references
from tests.pooling_cases import every_lowering

TOLERANCE = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-13}


def triples(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


@st.composite
def cases(draw):
    mode = draw(st.sampled_from(["valid", "same", "pad"]))
    kernel = draw(triples(1, 7))
    parameters = {
        "kernel_size": kernel,
        "stride": draw(triples(1, 4) | st.just(kernel)),
        "pad_mode": mode,
        "padding": draw(triples(0, 4)) if mode == "pad" else (0, 0, 0),
        "ceil_mode": draw(st.booleans()),
        "count_include_pad": draw(st.booleans()),
        "divisor_override": draw(st.sampled_from([None, None, 3])),
        "extra_depth_pad": draw(st.sampled_from(["back", "front"])),
    }
    shape = draw(st.sampled_from([(1,), (3,), (2, 2)])) + draw(triples(1, 12) | st.just(kernel))
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    return rng.standard_normal(shape).astype(draw(st.sampled_from(list(TOLERANCE)))), parameters


def assert_pooled(got, expected, dtype):
    assert (got.shape, got.dtype) == (expected.shape, dtype)
    np.testing.assert_allclose(
        got, expected, rtol=TOLERANCE[dtype.name], atol=TOLERANCE[dtype.name]
    )


@settings(max_examples=200)
@given(case=cases(), spoilers=st.lists(st.sampled_from([np.nan, np.inf, -np.inf]), max_size=2))
def test_equals_the_reference(lowering, case, spoilers):
    x, parameters = case
    x.flat[np.random.default_rng(0).integers(x.size, size=len(spoilers))] = spoilers
    expected = references.avg_pool3d(x, **parameters)
    if expected is None:
        with pytest.raises(ValueError, match=r"kernel_size|padding"):
            avg_pool3d(x, **parameters)
    else:
        assert_pooled(avg_pool3d(x, **parameters), expected, x.dtype)


@settings(max_examples=80)
@given(cases())
def test_every_lowering_that_applies_is_right(case):
    x, parameters = case
    expected = references.avg_pool3d(x, **parameters)
    assume(expected is not None)
    volume = lay_out(x.shape, x.dtype, AvgPool3dParameters.check(parameters))
    for got in every_lowering(volume, x):
        assert_pooled(got.reshape(expected.shape), expected, x.dtype)


@pytest.mark.parametrize(
    ("dtype", "spoiler"),
    [
        *itertools.product(TOLERANCE, [np.nan, -np.nan, np.inf, -np.inf]),
        ("float32", 1e30),
        ("float64", 1e30),
    ],
)
@pytest.mark.parametrize(("kernel", "stride"), [(3, 1), (15, 4), (2, 3), (4, 4), (37, 1)])
def test_one_bad_value_stays_in_its_windows(dtype, spoiler, kernel, stride):
    x = np.random.default_rng(1).standard_normal((2, 48, 50, 70)).astype(dtype)
    x[1, 20, 3, 41] = spoiler
    parameters = {"kernel_size": (kernel,) * 3, "stride": (stride,) * 3}
    assert_pooled(avg_pool3d(x, **parameters), references.avg_pool3d(x, **parameters), x.dtype)


@pytest.mark.parametrize("kernel", [(200, 200, 200), (1, 255, 255), (32, 32, 32), (90, 91, 92)])
@pytest.mark.parametrize("spare", [0, 1])
def test_large_windows_do_not_drift(kernel, spare):
    x = np.full((1, *np.add(kernel, spare)), 0.1, np.float32)
    np.testing.assert_allclose(avg_pool3d(x, kernel), 0.1, rtol=1e-5)


def test_float16_is_summed_in_float32():
    assert avg_pool3d(np.full((1, 4, 4, 4), 60000, np.float16), 4).item() == 60000


@pytest.mark.parametrize(
    "relay", [np.asfortranarray, lambda x: x.astype(">f4"), lambda x: x.repeat(2, 2)[:, :, ::2]]
)
def test_memory_layout_does_not_matter(relay):
    x = np.random.default_rng(2).standard_normal((2, 4, 6, 8), np.float32)
    np.testing.assert_array_equal(avg_pool3d(relay(x), np.int64(2)), avg_pool3d(x, 2))


def test_a_huge_result_is_refused_before_it_is_made():
    with pytest.raises(LimitError, match="TENSORSERVE_MAX_RESULT_BYTES"):
        avg_pool3d(np.ones((1, 1, 1, 1)), pad_mode="pad", padding=10**9)


def test_an_empty_batch_costs_nothing_however_long_its_axes():
    x = np.empty((0, 10**6, 10**6, 10**6), np.float16)
    assert avg_pool3d(x, 2, pad_mode="same", count_include_pad=False).shape == x.shape
    with pytest.raises(LimitError, match="TENSORSERVE_MAX_RESULT_BYTES"):
        avg_pool3d(x, pad_mode="pad", padding=10**9)


def test_a_divisor_applies_once_where_axes_are_pooled_in_turn():
    got = avg_pool3d(np.ones((1, 130, 130, 131), np.float16), 130, divisor_override=130**2)
    assert (got.dtype, got.tolist()) == (np.float16, [[[[130, 130]]]])


def test_slabs_of_padding_alone_are_zero(monkeypatch):
    monkeypatch.setattr(tuned, "LARGEST_PIECE", 0)
    monkeypatch.setattr(tuned, "ALL_RUNS_TILES", 0)
    x = np.random.default_rng(3).standard_normal((1, 3, 4, 5))
    parameters = {"kernel_size": (2, 3, 2), "pad_mode": "pad", "padding": (5, 7, 9)}
    assert_pooled(avg_pool3d(x, **parameters), references.avg_pool3d(x, **parameters), x.dtype)


@pytest.mark.parametrize(
    ("x", "parameters", "hinted"),
    [
        (np.ones((1, 2, 2, 2), np.int16), {}, True),
        (np.ones((2, 2, 2)), {}, True),
        (np.ones((1, 2, 2, 300)), {"kernel_size": (1, 1, 256)}, True),
        (np.ones((1, 2, 2, 300)), {"stride": 64}, True),
        (np.ones((1, 2, 2, 2), complex), {}, False),
        (np.ones(()), {}, False),
    ],
)
def test_a_refusal_says_where_pool_would_do(x, parameters, hinted):
    with pytest.raises(ValueError) as caught:
        avg_pool3d(x, **parameters)
    assert ("; pool takes" in str(caught.value)) == hinted
