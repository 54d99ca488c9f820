"""Complex products, with each of their three tensors turned, whole and in pieces."""

import numpy as np
import pytest

from tensorserve import einsum
from tensorserve.kernels.errors import InvalidValueError


def whole_numbers(equation, sizes, dtypes):
    """Their products add exactly in any order."""
    rng, terms = np.random.default_rng(0), equation.split("->")[0].split(",")
    parts = [rng.integers(-3, 4, [2, *[sizes[c] for c in term]]) for term in terms]
    return [
        np.asarray(x[0] + 1j * x[1] if dtype[0] == "c" else x[0], dtype)
        for x, dtype in zip(parts, dtypes, strict=False)
    ]


@pytest.mark.parametrize("dtypes", [["c8"] * 3, ["c8", "c16", "f4"]], ids=["alike", "mixed"])
@pytest.mark.parametrize(
    "equation",
    [
        *["ij,jk->ik", "ij,kj->ki", "nij,njk->nik", "ijn,jkn->ikn", "nit,njt->nij", "ni,nit->nt"],
        *["nt,t->n", "nt,n->t", "nt,nt->nt", "nt,tn->nt", "nt,tn->", "n,t->nt", "nt,->nt", ",->"],
        *["ntt,tn->t", "nt,nt,t->t", "ni,nt,tj->ji"],
    ],
)
def test_products_equal_numpys(lowering, equation, dtypes):
    operands = whole_numbers(equation, {"n": 70, "t": 50, "i": 6, "j": 3, "k": 5}, dtypes)
    expected = np.einsum(equation, *operands)
    np.testing.assert_array_equal(einsum(equation, *operands), expected, strict=True)
    strided = [np.repeat(x[..., None], 3, -1)[..., 1] for x in operands]
    backwards = [np.flip(x) for x in strided]
    np.testing.assert_array_equal(einsum(equation, *backwards), np.flip(expected))


@pytest.mark.parametrize("equation", ["n,n->n", "ni,ij->nj", "ni,nit->nt", "nt,nt->n"])
@pytest.mark.parametrize("value", [complex(np.inf, 2), complex(1, -np.inf), complex(np.nan, 1)])
def test_a_part_that_is_not_finite_reaches_only_its_own_results(lowering, equation, value):
    operands = whole_numbers(equation, {"n": 9, "t": 50, "i": 6, "j": 3}, ["c8"] * 2)
    for operand in operands:
        usual, operand.flat[4] = operand.flat[4], value
        got, expected = einsum(equation, *operands), np.einsum(equation, *operands)
        np.testing.assert_array_equal(got.view("f4"), expected.view("f4"))
        operand.flat[4] = usual


def test_a_small_part_keeps_its_precision_beside_a_large_one():
    x = np.full((40, 40), 1 + 1e-12j, "c8")
    np.testing.assert_allclose(einsum("ij,jk", x, x).imag, 80e-12, rtol=1e-6)


@pytest.mark.parametrize("label", ["#", "*"])
def test_the_labels_of_the_parts_are_no_equations(label):
    with pytest.raises(InvalidValueError, match="only letters"):
        einsum(label, [1j, 2j])
