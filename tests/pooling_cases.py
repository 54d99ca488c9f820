"""Random calls of pool, and the ways to compute one."""

import math

import numpy as np
from hypothesis import strategies as st

from tensorserve.kernels.pooling.lowering import lower
from tensorserve.kernels.pooling.reductions import cpu_reductions, gpu_reductions
from tensorserve.kernels.pooling.strategy import (
    Strategy,
    average_pool_time,
    lines_in_order,
    orders,
)
from tensorserve.kernels.runtime import get_runtime

FLOATS = ["f4", "f2", "f8"]
INTEGERS = ["i2", "u1", "i1", "u2", "i4", "u4", "i8", "u8"]
TOLERANCE = {"float16": 2e-3, "float32": 1e-5, "float64": 1e-13}


def random_tensor(shape, dtype, seed=0):
    """Integers lie near their type's ends and middle, and differ there in their lowest bits."""
    rng = np.random.default_rng(seed)
    if np.dtype(dtype).kind == "f":
        return rng.standard_normal(shape).astype(dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    middle = (low + high) // 2
    bases = [low, high - 7, middle - 3, middle + min(2**31, high // 4) - 3]
    chosen = rng.choice(np.array(bases, dtype), rng.integers(1, 4))
    return rng.choice(chosen, shape) + rng.integers(0, 8, shape, dtype)


@st.composite
def calls(draw):
    """A tensor and parameters, with one number for each pooled axis."""
    rank = draw(st.sampled_from([3, 2, 4, 1, 5, 7]))
    axes = draw(st.permutations(range(rank)))[: draw(st.sampled_from([2, 3, 1]))]
    shape = [draw(st.integers(1, 17 if axis in axes else 3)) for axis in range(rank)]

    def each(low, high):
        return tuple(draw(st.integers(low, high)) for _ in axes)

    parameters = {"mode": draw(st.sampled_from(["max", "mean", "min"]))}
    parameters["axes"] = [axis - rank * draw(st.booleans()) for axis in axes]
    if draw(st.integers(0, 2)) == 0:
        parameters["output_size"] = each(1, 9)
    else:
        kernel = tuple(draw(st.integers(1, min(9, shape[axis] + 1))) for axis in axes)
        padded = draw(st.booleans())
        parameters |= {
            "kernel_size": kernel,
            "stride": each(1, 4) if draw(st.booleans()) else kernel,
            "padding": tuple(draw(st.integers(0, size // 2 * padded)) for size in kernel),
            "ceil_mode": draw(st.booleans()),
            "count_include_pad": draw(st.booleans()),
        }
    seed = draw(st.integers(0, 99))
    x = random_tensor(shape, draw(st.sampled_from(FLOATS) | st.sampled_from(INTEGERS)), seed)
    if x.dtype.kind == "f":
        rng = np.random.default_rng(seed)
        for spoiler in draw(st.lists(st.sampled_from([np.nan, np.inf, -np.inf]), max_size=2)):
            x.flat[rng.integers(x.size, size=draw(st.sampled_from([1, 2 * x.size])))] = spoiler
    return x, parameters


def assert_pooled(got, expected, x, mode):
    assert got.shape == expected.shape
    if mode != "mean":
        assert got.dtype == x.dtype
        np.testing.assert_array_equal(got, expected)
        return
    integers = x.dtype.kind != "f"
    assert got.dtype == (("f4" if x.itemsize <= 2 else "f8") if integers else x.dtype)
    tolerance = TOLERANCE[got.dtype.name]
    scale = np.abs(x.astype(float)).max() if integers else 1
    np.testing.assert_allclose(got, expected, tolerance, tolerance * scale)


def every_lowering(volume, x):
    """Results in which each way of each stage of each order appears at least once."""
    finite = np.isfinite(x).all()
    for order in orders(volume):
        ways = [
            [way for way in cpu_reductions(lines) if finite or not way.needs_finite]
            + (gpu_reductions(lines) if len(lines.axes) == 1 else [])
            for lines in lines_in_order(volume, order)
        ]
        rank = order.averaged_axes
        if not all(ways) or (rank and average_pool_time(volume, rank) == math.inf):
            continue
        for turn in range(max(map(len, ways), default=1)):
            lowered = lower(volume, Strategy(tuple(each[turn % len(each)] for each in ways), rank))
            [got] = get_runtime().host.run(lowered.program, x.reshape(lowered.input_shape))
            assert got.shape == lowered.output_shape
            yield got
