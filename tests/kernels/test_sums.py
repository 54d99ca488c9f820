"""Long sums, which must not drift in any lowering."""

import numpy as np
import pytest

from tensorserve import einsum
from tensorserve.kernels import sums
from tensorserve.kernels.contraction import lowering
from tensorserve.kernels.runtime import (
    Graph,
    Runtime,
    RuntimeConfig,
    Target,
    get_runtime,
    use_runtime,
)

PRIME = 1_000_003


@pytest.fixture(
    scope="module",
    params=[Target(True, 1), Target(True, 3), Target(False, max_rank=8, fused_matmul=False)],
    ids=["one thread", "three threads", "as on a GPU"],
)
def runtime(request, device):
    runtime = Runtime(RuntimeConfig(device=device, threads=request.param.threads))
    if device == "cpu":
        runtime.target = request.param
    return runtime


def assert_no_drift(runtime, equation, sizes, dtype, tolerance=2e-5):
    """Equal terms are the worst case, since every addition then rounds the same way."""
    terms, output = equation.split("->")
    value = np.dtype(dtype).type(0.013)
    operands = [np.full([sizes[c] for c in term], value) for term in terms.split(",")]
    count = np.prod([size for label, size in sizes.items() if label not in output])
    with use_runtime(runtime):
        got = einsum(equation, *operands)
    np.testing.assert_allclose(got, value.item() ** len(operands) * count, rtol=tolerance)


@pytest.mark.parametrize(
    "equation",
    [
        *["n->", "ni->", "ni->i", "in->i", "inj->ji"],
        *["n,n->", "in,n->i", "ni,n->i", "n,in->i", "in,in->i", "ni,ni->i", "ni,in->i"],
        *["ni,nj->ij", "in,jn->ij", "in,nj->ji", "inj,in->ij", "n,n,ni->i"],
    ],
)
@pytest.mark.parametrize("length", [70_001, 2**17, PRIME])
def test_float32_does_not_drift(runtime, equation, length):
    sizes = {c: n for c, n in {"n": length, "i": 2, "j": 3}.items() if c in equation}
    assert_no_drift(runtime, equation, sizes, "f4")


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("f2", 5e-4), ("f8", 1e-13), ("c8", 2e-5), ("c16", 1e-13)]
)
@pytest.mark.parametrize("equation", ["ni->i", "in->i", "ni,n->i", "in,in->i"])
def test_other_types_do_not_drift(runtime, equation, dtype, tolerance):
    assert_no_drift(runtime, equation, {"n": PRIME, "i": 2}, dtype, tolerance)


def test_twenty_million_rows_do_not_drift(runtime):
    assert_no_drift(runtime, "ij->j", {"i": 20_000_000, "j": 2}, "f4")


@pytest.mark.parametrize("dtype", ["i1", "i4", "i8", "u8"])
@pytest.mark.parametrize("length", [8193, 2**17, 200_003])
@pytest.mark.parametrize("equation", ["in->", "in->i", "ni->i", "in,in->i"])
def test_long_integer_sums_are_exact_and_wrap(runtime, equation, length, dtype):
    rng, limits, sizes = np.random.default_rng(0), np.iinfo(dtype), {"n": length, "i": 2}
    operands = [
        rng.integers(limits.min, limits.max, [sizes[c] for c in term], dtype)
        for term in equation.split("->")[0].split(",")
    ]
    with use_runtime(runtime):
        got = einsum(equation, *operands)
    np.testing.assert_array_equal(got, np.einsum(equation, *operands), strict=True)


@pytest.mark.parametrize("dtype", ["?", "i4", "i8", "f4"])
@pytest.mark.parametrize("equation", ["in->", "in->i", "ni->i", "in,in->i"])
def test_no_sum_takes_ones_as_long_as_its_input(runtime, monkeypatch, equation, dtype):
    lengths, ones = [], sums.ones

    def counted(graph, shape, dtype):
        lengths.append(np.prod(shape))
        return ones(graph, shape, dtype)

    for module in (sums, lowering):
        monkeypatch.setattr(module, "ones", counted)
    # No other test has this length, so no plan is cached.
    terms, sizes = equation.split("->")[0].split(","), {"n": 600_011, "i": 2}
    operands = [np.ones([sizes[c] for c in term], dtype) for term in terms]
    with use_runtime(runtime):
        got = einsum(equation, *operands)
    np.testing.assert_array_equal(got, np.einsum(equation, *operands))
    assert max(lengths, default=0) <= sums.DOT_SUM


@pytest.mark.parametrize("on_cpu", [True, False])
@pytest.mark.parametrize("length", [40_960, 2**18 + 3])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 3), (2, 1), (2, 3)])
@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)])
def test_blocks_pair_the_right_terms(on_cpu, length, rows, columns, transposed):
    # Small whole numbers add exactly in any order.
    rng = np.random.default_rng(0)
    left = rng.integers(-3, 4, (2, rows, length), np.int8).astype(np.float32)
    right = rng.integers(-3, 4, (1, length, columns), np.int8).astype(np.float32)
    stored = [x.mT if flag else x for x, flag in zip((left, right), transposed, strict=True)]
    graph = Graph()
    factors = [sums.Tensor(graph.input(), x.shape) for x in stored]
    product = sums.matmul(graph, *factors, transposed, on_cpu)
    [got] = get_runtime().run(graph.finish(product.value), *stored)
    assert got.shape == product.shape
    np.testing.assert_array_equal(got.ravel(), (left @ right).ravel())
