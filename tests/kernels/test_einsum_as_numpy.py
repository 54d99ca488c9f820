"""einsum in the place of numpy.einsum: its keywords, sublists, paths and own tests."""

import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from tensorserve import einsum, einsum_plan, inference_mode
from tensorserve.kernels.errors import InvalidTypeError, InvalidValueError

DOCUMENTED_DIFFERENCES = {"test_subscript_range", "test_output_order", "test_einsum_0d_out"}
A, B = np.arange(6.0).reshape(2, 3), np.arange(12.0).reshape(3, 4)


def test_numpys_own_tests(tmp_path, device):
    if device != "cpu":
        pytest.skip("thousands of distinct graphs")
    source = Path(np.__file__).parent / "_core" / "tests" / "test_einsum.py"
    (tmp_path / source.name).write_bytes(source.read_bytes())
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "as_numpy_einsum", "--junitxml=report.xml"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(Path(__file__).parent)},
        timeout=300,
    )
    cases = list(ElementTree.parse(tmp_path / "report.xml").iter("testcase"))
    failed = [case.get("name") for case in cases if len(case)]
    assert set(failed) <= DOCUMENTED_DIFFERENCES
    # These fail only when the calls reach us.
    assert "test_subscript_range" in failed
    assert len(failed) <= 0.1 * len(cases)


def test_sublists_take_any_labels_and_sort_an_implicit_output_by_number():
    np.testing.assert_array_equal(einsum(A, [10**9, 51], B, [51, 60]), (A @ B).T)
    np.testing.assert_array_equal(einsum(A, [26, ...], [..., 26]), A.T)


def test_out_takes_part_in_promotion():
    small, out = np.full(4, 100, np.int8), np.zeros((), np.int64)
    assert einsum("i,i", small, small, out=out) is out
    assert out == np.einsum("i,i", small, small, out=np.zeros((), np.int64)) == 40_000


@pytest.mark.parametrize("dtype", ["?", "i1", "u8", "f2", "f4", "f8", "c8"])
@pytest.mark.parametrize("given", ["i2", "f4"])
def test_dtype_is_that_of_the_arithmetic(dtype, given):
    left, right = (A * 2.5).astype(given), (B * 1.5).astype(given)
    expected = np.einsum("ij,jk", left, right, dtype=dtype, casting="unsafe")
    got = einsum("ij,jk", left, right, dtype=dtype, casting="unsafe")
    assert got.dtype == expected.dtype
    np.testing.assert_allclose(got, expected, rtol=1e-3)


@pytest.mark.parametrize(
    ("order", "given", "expected"),
    [("F", "C", "F"), ("c", "F", "C"), ("A", "F", "F"), ("A", "C", "C"), ("K", "F", "C")],
)
def test_order(order, given, expected):
    got = einsum("ij,jk", A.copy(given), B.copy(given), order=order)
    assert got.flags[expected]
    np.testing.assert_array_equal(got, A @ B)


def test_inference_mode_freezes_results_but_not_out():
    out = np.empty((2, 4))
    with inference_mode():
        einsum("ij,jk", A, B, out=out)
        result = einsum("ij,jk", A, B, order="F")
    assert (out.flags.writeable, result.flags.writeable) == (True, False)


@pytest.mark.parametrize(
    ("path", "steps"),
    [
        (True, [[1, 2], [0, 3]]),
        (["einsum_path", (0, 1), (0, 1)], [[0, 1], [2, 3]]),
        ([(2, 0), (0, 1)], [[0, 2], [1, 3]]),
        (["einsum_path", (0, 1, 2)], [[1, 2], [0, 3]]),
    ],
)
def test_an_explicit_path_is_followed(path, steps):
    plan = einsum_plan("ab,bc,cd->ad", (100, 2), (2, 100), (100, 3), optimize=path)
    assert [step["operands"] for step in plan["steps"]] == steps
    # Only the cheap order keeps the first product from overflowing.
    x, y, z = (
        np.full(shape, value, "f4")
        for shape, value in [((100, 2), 1e30), ((2, 100), 1e30), ((100, 3), 1e-30)]
    )
    got = einsum("ab,bc,cd->ad", x, y, z, optimize=path)
    assert np.isinf(got).all() == (steps[0] == [0, 1])


@pytest.mark.parametrize(
    ("keywords", "field", "cause"),
    [
        ({"out": [0]}, "out", "NumPy array"),
        ({"out": np.empty((4, 2))}, "out", r"shape \(4, 2\)"),
        ({"out": np.broadcast_to(0.0, (2, 4))}, "out", "read-only"),
        ({"out": np.empty((2, 4), "f4")}, "out", "float64 to float32"),
        ({"dtype": "f4"}, "casting", "operand 0 .* float64 to float32"),
        ({"dtype": "nothing"}, "dtype", "not a NumPy type"),
        ({"dtype": object}, "dtype", "object"),
        ({"order": "W"}, "order", "C, F, A or K"),
        ({"casting": "gently"}, "casting", "same_kind"),
        ({"optimize": "fast"}, "optimize", "greedy"),
        ({"optimize": [(0, 2)]}, "optimize", "0 to 1"),
        ({"optimize": [(0, 0)]}, "optimize", "different places"),
        ({"optimize": ["einsum_path"]}, "optimize", "leaves 2"),
    ],
)
def test_a_bad_keyword_is_named(keywords, field, cause):
    with pytest.raises(InvalidValueError, match=cause) as caught:
        einsum("ij,jk", A, B, **keywords)
    assert caught.value.field == field


@pytest.mark.parametrize("sublist", [[0, -1], [0, "j"], [0, 1.0], 3])
def test_a_bad_sublist_is_named(sublist):
    with pytest.raises(InvalidValueError) as caught:
        einsum(A, sublist)
    assert caught.value.field == "subscripts"


def test_torch_tensors_that_numpy_cannot_read_get_a_remedy():
    torch = pytest.importorskip("torch")
    assert einsum("i,i", torch.ones(3), torch.ones(3)) == 3
    for tensor, remedy in [
        (torch.ones(3, requires_grad=True), r"operands requires a gradient.*detach\(\)"),
        (torch.ones(3, dtype=torch.bfloat16), r"operands is bfloat16.*float\(\)"),
        ([torch.ones((), requires_grad=True)], "operands cannot be read.*detach"),
    ]:
        with pytest.raises(InvalidTypeError, match=remedy):
            einsum("i->", tensor)
