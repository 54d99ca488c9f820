"""Requests share a run only where that cannot change an answer."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from tensorserve.kernels.errors import InvalidValueError
from tensorserve.kernels.runtime import get_runtime
from tensorserve.models.onnx import model as onnx_model
from tensorserve.models.onnx.rows.screen import screen
from tensorserve.models.onnx.rows.values import UnprovenError
from tests.makers import load_onnx

BATCHED = "max_batch_size: 8"
RNG = np.random.default_rng(0)
CONSTANTS = {
    **{f"i{n}".replace("-", "m"): np.array([n]) for n in range(-1, 5)},
    "end": np.array([2**63 - 1]),
    "s0": np.array(0),
    "s1": np.array(1),
    "zero": np.array(0, np.float32),
    "big": np.array(1000, np.float32),
    "step": np.array(0.25, np.float32),
    "yes": np.array(True),
    "v4": RNG.standard_normal(4, np.float32),
    "m44": RNG.standard_normal((4, 4), np.float32),
    "long": RNG.standard_normal((9, 4), np.float32),
    "nibbles": RNG.integers(0, 255, (4, 1, 8), np.uint8),
    "k": RNG.standard_normal((4, 4, 1), np.float32),
    "gates": RNG.standard_normal((1, 16, 4), np.float32),
    "q44": RNG.integers(-9, 9, (4, 4), np.int8),
    "double": np.float32([1, 1, 2]),
    "taller": np.float32([2, 1, 1]),
    "pads": np.array([0, 1, 0, 0, 1, 0]),
    "shift": np.array([1, 0, 0, -1, 0, 0]),
    "flat4": np.array([-1, 4]),
    "flat8": np.array([-1, 8]),
    "pairs": np.array([-1, 2, 4]),
}
ROWS = "shape = Shape(x)  n = Slice(shape, i0, i1)"
BRANCHES = "then_branch = t () => (float[] a) {{ {} }}, else_branch = e () => (float[] b) {{ {} }}"


def graph(body, functions=""):
    return f"g (float[N, S, 4] x) => (y) {{ {body} }} {functions}"


def plan(model, **tensors):
    return model.default_operation.plan(tensors, {}, get_runtime())


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax(x)",
        "m = ReduceMean(x, i1)  y = Sub(x, m)",
        "t = Transpose<perm = [1, 0, 2]>(x)  y = ReduceSum<keepdims = 0>(t, i0)",
        "t = Transpose<perm = [0, 2, 1]>(x)  y = MatMul(x, t)",
        'y = Einsum<equation = "...sd,...td->...st">(x, x)',
        f"f = Reshape(x, flat4)  p = Gemm(f, m44, v4)  {ROWS}  y = Reshape(p, shape)",
        f"{ROWS}  to = Concat<axis = 0>(n, im1)  y = Reshape(x, to)",
        f"{ROWS}  to = Concat<axis = 0>(n, i1, i4)  e = Expand(v4, to)  y = Concat<axis = 1>(e, x)",
        f"{ROWS}  to = Concat<axis = 0>(n, i1, i1)  e = Unsqueeze(m44, i0)  t = Tile(e, to)"
        "  y = MatMul(x, t)",
        f"{ROWS}  ones = ConstantOfShape(shape)  y = Add(x, ones)",
        "v, at = TopK(x, i2)  y = GatherElements<axis = 2>(x, at)",
        "at = ArgMax<axis = 2>(x)  y = Gather(m44, at)",
        "at = ArgMax<axis = 2>(x)  pair = Slice(v4, i0, i2)  y = OneHot(at, i4, pair)",
        "a, b = Split<axis = 2, num_outputs = 2>(x)  c = Mul(a, b)  y = CumSum(c, s1)",
        "p = Pad(x, pads)  s = Slice(p, i0, end, i0)  y = Trilu(s)",
        "t = Transpose<perm = [0, 2, 1]>(x)  c = Conv(t, k)  y = Resize(c, , double)",
        "t = Transpose<perm = [1, 0, 2]>(x)  all, h = LSTM<hidden_size = 4>(t, gates, gates)"
        "  y = Squeeze(h, i0)",
        "q = QuantizeLinear(x, step)  y = MatMulInteger(q, q44)",
        "n = LayerNormalization(x, v4)  y = com.microsoft.BiasGelu(n, v4)",
        "n = com.microsoft.SkipLayerNormalization(x, x, v4, v4)  y = Flatten(n)",
        "s = Shape<start = 1, end = 2>(x)  c = Greater(s, i3)"
        f"  y = If<{BRANCHES.format('a = Neg(x)', 'b = Abs(x)')}>(c)",
        "y = local.Twice(x)",
        "v, at = TopK(x, i2)  n = Neg(v)  y = ScatterElements<axis = 2>(x, at, n)",
        "n = SimplifiedLayerNormalization(x, v4)  q = QuantizeLinear(n, step)"
        "  y = DequantizeLinear(q, step)",
        "y = com.microsoft.MatMulNBits<K = 4, N = 4, bits = 4, block_size = 16>(x, nibbles, v4)",
        "m = ReduceMax<keepdims = 0>(x, i1)  at = ArgMax<axis = 1>(m)"
        "  y = ai.onnx.ml.OneHotEncoder<cats_int64s = [0, 1, 2, 3]>(at)",
        "m = ReduceMax<keepdims = 0>(x, i1)"
        "  s = ai.onnx.ml.Scaler<offset = [1.0], scale = [2.0]>(m)"
        "  y = ai.onnx.ml.LinearRegressor<coefficients = [1.0, 2.0, 3.0, 4.0]>(s)",
        "at = ArgMax<axis = 2, keepdims = 0>(x)  ids = Cast<to = 6>(at)  mask = Sign(ids)"
        "  e, ends = com.microsoft.EmbedLayerNormalization(ids, , m44, long, , v4, v4, mask)"
        "  bias = Concat<axis = 0>(v4, v4, v4)  qkv = Concat<axis = 1>(m44, m44, m44)"
        "  y = com.microsoft.Attention<num_heads = 2>(e, qkv, bias, ends)",
        "t = Transpose<perm = [1, 0, 2]>(x)  f = Reshape(t, flat4)  p = Gemm(f, m44)  s = Shape(t)"
        "  back = Reshape(p, s)  y = Transpose<perm = [1, 0, 2]>(back)",
        "s = Shape<start = 1, end = 2>(x)  table = Unsqueeze(long, i0)"
        "  places = Slice(table, i0, s, i1)  y = Add(x, places)",
    ],
)
def test_independent_rows_are_merged(tmp_path, caplog, body):
    function = '<domain: "local", opset_import: ["": 20]> Twice (a) => (b) { b = Add(a, a) }'
    model = load_onnx(tmp_path, graph(body, function), BATCHED, **CONSTANTS)
    jobs = [plan(model, x=RNG.standard_normal((rows, 5, 4), np.float32)) for rows in (2, 1, 3)]
    assert jobs[0].batchable, caplog.text
    merged = jobs[0].batchable.run_together([job.batchable.tensors for job in jobs])
    for job, results in zip(jobs, merged, strict=True):
        np.testing.assert_allclose(results["y"], job.run()["y"], 1e-4, 1e-5)
        assert results["y"].base is None
    assert model.config.HasField("dynamic_batching")


@pytest.mark.parametrize(
    ("body", "culprit"),
    [
        ("f = Flatten<axis = 0>(x)  c = Greater(v4, zero)  y = Compress(x, c)", "Compress"),
        ("y = NonZero(x)", "NonZero"),
        ("y = Unique(x)", "Unique"),
        ("y, scale, point = DynamicQuantizeLinear(x)", "DynamicQuantizeLinear"),
        ("y = com.microsoft.DynamicQuantizeMatMul(x, q44, step)", "DynamicQuantizeMatMul"),
        ("r = RandomUniformLike(v4)  y = Add(x, r)", "random"),
        ("y = Dropout(x, step, yes)", "random"),
        ("y = Softmax<axis = 0>(x)", "Softmax"),
        ("y = CumSum(x, s0)", "CumSum"),
        ("y, at = TopK<axis = 0>(x, i1)", "TopK"),
        ("y = LayerNormalization<axis = 0>(x, step)", "LayerNormalization"),
        ("f = Flatten(x)  t = Transpose(f)  p = MatMul(f, t)  y = MatMul(p, f)", "MatMul"),
        ('y = Einsum<equation = "asd,bsd->as">(x, x)', "Einsum"),
        ("y = Slice(x, im1, end, i0)", "Slice"),
        ("y = Pad(x, shift)", "Pad"),
        ("y = Resize(x, , taller)", "Resize"),
        ("y = Squeeze(x)", "Squeeze"),
        ("p, y = MaxPool<kernel_shape = [2]>(x)", "MaxPool"),
        ("y = Transpose<perm = [1, 0, 2]>(x)", "first axis"),
        (f"{ROWS}  count = Cast<to = 1>(n)  y = Div(x, count)", "number of rows"),
        ("y = local.Centre(x)", "ReduceMean"),
        (
            f"t = Transpose<perm = [1, 0, 2]>(x)  f = Reshape(t, flat4)  {ROWS}"
            "  y = Reshape(f, shape)",
            "cuts across rows",
        ),
        # No probe would show these: they need a large value, an odd length or a fifth row.
        ("m = ReduceMax(x)  top = Max(m, big)  y = Div(x, top)", "ReduceMax"),
        (f"p = Reshape(x, pairs)  s = Softmax<axis = 1>(p)  {ROWS}  y = Reshape(s, shape)", "cut"),
        (
            f"{ROWS}  c = Greater(n, i4)"
            f"  y = If<{BRANCHES.format('a = Neg(x)', 'b = Identity(x)')}>(c)",
            "number of rows",
        ),
        (
            "s = Shape<start = 1, end = 2>(x)  many = Mul(i4, i4)  c = Equal(s, many)"
            f"  y = If<{BRANCHES.format('a = Softmax<axis = 0>(x)', 'b = Abs(x)')}>(c)",
            "Softmax",
        ),
        (
            "y = Loop<body = b (int64 i, bool go, float[] h) => (bool on, float[] next) {"
            "on = Identity(go)  next = Softmax<axis = 0>(x) }>(s1, yes, v4)",
            "Loop",
        ),
    ],
)
def test_other_models_run_alone_and_the_log_says_why(tmp_path, caplog, body, culprit):
    function = """<domain: "local", opset_import: ["": 20]>
        Centre (a) => (b) { mean = ReduceMean(a)  b = Sub(a, mean) }"""
    config = f"{BATCHED} dynamic_batching {{ max_queue_delay_microseconds: 99 }}"
    model = load_onnx(tmp_path, graph(body, function), config, **CONSTANTS)
    assert plan(model, x=np.ones((2, 2, 4), np.float32)).batchable is None
    [line] = [each for each in caplog.messages if "runs each request alone" in each]
    assert culprit in line
    assert not model.config.HasField("dynamic_batching")
    with pytest.raises(InvalidValueError, match="max_batch_size of 8"):
        plan(model, x=np.ones((9, 2, 4), np.float32))


@pytest.mark.parametrize(
    ("opset", "body", "merges"),
    [
        (23, "y = Attention<q_num_heads = 2, kv_num_heads = 2>(x, x, x, zeros)", True),
        (23, "y = Attention<q_num_heads = 2, kv_num_heads = 2>(x, x, x, places)", False),
        (11, "y = Softmax<axis = 1>(x)", True),
        (
            11,
            "t = Transpose<perm = [1, 0, 2]>(x)  s = Softmax<axis = 0>(t)"
            "  y = Transpose<perm = [1, 0, 2]>(s)",
            False,
        ),
        (
            9,
            "p = Pad<pads = [0, 1, 0, 0, 1, 0]>(x)"
            "  y = Slice<starts = [1], ends = [3], axes = [1]>(p)",
            True,
        ),
    ],
)
def test_other_operator_sets(tmp_path, opset, body, merges):
    text = f"""<ir_version: 10, opset_import: ["": {opset}]>
        g (float[N, 3, 4] x) => (y) {{ {body} }}"""
    masks = {"zeros": np.zeros((3, 3), np.float32), "places": np.zeros((2, 1, 3, 3), np.float32)}
    model = load_onnx(tmp_path, text, BATCHED, **masks)
    assert model.config.HasField("dynamic_batching") == merges


def test_the_probe_catches_what_a_screen_would_miss(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(onnx_model, "screen", lambda *arguments: None)
    body = "q, scale, point = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, scale, point)"
    model = load_onnx(tmp_path, graph(body), BATCHED)
    assert plan(model, x=np.ones((1, 2, 4), np.float32)).batchable is None
    assert "'y' changed when a trial shared its run" in caplog.text


def test_a_model_that_refuses_made_up_inputs_is_probed_with_its_warm_up(tmp_path, caplog):
    text = "g (float[N, S] x) => (float[N, S] y) { y = MatMul(x, scale) }"
    sample = 'inputs { key: "x" value { data_type: TYPE_FP32 dims: 5 random_data: true } }'
    x, scale = np.ones((1, 5), np.float32), np.eye(5, dtype=np.float32)
    assert not plan(load_onnx(tmp_path, text, BATCHED, scale=scale), x=x).batchable
    assert "give it a model_warmup" in caplog.text
    config = f"{BATCHED} model_warmup {{ batch_size: 1 {sample} }}"
    assert plan(load_onnx(tmp_path, text, config, scale=scale), x=x).batchable


def random_node(rng, names, out):
    a, b = names[-1], rng.choice(names)
    axis, other = rng.integers(-3, 3, 2)
    axes = f"Constant<value_ints = [{axis}]>()"
    sizes = [*(f"Shape<start = {i}, end = {i + 1}>({rng.choice(names)})" for i in range(3))]
    sizes += [f"Constant<value_ints = [{n}]>()" for n in (-1, -1, 0, 1, 2, 4)]
    parts = {f"{out}_{i}": each for i, each in enumerate(rng.choice(sizes, rng.integers(1, 4)))}
    shape = "  ".join(f"{name} = {each}" for name, each in parts.items())
    shape += f"  {out}_to = Concat<axis = 0>({', '.join(parts)})"
    options = [
        f"{out} = Transpose<perm = {rng.permutation(rng.integers(2, 4)).tolist()}>({a})",
        f"{out} = {rng.choice(['Softmax', 'Flatten', 'LpNormalization'])}<axis = {axis}>({a})",
        f"{out}_a = {axes}  {out} = ReduceSum<keepdims = {other % 2}>({a}, {out}_a)",
        f"{out}_a = {axes}  {out} = {rng.choice(['Unsqueeze', 'Squeeze'])}({a}, {out}_a)",
        f"{out}_a = {axes}  {out} = Slice({a}, i{other % 2}, {rng.choice(['end', 'i2'])}, {out}_a)",
        f"{out} = {rng.choice(['Add', 'MatMul'])}({a}, {rng.choice([b, b, 'v4', 'm44', 'k'])})",
        f"{out} = MatMul({rng.choice(['v4', 'm44'])}, {a})",
        f"{out} = Concat<axis = {axis}>({a}, {b})",
        f"{out} = Gather<axis = {axis}>({a}, {rng.choice(['s0', 'im1'])})",
        *[f"{shape}  {out} = Reshape({a}, {out}_to)"] * 2,
        f"{shape}  {out} = Expand({a}, {out}_to)",
    ]
    return rng.choice(options)


def test_what_the_screen_passes_is_independent_in_onnx_runtime(graphs=600):
    rng, passed = np.random.default_rng(1), 0
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for _ in range(graphs):
        names = ["x", *(f"t{i}" for i in range(rng.integers(0, 4))), "y"]
        body = "  ".join(random_node(rng, names[:i], names[i]) for i in range(1, len(names)))
        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {graph(body)}')
        used = {name: array for name, array in CONSTANTS.items() if name in body}
        model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in used.items())
        try:
            screen(model, {"x": (-1, -1, 4)}, ["y"])
        except UnprovenError:
            continue
        for rows, length in (2, 1), (2, 2), (3, 3), (4, 4), (4, 1), (2, 3):
            x = rng.standard_normal((rows, length, 4), np.float32)
            try:
                session = ort.InferenceSession(model.SerializeToString(), options)
                [merged] = session.run(None, {"x": x})
            except Exception:  # A batch that fails is run again one by one.
                continue
            alone = np.concatenate([session.run(None, {"x": row[None]})[0] for row in x])
            np.testing.assert_allclose(merged, alone, 1e-3, 1e-4, err_msg=body, strict=True)
            passed += 1
    assert passed > graphs / 4
