"""The JSON writer against the standard library."""

import json

import numpy as np
import pytest

from tensorserve.codecs import json_writer
from tensorserve.codecs.dtypes import DTYPES_BY_NAME
from tensorserve.codecs.json_writer import dumps, write_data


def random_array(rng, dtype):
    shape = rng.choice([0, 1, 2, 3, 9], rng.integers(5), p=[0.04, 0.3, 0.22, 0.22, 0.22])
    if dtype.hasobject:
        values = np.array(["", "null", '"],[', "\0\1\n\\", "é😀"], object)
    elif dtype.kind == "b":
        values = np.array([True, False])
    else:
        values = np.frombuffer(rng.bytes(20 * dtype.itemsize), dtype).copy()
        if dtype.kind not in "iu":
            values[: rng.choice([0, 3, 20])] = rng.choice([np.nan, np.inf, -np.inf])
            values[:2] = rng.choice([np.nan, np.inf, -np.inf, -0.0], 2)
    array = values[rng.integers(len(values), size=shape.prod(dtype=int))].reshape(shape)
    return array.T if rng.random() < 0.3 else array


def refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


@pytest.mark.parametrize(("small", "piece"), [(1000, 1000), (0, 5), (3, 60)])
@pytest.mark.parametrize("name", DTYPES_BY_NAME)
def test_random_arrays_come_back_exactly(monkeypatch, name, small, piece):
    monkeypatch.setattr(json_writer, "_SMALL_ELEMENTS", small)
    monkeypatch.setattr(json_writer, "_PIECE_ELEMENTS", piece)
    rng = np.random.default_rng(piece)
    for _ in range(25):
        array, lengths = random_array(rng, DTYPES_BY_NAME[name]), []
        text = dumps(write_data(array, lambda length, _, told=lengths: told.append(length)))
        assert max(lengths) <= len(text)
        if array.dtype.kind == "c" and array.size:
            array = np.stack([array.real, array.imag], -1)
        got = np.array(json.loads(text, parse_constant=refuse), object)
        assert got.shape == array.shape[: (*array.shape, 0).index(0) + 1]
        if array.dtype.kind in "fV":
            with np.errstate(invalid="ignore"):
                got, array = (
                    got.astype(float).astype(array.dtype).astype(float),
                    array.astype(float),
                )
        np.testing.assert_equal(got.ravel().tolist(), array.ravel().tolist())


@pytest.mark.parametrize(
    "array",
    [
        np.empty((2**40, 0)),
        np.broadcast_to(np.int8(1), (2**40, 1)),
        np.full(10**5, np.nan),
        np.full(10, "a" * 10**5, object),
    ],
)
def test_a_text_that_would_be_too_long_is_not_finished(array):
    def allow(length, memory):
        if length > 250_000:
            raise OverflowError

    with pytest.raises(OverflowError):
        write_data(array, allow)


def test_many_strings_reserve_little_more_than_their_text():
    reserved = []
    strings = np.full(400_000, "a sentence of an ordinary length", object)
    text = dumps(write_data(strings, lambda length, memory: reserved.append(memory)))
    assert len(text) < sum(reserved) < 5 * len(text)
