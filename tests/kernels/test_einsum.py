import string
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorserve import einsum
from tensorserve.kernels.contraction.arrangements import Pair
from tensorserve.kernels.contraction.cuts import CutSearch
from tensorserve.kernels.contraction.execution import JoinedSteps, TiledStep
from tensorserve.kernels.contraction.labels import Sizes
from tensorserve.kernels.contraction.order import order_network
from tensorserve.kernels.contraction.plan import Context, PairStep, plan_steps
from tensorserve.kernels.errors import LimitError
from tensorserve.kernels.runtime import Runtime, RuntimeConfig, Target, get_runtime, use_runtime
from tensorserve.kernels.runtime.costs import contraction as tuning

DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
TOLERANCE = {2: 2e-3, 4: 1e-4, 8: 1e-11}


def operand(shape, dtype, seed=0):
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return np.asarray(rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))
    values = np.asarray(rng.standard_normal(shape))
    if dtype.kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return np.asarray(values > 0.5 if dtype.kind == "b" else values, dtype)


def assert_like_numpy(equation, *operands, optimize=False):
    dtype = np.result_type(*operands)
    exact = {"f": np.float64, "c": np.complex128}.get(dtype.kind, dtype)
    expected = np.asarray(
        np.einsum(equation, *(x.astype(exact) for x in operands), optimize=optimize)
    )
    got = einsum(equation, *operands)
    assert (type(got), got.shape, got.dtype) == (np.ndarray, expected.shape, dtype)
    if dtype.kind not in "fc":
        np.testing.assert_array_equal(got, expected)
        return
    scale = np.max(
        np.einsum(equation, *(abs(x.astype(exact)) for x in operands), optimize=optimize), initial=1
    )
    if scale < np.finfo(dtype).max:
        tolerance = TOLERANCE[got.real.itemsize] * scale
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        pytest.param("ij", [(2, 3)], id="view"),
        pytest.param("ijk->j", [(2, 3, 4)], id="sum"),
        pytest.param("ij->ji", [(2, 3)], id="transpose"),
        pytest.param("ii->i", [(3, 3)], id="diagonal"),
        pytest.param("ii", [(3, 3)], id="trace"),
        pytest.param("i,i", [(5,), (5,)], id="inner"),
        pytest.param("i,j->ij", [(2,), (3,)], id="outer"),
        pytest.param("ij,ij->ij", [(2, 3), (2, 3)], id="element-wise"),
        pytest.param("ij,jk->ik", [(2, 3), (3, 4)], id="matrix product"),
        pytest.param("...ij,ji->...", [(5, 2, 3), (3, 2)], id="ellipsis"),
        pytest.param(" b A , A c ", [(2, 3), (3, 4)], id="spaces"),
        pytest.param("ij->j", [(1, 3)], id="sum of one"),
        pytest.param(",".join("i" * 63), [(2,)] * 63, id="63 operands"),
    ],
)
@pytest.mark.parametrize("dtype", ["f4", "i8", "u1", "?", "c16"])
def test_the_usual_forms(equation, shapes, dtype):
    assert_like_numpy(equation, *(operand(s, dtype, seed) for seed, s in enumerate(shapes)))


@st.composite
def contractions(draw):
    sizes = {label: draw(st.sampled_from([2, 3, 4, 5, 2, 3, 7, 1, 0])) for label in "abcdZ"}
    common = draw(st.sampled_from(DTYPES))
    terms, operands = [], []
    for seed in range(draw(st.integers(1, 6))):
        labels = draw(st.lists(st.sampled_from("abcdZ"), max_size=4))
        own = {c: draw(st.sampled_from([n, n, n, n, 1])) for c, n in sizes.items() if c in labels}
        shape = [own[label] for label in labels]
        if draw(st.integers(0, 4)) == 4:
            at = draw(st.integers(0, len(labels)))
            labels[at:at], shape[at:at] = ["..."], draw(st.sampled_from([[], [3], [2, 1], [2, 3]]))
        array = operand(shape, draw(st.just(common) | st.sampled_from(DTYPES)), seed)
        terms.append("".join(labels))
        operands.append(array.copy(draw(st.sampled_from("CCF"))))
    equation = ",".join(terms)
    if draw(st.integers(0, 4)):
        used = draw(st.permutations(sorted(set(equation) - set(",."))))
        equation += "->" + "..." * ("..." in equation) + "".join(used[: draw(st.integers(0, 5))])
    return equation, operands


@settings(max_examples=300)
@given(case=contractions())
def test_equals_numpy(lowering, case):
    assert_like_numpy(case[0], *case[1])


