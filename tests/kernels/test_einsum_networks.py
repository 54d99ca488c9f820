"""Large networks, high ranks and absurd shapes, and the plans that describe them."""

import functools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from opt_einsum import get_symbol

from tensorserve import einsum, einsum_plan
from tensorserve.kernels.contraction import EINSUM
from tensorserve.kernels.errors import InvalidValueError, LimitError
from tensorserve.kernels.operation import BRIEF_WORK
from tensorserve.kernels.runtime import Runtime, RuntimeConfig, Target
from tensorserve.kernels.runtime.costs import contraction as tuning


def ring(count, first=0, extra=""):
    labels = [get_symbol(first + i % count) for i in range(count + 1)]
    return ",".join(extra + labels[i] + labels[i + 1] for i in range(count))


def rotations(count, dtype):
    rng = np.random.default_rng(0)
    matrices = rng.standard_normal((count, 3, 3, 2)).view(complex)[..., 0]
    return list(np.linalg.qr(matrices if dtype == "c16" else matrices.real).Q)


@pytest.mark.parametrize(("count", "dtype"), [(1000, "f8"), (100, "c16")])
def test_a_ring_of_matrices(count, dtype):
    matrices = rotations(count, dtype)
    expected = np.trace(functools.reduce(np.matmul, matrices))
    np.testing.assert_allclose(einsum(ring(count), *matrices), expected, atol=1e-10)


@pytest.mark.parametrize("first", [770, 5610, 8045, 12140, 60000], ids=get_symbol)
def test_labels_may_be_greek_or_count_as_white_space(lowering, first):
    matrices = [np.stack([x, x.T]) for x in rotations(40, "f8")]
    expected = np.trace(functools.reduce(np.matmul, matrices), axis1=1, axis2=2)
    got = einsum(ring(40, first, "...") + "->...", *matrices)
    np.testing.assert_allclose(got, expected, atol=1e-10)


def test_a_label_in_very_many_operands_does_not_spoil_the_order():
    equation = ring(200, 1, "a") + "," + get_symbol(1) + "->"
    plan = einsum_plan(equation, *[(5, 3, 3)] * 200, (3,))
    assert max(np.prod(step["shape"]) for step in plan["steps"]) <= 45


def test_a_search_that_is_given_up_still_gives_the_result(monkeypatch):
    monkeypatch.setattr(tuning, "GREEDY_PAIRS", 3)
    matrices = rotations(13, "f8")
    expected = np.trace(functools.reduce(np.matmul, matrices))
    np.testing.assert_allclose(einsum(ring(13), *matrices), expected, atol=1e-10)


def test_more_than_a_thousand_operands_are_refused():
    with pytest.raises(InvalidValueError, match="1 to 1,000 operands, not 1,001"):
        einsum("," * 1000, *[1] * 1001)


def test_only_many_operands_are_costly_to_plan():
    few, many = (EINSUM.planning_work(dict.fromkeys(range(count))) for count in (4, 8))
    assert 0 < few < BRIEF_WORK < many


@pytest.mark.parametrize(
    "equation",
    [
        "acegi,bdfh->abcdefghi",
        "acegikm,bdfhjln->abcdefghijklmn",
        "abcdefghijkl,lkjihgfedcba->",
        "azbycxdwevf,vxzwy,f->ebdac",
        "abcdefghijklm,m->lkjihgfedcba",
    ],
)
@pytest.mark.parametrize("dtype", ["f4", "c8"])
def test_any_rank(lowering, equation, dtype):
    rng = np.random.default_rng(0)
    terms = equation.split("->")[0].split(",")
    operands = [rng.integers(-3, 4, [2] * len(term)).astype(dtype) for term in terms]
    operands[0] *= 1 + 2j if dtype == "c8" else 1
    np.testing.assert_array_equal(einsum(equation, *operands), np.einsum(equation, *operands))


def test_a_gpu_gets_one_graph_of_low_rank_and_is_told_its_memory(monkeypatch):
    runtime, programs = Runtime(RuntimeConfig(device="cpu")), []
    runtime.target, run = Target(tiled=False, max_rank=8), runtime.run
    monkeypatch.setattr(runtime, "run", lambda *a, **k: programs.append(a[0]) or run(*a, **k))
    operands = {str(n): np.ones([2] * rank, "f4") for n, rank in enumerate([7, 7, 2])}
    job = EINSUM.plan(operands, {"equation": "acegikm,bdfhjln,nz->abcdefghijklmz"}, runtime)
    result = job.run()["output"]
    [program] = programs
    assert max(len(node.attributes.get("perm", [])) for node in program.nodes) <= 8
    assert max(shape.size for shape in program.constants.values()) <= 8
    assert 2 * result.nbytes <= job.cost.device_bytes <= 4 * result.nbytes


