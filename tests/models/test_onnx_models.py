"""Users' graphs: their types, their costs, and whose fault a failure is."""

import ml_dtypes
import numpy as np
import pytest

from tensorserve.kernels.errors import InvalidValueError, ModelError, ModelFaultError
from tensorserve.kernels.runtime import get_runtime
from tests.makers import load_onnx


def infer(model, **tensors):
    return model.default_operation.call(tensors, {})


def floats(*shape):
    return np.ones(shape, np.float32)


def test_an_input_with_a_default_is_left_out_or_overridden(tmp_path):
    text = "g (float[N, 2] x, float[2] gain) => (float[N, 2] y) { y = Mul(x, gain) }"
    model = load_onnx(tmp_path, text, "max_batch_size: 4", gain=np.float32([2, 3]))
    assert infer(model, x=floats(1, 2))["y"].tolist() == [[2, 3]]
    tensors = {"x": floats(1, 2), "gain": np.float32([5, 7])}
    job = model.default_operation.plan(tensors, {}, get_runtime())
    assert (job.run()["y"].tolist(), job.batchable) == ([[5, 7]], None)
    assert infer(model, x=floats(1, 2))["y"].tolist() == [[2, 3]]
    assert [each.optional for each in model.config.input] == [False, True]
    listed = load_onnx(tmp_path, text, 'input { name: "x" }', gain=np.float32([2, 3]))
    assert [each.name for each in listed.config.input] == ["x"]


def test_optional_inputs_and_outputs(tmp_path):
    text = """g (float[N] x, optional(float[N]) extra) => (float[N] y, optional(float[N]) echo) {
        echo = Identity(extra)  given = OptionalHasElement(extra)
        y = If<then_branch = t () => (float[N] a) { e = OptionalGetElement(extra)  a = Add(x, e) },
               else_branch = e () => (float[N] b) { b = Identity(x) }>(given) }"""
    model = load_onnx(tmp_path, text)
    for tensors, y, echo in ({}, [1], []), ({"extra": floats(1)}, [2], [1]):
        results = infer(model, x=floats(1), **tensors)
        assert (results["y"].tolist(), results["echo"].tolist()) == (y, echo)
    model = load_onnx(tmp_path, text, 'max_batch_size: 4 output { name: "y" }')
    assert model.default_operation.plan({"x": floats(1)}, {}, get_runtime()).batchable


def test_bfloat16(tmp_path):
    text = """g (bfloat16[N] x) => (bfloat16[N] y) {
        wide = Cast<to = 1>(x)  square = Mul(wide, wide)  y = Cast<to = 16>(square) }"""
    model = load_onnx(tmp_path, text, "max_batch_size: 4")
    x = np.array([1.5, -3], ml_dtypes.bfloat16)
    np.testing.assert_array_equal(infer(model, x=x)["y"], x * x, strict=True)
    assert "TYPE_BF16" in str(model.config.output) and model.config.HasField("dynamic_batching")


@pytest.mark.parametrize("last", ["p = {}", "maps = {}  p = Identity(maps)"])
def test_a_zip_map_is_a_tensor_in_the_order_of_its_classes(tmp_path, last):
    zip_map = 'ai.onnx.ml.ZipMap<classlabels_strings = ["zebra", "ant"]>(x)'
    text = f"g (float[N, 2] x) => (seq(map(string, float)) p) {{ {last.format(zip_map)} }}"
    model = load_onnx(tmp_path, text)
    assert infer(model, x=np.float32([[0.25, 0.75]]))["p"].tolist() == [[0.25, 0.75]]
    assert model.labels == {"p": ["zebra", "ant"]}


def test_an_output_that_cannot_be_carried_blocks_only_a_model_with_no_other(tmp_path, caplog):
    text = "g (float[N] x) => (seq(float[1]) s{}) {{ s = SplitToSequence(x)  y = Neg(x) }}"
    assert list(infer(load_onnx(tmp_path, text.format(", float[N] y")), x=floats(2))) == ["y"]
    assert "leaves out its output 's'" in caplog.text
    with pytest.raises(ModelError, match=r"none of its outputs: s is seq"):
        load_onnx(tmp_path, text.format(""))


WEIGHTS = {
    "table": floats(4),
    "far": np.array([99]),
    "seven": np.array([7]),
    "one": np.array([1, 2]),
}
BROKEN_BRANCH = """least = ReduceMin<keepdims = 0>(x)  zero = Sub(least, least)
    c = Less(least, zero)
    y = If<then_branch = t () => (float[] a) { a = Gather(table, far) },
           else_branch = e () => (float[] b) { b = Identity(x) }>(c)"""


@pytest.mark.parametrize(
    ("inputs", "body", "tensors"),
    [
        ("int64[N] i", "y = Gather(table, i)", {"i": np.array([4])}),
        ("int64[N] i", "j = Mul(i, far)  y = Gather(table, j)", {"i": np.array([1])}),
        ("int64[N] i", "y = Div(seven, i)", {"i": np.array([0])}),
        ("string[N] s", "y = Cast<to = 1>(s)", {"s": np.array(["many"], object)}),
        ("int64[1] n", "y = Reshape(table, n)", {"n": np.array([3])}),
        ("float[N] a, float[N] b", "y = Add(a, b)", {"a": floats(2), "b": floats(3)}),
        ("float[N, S] x", "y = Add(x, table)", {"x": floats(1, 5)}),
    ],
)
def test_a_fault_of_the_input(tmp_path, inputs, body, tensors):
    model = load_onnx(tmp_path, f"g ({inputs}) => (y) {{ {body} }}", **WEIGHTS)
    with pytest.raises(InvalidValueError, match="failed on this input"):
        infer(model, **tensors)


@pytest.mark.parametrize(
    ("body", "config"),
    [
        ("y = Reshape(x, seven)", ""),
        ("y = Reshape(x, one)", "max_batch_size: 4"),
        (BROKEN_BRANCH, ""),
    ],
)
def test_a_fault_of_the_model(tmp_path, body, config):
    model = load_onnx(tmp_path, f"g (float[N, 2] x) => (y) {{ {body} }}", config, **WEIGHTS)
    with pytest.raises(ModelFaultError, match="failed on a valid input"):
        infer(model, x=-floats(3, 2))


@pytest.mark.parametrize(
    ("shape", "body", "config"),
    [
        ("[3, 2]", "y = Reshape(x, seven)", ""),
        ("[N, 2]", "r = Reshape(x, seven)  y = Mul(r, x)", "max_batch_size: 4"),
        ("[N, 2]", "y = Gather<axis = 1>(x, far)", ""),
        ("[N, S]", "g = Gather(table, far)  y = Add(x, g)", ""),
    ],
)
def test_a_graph_that_can_never_run_does_not_go_live(tmp_path, shape, body, config):
    with pytest.raises(ModelError, match=r"version 1: (it cannot run on any input|cannot load)"):
        load_onnx(tmp_path, f"g (float{shape} x) => (y) {{ {body} }}", config, **WEIGHTS)