@settings(max_examples=80)
@given(data=st.data(), dtype=st.sampled_from(["f4", "f8", "i8"]))
def test_every_arrangement_is_right(data, dtype):
    sizes = {"b": 3, "m": 4, "M": 2, "n": 5, "N": 2, "k": 6, "K": 2}
    used = data.draw(st.sets(st.sampled_from(sorted(sizes)), min_size=1))
    left, right, kept = (
        "".join(data.draw(st.permutations(sorted(used & set(labels)))))
        for labels in ("bmMkK", "bnNkK", "bmMnN")
    )
    operands = tuple(operand([sizes[c] for c in term], dtype) for term in (left, right))
    expected = np.einsum(f"{left},{right}->{kept}", *operands)
    sizes, dtype = Sizes(sizes), np.dtype(dtype)
    context = Context(sizes, dtype, dict.fromkeys(range(3), dtype), Target(tiled=True, threads=3))
    pair = Pair((left, right), kept, True, sizes, dtype, context.target)
    parts = data.draw(st.dictionaries(st.sampled_from(sorted(used)), st.just(2), max_size=2))
    # Moves are weighed as for large tensors, where ONNX Runtime's transpose wins.
    with mock.patch.object(tuning, "COPY_CALL", data.draw(st.sampled_from([0, 1e6]))):
        for arrangement in set(pair.candidates()):
            step = PairStep((0, 1), 2, (left, right), kept, pair.estimate(arrangement), 0)
            cut = CutSearch(step, context).estimate(parts)
            for stage in (JoinedSteps([step], context), TiledStep(cut, context)):
                stage.run(get_runtime().host, values := dict(enumerate(operands)))
                np.testing.assert_allclose(values[2], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("equation", "sizes"),
    [
        ("ibd,jbd->ijb", {"i": 70, "j": 90, "b": 24, "d": 33}),
        ("klcd,ld->kc", {"k": 9, "l": 11, "c": 60, "d": 70}),
        ("ea,fb,abcd,gc,hd->efgh", dict.fromkeys("abcdefgh", 11)),
        ("nij,nj->ni", {"n": 90_001, "i": 3, "j": 3}),
        ("hwc,c->hwc", {"h": 700, "w": 501, "c": 3}),
        ("ni,nj->ij", {"n": 200_003, "i": 5, "j": 7}),
        ("bcde,dce->b", {"b": 5, "c": 48, "d": 256, "e": 6}),
    ],
)
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i2", "c8"])
def test_sizes_at_which_the_tuned_arrangements_win(equation, sizes, dtype):
    terms = equation.partition("->")[0].split(",")
    operands = [operand([sizes[c] for c in term], dtype, seed) for seed, term in enumerate(terms)]
    assert_like_numpy(equation, *operands, optimize=len(terms) > 2)


@pytest.mark.parametrize("dtype", ["f2", "f4"])
def test_a_huge_product_is_cut_along_both_sides_of_its_result(dtype):
    sizes, compute = Sizes(dict.fromkeys("ijk", 8000)), np.dtype("f4")
    context = Context(sizes, compute, dict.fromkeys(range(3), np.dtype(dtype)), Target(True, 2))
    [step] = plan_steps(order_network(["ij", "jk"], "ik", sizes, None), compute, context.target)
    search = CutSearch(step, context)
    cut = search.best(search.estimate({}))
    assert cut.excess <= 1
    assert cut.parts.keys() == {"i", "k"}
    assert max(cut.parts.values()) <= 2 * min(cut.parts.values())


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "i4", "u4", "i8", "u8"])
@pytest.mark.parametrize("bits", [3, 7, 8, 9, 15, 22, 23, 24, 31, 63])
def test_large_integer_products_are_exact_on_both_sides_of_what_floats_hold(dtype, bits):
    # 256 terms near 2**(2 * bits) each pass 2**24 after 8 bits, and 2**53 after 22.
    left, right = (
        (2**bits - 1 - np.random.default_rng(seed).integers(0, 3, (256, 256))).astype(dtype)
        for seed in (0, 1)
    )
    if left.dtype.kind == "i":
        right[:, ::2] *= -1
    assert_like_numpy("ij,jk->ik", left, right)


@settings(max_examples=600)
@given(
    st.lists(st.sampled_from([*"ijJ,, 1.->", "...", "->"]), max_size=7).map("".join),
    st.lists(st.lists(st.integers(1, 3), max_size=2), min_size=1, max_size=2),
)
def test_refuses_exactly_what_numpy_refuses(equation, shapes):
    operands = [operand(shape, "i4") for shape in shapes]
    try:
        np.einsum(equation, *operands)
    except ValueError:
        with pytest.raises(ValueError, match="on shapes"):
            einsum(equation, *operands)
    else:
        assert_like_numpy(equation, *operands)


@pytest.mark.parametrize("equation", ["ijk", "ijk->kij", "iji->ji"])
def test_rearranging_gives_a_view(equation):
    x = operand((3, 2, 3), "f4")
    assert np.shares_memory(einsum(equation, x), x)


def test_a_long_chain_of_booleans_cannot_overflow_its_counts():
    # 20**39 paths are more than float32 counts, and infinity times the last zeros would be true.
    letters = string.ascii_letters
    equation = ",".join(letters[i : i + 2] for i in range(41))
    operands = [np.ones((20, 20), bool)] * 40 + [np.zeros((20, 20), bool)]
    assert not einsum(equation, *operands).any()
    assert not einsum(equation, *operands[::-1]).any()


def test_nan_stays_in_its_row():
    left, right = operand((300, 200), "f4"), operand((200, 100), "f4")
    left[7, 3] = np.nan
    assert np.isnan(einsum("ij,jk->ki", left, right)).sum(0).nonzero()[0].tolist() == [7]


@pytest.mark.parametrize("dtype", [object, np.longdouble, np.clongdouble, "U1", "m8[s]"])
def test_other_types_are_refused(dtype):
    with pytest.raises(TypeError, match="operand 1 has dtype"):
        einsum("i,i", [1, 2], np.ones(2, dtype))


def test_a_huge_result_is_refused_before_it_is_made():
    with pytest.raises(LimitError, match="TENSORSERVE_MAX_RESULT_BYTES"):
        einsum("a,b,c,d->abcd", *[np.ones(10**4)] * 4)


def test_transposed_copies_of_the_operands_count_as_working_memory(device):
    x = np.ones((20, 20, 20, 20), np.float32)
    with use_runtime(Runtime(RuntimeConfig(device=device, max_intermediate_bytes=x.nbytes // 2))):
        assert_like_numpy("abef,efcd->abcd", x, x, optimize=True)
        with pytest.raises(LimitError, match="TENSORSERVE_MAX_INTERMEDIATE_BYTES"):
            einsum("aebf,dfce->abcd", x, x)