@pytest.mark.parametrize(("length", "on_device"), [(10, True), (11, False)])
def test_a_tensor_that_a_gpu_cannot_index_sends_the_work_to_the_host(length, on_device):
    runtime = Runtime(RuntimeConfig(device="cpu"))
    runtime.target, runtime.host = Target(tiled=False, max_elements=100), Runtime(runtime.config)
    x = np.arange(length, dtype="f4")
    job = EINSUM.plan({"a": x, "b": x}, {"equation": "i,j"}, runtime)
    np.testing.assert_array_equal(job.run()["output"], np.outer(x, x))
    assert (job.cost.device_bytes > 0) == on_device
    assert (runtime.host.cache_statistics()["misses"] == 0) == on_device


def test_the_plan_keeps_labels_of_size_one():
    plan = einsum_plan("ij,jk,kl->il", (1, 1), (1, 1), (1, 1))
    assert [step["equation"] for step in plan["steps"]] == ["ij,jk->ik", "kl,ik->il"]
    assert [step["shape"] for step in plan["steps"]] == [[1, 1], [1, 1]]


@settings(max_examples=100)
@given(st.data())
def test_numpy_can_follow_the_plan(data):
    terms = data.draw(st.lists(st.text("abcde", max_size=4), min_size=2, max_size=5))
    output = "".join(data.draw(st.permutations(sorted(set("".join(terms)))))[:2])
    tensors = []
    for term in terms:
        sizes = {c: data.draw(st.sampled_from([1, 2 + ord(c) % 2])) for c in sorted(set(term))}
        tensors.append(np.random.default_rng(0).random([sizes[c] for c in term]))
    equation = f"{','.join(terms)}->{output}"
    expected = np.einsum(equation, *tensors)
    for step in einsum_plan(equation, *(x.shape for x in tensors))["steps"]:
        tensors.append(np.einsum(step["equation"], *(tensors[n] for n in step["operands"])))
        assert list(np.shape(tensors[-1])) == step["shape"]
    np.testing.assert_allclose(tensors[-1], expected)


@settings(max_examples=150)
@given(st.data())
def test_any_shapes_get_a_plan_or_a_refusal(data):
    labels = [get_symbol(i) for i in range(data.draw(st.sampled_from([3, 18, 60])))]
    usual = data.draw(st.sampled_from([2, 2**20, 2**62, 2**63 - 1]))
    sizes = {c: data.draw(st.sampled_from([usual] * 20 + [0, 1, 3])) for c in labels}
    terms = data.draw(st.lists(st.text(labels, max_size=24), min_size=1, max_size=7))
    equation = ",".join(terms) + data.draw(st.sampled_from(["", "->"]))
    try:
        plan = einsum_plan(equation, *([sizes[c] for c in term] for term in terms))
    except InvalidValueError as error:
        assert error.field == "shapes"
    else:
        assert float(json.loads(json.dumps(plan))["flops"]) >= 0


def test_absurd_shapes_are_refused_by_name():
    with pytest.raises(InvalidValueError, match=r"more than 2\*\*128 elements") as caught:
        einsum_plan("abcdefghijklmnopqr->", [2**62] * 18)
    assert caught.value.field == "shapes"


def test_the_naive_cost_stays_a_number_that_json_can_carry():
    assert einsum_plan(ring(300), *[(2**60, 2**60)] * 300)["naive_flops"] == 10**300


def test_empty_operands_may_have_huge_axes():
    x = np.empty((0, 2**31, 2**31), np.int8)
    assert einsum("aij,aij->", x, x) == 0
    assert einsum("aii->ai", x).shape == (0, 2**31)
    assert einsum("aij,aij->ija", x, x).shape == (2**31, 2**31, 0)
    for equation in ["aij,aij->ij", "aij,akl->aijkl"]:
        with pytest.raises(LimitError, match="MAX_RESULT_BYTES"):
            einsum(equation, x, x)


def test_a_result_beyond_any_number_type_is_over_the_limit():
    with pytest.raises(LimitError, match="MAX_RESULT_BYTES"):
        einsum(",".join(map(get_symbol, range(60))), *[np.ones(10**5)] * 60)
