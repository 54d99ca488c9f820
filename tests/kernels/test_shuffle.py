import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorserve import shuffle_dim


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
        ({"inverse": True}, "perm", "needs"),
        ({"axis": 2}, "axis", "out of range"),
        ({"seed": -1}, "seed", "greater"),
    ],
)
def test_bad_arguments_name_their_cause(arguments, field, cause):
    with pytest.raises(ValueError, match=cause) as caught:
        shuffle_dim(np.ones((2, 3)), **{"axis": 1, **arguments})
    assert caught.value.field == field
