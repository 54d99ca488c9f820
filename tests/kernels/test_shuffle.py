import array
import contextvars

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorserve import shuffle_dim
from tensorserve.kernels.cancellation import Cancellation, current_cancellation
from tensorserve.kernels.errors import CancelledError, LimitError
from tensorserve.kernels.runtime import get_runtime
from tensorserve.kernels.shuffle import SHUFFLE_DIM, permutations


def random_bits(shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return np.frombuffer(np.random.default_rng(0).bytes(size), dtype).reshape(shape)


@settings(max_examples=120)
@given(
    shape=st.lists(st.sampled_from([1, 2, 3, 5, 12, 31, 0]), min_size=1, max_size=3),
    dtype=st.sampled_from(["u1", "i2", "f2", "f4", "i8", "f8", "c16", "S3"]),
    data=st.data(),
)
def test_moves_the_same_bits_as_take(lowering, shape, dtype, data):
    x = random_bits(shape, dtype)
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    perm = data.draw(st.permutations(range(shape[axis])))
    got = shuffle_dim(x, axis, perm)
    assert (got.shape, got.dtype) == (x.shape, x.dtype)
    assert got.tobytes() == x.take(np.array(perm, int), axis).tobytes()
    assert shuffle_dim(got, axis, perm, inverse=True).tobytes() == x.tobytes()


@pytest.mark.parametrize("dtype", ["u1", "f2"])
@pytest.mark.parametrize("shape", [(400_003, 3, 1), (50_004, 5, 3), (33, 9001, 1), (2501, 700, 1)])
def test_many_rows_of_narrow_elements_keep_their_bits(shape, dtype):
    x = random_bits(shape, dtype)
    perm = np.roll(np.random.default_rng(0).permutation(shape[1]), 1)
    assert shuffle_dim(x, 1, perm).tobytes() == x.take(perm, 1).tobytes()


@pytest.mark.parametrize("dtype", ["S3", "S5", "S6", "U3", "u1,i2", "f8,f4"])
@pytest.mark.parametrize("inner", [1, 2, 4, 8])
def test_elements_need_not_divide_into_words(dtype, inner):
    x = random_bits((3, inner), dtype)
    got = shuffle_dim(x, 0, [2, 0, 1])
    assert (got.dtype, got.tobytes()) == (x.dtype, x[[2, 0, 1]].tobytes())


def test_a_seed_repeats_and_can_be_undone():
    x = np.arange(100)
    shuffled = shuffle_dim(x, 0, seed=7)
    assert shuffled.tolist() == shuffle_dim(x, 0, seed=7).tolist() != x.tolist()
    assert shuffle_dim(shuffled, 0, seed=7, inverse=True).tolist() == x.tolist()
    assert shuffle_dim(x, 0).tolist() != shuffle_dim(x, 0).tolist()


@pytest.mark.parametrize(
    ("arguments", "field", "cause"),
    [
        ({"perm": [0, 1]}, "perm", "2 indices"),
        ({"perm": [0, 1, 1]}, "perm", "repeats the index 1"),
        ({"perm": [0, 1, 3]}, "perm", "holds 3"),
        ({"perm": [0, 1, -1]}, "perm", "holds -1"),
        ({"perm": [0, True, 2]}, "perm", "integer"),
        ({"perm": np.array([0.0, 1, 2])}, "perm", "integers"),
        ({"perm": [0, 1.0, 2]}, "perm", "integers"),
        ({"perm": [[0], [1], [2]]}, "perm", "flat"),
        ({"perm": "012"}, "perm", "flat"),
        ({"perm": [0, 1, 2**64]}, "perm", "64 bits"),
        ({"perm": np.array([0, 1, 2**63], "u8")}, "perm", f"holds {2**63}"),
        ({"perm": [0, 1, 2], "seed": 0}, "seed", "not both"),
        ({"inverse": True}, "perm", "needs"),
        ({"axis": 2}, "axis", "out of range"),
        ({"seed": -1}, "seed", "greater"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, field, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        shuffle_dim(np.ones((2, 3)), **{"axis": 1, **arguments})
    assert caught.value.field == field


class Wrapped:
    """As PyTorch's tensors and pandas' series present themselves."""

    def __array__(self, dtype=None, copy=None):
        return np.array([2, 0, 1])


@pytest.mark.parametrize(
    "perm",
    [
        array.array("H", [2, 0, 1]),
        memoryview(bytes([2, 0, 1])),
        np.array([2, 0, 1], ">u8"),
        np.array([1, 0, 2], "i1")[::-1],
        (2, np.uint8(0), np.array(1)),
        Wrapped(),
    ],
)
def test_perm_is_any_array_like(perm):
    assert shuffle_dim([10, 20, 30], 0, perm).tolist() == [30, 10, 20]


@pytest.fixture
def short_steps(monkeypatch):
    monkeypatch.setattr(permutations, "_STEP", 64)
    monkeypatch.setattr(permutations, "_SWAPS", 16)


@pytest.mark.parametrize("length", [0, 1, 64, 65, 257, 5000])
@pytest.mark.parametrize("seed", [0, 7, 2**63 - 1])
def test_a_seed_gives_numpys_permutation(short_steps, seed, length):
    expected = np.random.default_rng(seed).permutation(length)
    assert shuffle_dim(np.arange(length), 0, seed=seed).tolist() == expected.tolist()
    assert shuffle_dim(expected, 0, expected, inverse=True).tolist() == list(range(length))


def test_a_seed_gives_the_released_permutation():
    assert shuffle_dim(np.arange(8), 0, seed=7).tolist() == [0, 6, 7, 2, 4, 5, 1, 3]


def test_a_repeat_is_found_across_steps(short_steps):
    with pytest.raises(ValueError, match="repeats the index 100"):
        shuffle_dim(np.ones(300), 0, [*range(299), 100])


def test_nothing_is_drawn_for_an_empty_tensor_unless_it_is_returned():
    x = np.empty((2**55, 0))
    assert shuffle_dim(x, 0).shape == shuffle_dim(x, 0, seed=1, inverse=True).shape == x.shape
    with pytest.raises(LimitError, match="MAX_RESULT_BYTES"):
        SHUFFLE_DIM.plan({"x": x}, {"axis": 0}, get_runtime())


@pytest.mark.parametrize("parameters", [{"seed": 1}, {"perm": np.arange(5000)}])
def test_work_on_a_long_permutation_stops_part_way(short_steps, parameters):
    class Impatient(Cancellation):
        checks = 0

        def check(self):
            self.checks += 1
            # A draw numbers its indices in 79 steps, and only then swaps them.
            if self.checks == (100 if "seed" in parameters else 50):
                self.cancel()
            super().check()

    job = SHUFFLE_DIM.plan({"x": np.empty((5000, 0))}, {"axis": 0, **parameters}, get_runtime())
    context = contextvars.copy_context()
    context.run(current_cancellation.set, Impatient())
    with pytest.raises(CancelledError):
        context.run(job.run)
