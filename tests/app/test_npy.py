"""The readers of .npy and .npz against NumPy's own."""

import io
import zipfile

import numpy as np
import pytest

from tensorserve.codecs.npy import read_npy, read_npz, write_npy
from tensorserve.errors import UnreadableError
from tensorserve.kernels.errors import InvalidValueError

DTYPES = ["?", "i1", "<u2", ">i4", "u8", "f2", ">f4", "f8", "c8", ">c16"]
DAMAGE = [b"", b"\0", b"\xff", *(bytes([each]) for each in b"0129-,()'{}[ LOUV<>|\n\\")]


def random_array(rng):
    array = rng.integers(100, size=rng.integers(4, size=rng.integers(4))).astype(rng.choice(DTYPES))
    return array.T if rng.random() < 0.5 else array


def saved(rng, array):
    np.lib.format.write_array(file := io.BytesIO(), array, (int(rng.integers(1, 4)), 0))
    return file.getvalue()


def damaged(rng, content):
    for _ in range(rng.integers(1, 3)):
        place = rng.integers(len(content))
        content = content[:place] + DAMAGE[rng.integers(len(DAMAGE))] + content[place + 1 :]
    return content


def assert_same(got, expected):
    assert got.dtype == expected.dtype.newbyteorder("=")
    np.testing.assert_array_equal(got, expected.astype(got.dtype), strict=True)


def test_what_numpy_writes_is_read_and_what_is_written_numpy_reads():
    rng = np.random.default_rng(0)
    for _ in range(300):
        array = random_array(rng)
        assert_same(got := read_npy(saved(rng, array), "x"), array)
        assert_same(np.load(io.BytesIO(b"".join(write_npy(got)))), array)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_npy_is_refused_or_read_as_numpy_reads_it():
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(3000):
        content = damaged(rng, saved(rng, random_array(rng)))
        try:
            got = read_npy(content, "x")
        except (UnreadableError, InvalidValueError):
            outcomes.add("refused")
        else:
            outcomes.add("read")
            assert_same(got, np.load(io.BytesIO(content)))
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_damaged_npz_is_refused_or_holds_what_was_saved(save):
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(600):
        arrays = {"a": random_array(rng), "b": random_array(rng)}
        save(file := io.BytesIO(), **arrays)
        content = damaged(rng, file.getvalue())
        try:
            got = read_npz(content, lambda total, more: None)
        except UnreadableError:
            outcomes.add("refused")
        else:
            outcomes.add("read")
            assert list(got) == np.load(io.BytesIO(content)).files
            for name, array in got.items():
                assert_same(array, arrays[name])
    assert outcomes == {"read", "refused"}


@pytest.mark.parametrize(("members", "padding"), [(1025, 0), (20, 60_000)])
def test_an_npz_with_a_huge_directory_is_refused(members, padding):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for index in range(members):
            archive.writestr(f"{index}{' ' * padding}", b"")
    with pytest.raises(UnreadableError, match="at most 1024 arrays"):
        read_npz(file.getvalue(), lambda total, more: None)
