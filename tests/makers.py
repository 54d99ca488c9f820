"""Models and inputs that tests and benchmarks make for themselves."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype

from tensorserve.kernels.runtime import get_runtime
from tensorserve.models.repository.loading import load_versions
from tensorserve.models.waveflow.config import WaveFlowConfig

DATA = Path(__file__).parent / "data"


def random_waveflow(data=None, **layout):
    """A config and weights under which every part of the network moves the result."""
    config = WaveFlowConfig(data=data or {}, model=layout)
    rng = np.random.default_rng(0)
    weights = {}
    for name, shape in config.weight_shapes().items():
        scale = 0.1 if name.endswith("bias") else np.prod(shape[1:]) ** -0.5
        scale *= 0.1 if "output_proj" in name else 0.5 if "resnet" in name else 1
        weights[name] = (rng.standard_normal(shape) * scale).astype(np.float32)
    return config, weights


def random_mel(frames, bands=80, seed=0):
    return np.random.default_rng(seed).normal(-4.7, 2, (bands, frames)).astype(np.float32)


def decibels(reference, other):
    return 10 * np.log10(np.sum(reference**2) / max(np.sum((reference - other) ** 2), 1e-30))


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def binary_request(tensors, **parameters):
    """The keywords of a POST that sends tensors in Triton's binary form."""
    inputs = [
        {
            "name": name,
            "datatype": np_to_triton_dtype(array.dtype),
            "shape": array.shape,
            "parameters": {"binary_data_size": array.nbytes},
        }
        for name, array in tensors.items()
    ]
    header = json.dumps(
        {"inputs": inputs, "parameters": {"binary_data_output": True, **parameters}}
    )
    return {
        "content": b"".join([header.encode(), *(array.tobytes() for array in tensors.values())]),
        "headers": {"Inference-Header-Content-Length": str(len(header))},
    }


def triton_inputs(tensors, binary=True, module=tritonclient.http):
    return [
        module.InferInput(
            name, list(array.shape), np_to_triton_dtype(array.dtype)
        ).set_data_from_numpy(array, binary)
        for name, array in tensors.items()
    ]


def write_onnx(folder, text, config=None, version=1, **weights):
    """Store a graph, given in ONNX's text syntax, as a model's version."""
    domains = '"": 20, "ai.onnx.ml": 3, "com.microsoft": 1, "local": 1'
    header = "" if text.startswith("<") else f"<ir_version: 10, opset_import: [{domains}]>"
    model = onnx.parser.parse_model(f"{header} {text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in weights.items())
    (folder / str(version)).mkdir(parents=True, exist_ok=True)
    onnx.save(model, folder / str(version) / "model.onnx")
    if config is not None:
        (folder / "config.pbtxt").write_text(config)


def load_onnx(folder, text, config=None, **weights):
    write_onnx(folder, text, config, **weights)
    return load_versions("m", folder, get_runtime()).served["1"]


def write_scaler(folder, factor, version=1, config=None):
    text = "g (float[N, 2] x) => (float[N, 2] y) { y = Mul(x, factor) }"
    write_onnx(folder, text, config, version, factor=np.array(factor, np.float32))


def write_lookup(folder, config):
    """Doubles an index, and fails beyond 99. Slow enough for requests to meet in the queue."""
    text = """g (int64[N] index) => (float[N] value) {
        row = Gather(table, index)  cell = Reshape(row, cells)  wide = Expand(cell, square)
        product = MatMul(wide, wide)  least = ReduceMin<keepdims = 0>(product, axes)
        sign = Sign(least)  value = Mul(row, sign) }"""
    shapes = {"cells": [-1, 1, 1], "square": [1, 700, 700], "axes": [1, 2]}
    weights = {name: np.array(each) for name, each in shapes.items()}
    write_onnx(folder, text, config, table=np.arange(100, dtype=np.float32) * 2, **weights)


GRU_STEP = """
gru (int64[N] token, float[N, D] h) => (float[N, V] logits, float[N, D] next) {
    x = Gather(embedding, token)
    xs = Gemm<transB = 1>(x, weight_ih, bias_ih)
    hs = Gemm<transB = 1>(h, weight_hh, bias_hh)
    xr, xu, xc = Split<axis = 1, num_outputs = 3>(xs)
    hr, hu, hc = Split<axis = 1, num_outputs = 3>(hs)
    r_in = Add(xr, hr)  r = Sigmoid(r_in)
    u_in = Add(xu, hu)  u = Sigmoid(u_in)
    reset = Mul(r, hc)  c_in = Add(xc, reset)  c = Tanh(c_in)
    change = Sub(h, c)  kept = Mul(u, change)  next = Add(c, kept)
    logits = Gemm(next, out_weight, out_bias)
}"""


def write_gru(folder, **changes):
    case = np.load(DATA / "decoder" / "beam_gru.npz")
    names = ["embedding", "weight_ih", "weight_hh", "bias_ih", "bias_hh", "out_weight", "out_bias"]
    write_onnx(folder, GRU_STEP, **{name: case[name] for name in names})
    manifest = {
        "format_version": 1,
        "kind": "step_decoder",
        "token_input": "token",
        "logits_output": "logits",
        "states": [{"input": "h", "output": "next"}],
        "start_token": int(case["start_token"]),
        "end_token": int(case["end_token"]),
    }
    (folder / "1" / "model.json").write_text(json.dumps(manifest | changes))


def write_pipeline(folder, steps, inputs=("x",), outputs=("y",), parameters=(), **stored):
    (folder / "1").mkdir(parents=True)
    names = {"inputs": inputs, "outputs": outputs, "parameters": parameters}
    manifest = {"format_version": 1, "kind": "pipeline", **names, "steps": steps}
    (folder / "1" / "model.json").write_text(json.dumps(manifest))
    for name, array in stored.items():
        np.save(folder / "1" / f"{name}.npy", array)


def write_minilm(folder, config, file="model.onnx"):
    from huggingface_hub import hf_hub_download

    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(config)
    download = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")
    return shutil.copyfile(download, folder / "1" / "model.onnx")


def write_resnet18(folder, config):
    """timm's weights in the graph that PyTorch exports, since no ONNX file is published."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    lines = []

    def node(operator, *inputs):
        quoted = ", ".join(f'"{name}"' for name in inputs)
        lines.append(f"t{len(lines)} = {operator}({quoted})")
        return f"t{len(lines) - 1}"

    def layer(x, conv, norm, stride):
        pads = [weights[f"{conv}.weight"].shape[-1] // 2] * 4
        x = node(f"Conv<strides = {[stride] * 2}, pads = {pads}>", x, f"{conv}.weight")
        parts = "weight", "bias", "running_mean", "running_var"
        return node("BatchNormalization", x, *(f"{norm}.{part}" for part in parts))

    x = node("Relu", layer("x", "conv1", "bn1", 2))
    x = node("MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>", x)
    for block in (f"layer{stage}.{index}" for stage in "1234" for index in "01"):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        h = node("Relu", layer(x, f"{block}.conv1", f"{block}.bn1", stride))
        x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride > 1 else x
        x = node("Relu", node("Add", layer(h, f"{block}.conv2", f"{block}.bn2", 1), x))
    y = node(
        "Gemm<transB = 1>", node("Flatten", node("GlobalAveragePool", x)), "fc.weight", "fc.bias"
    )
    lines.append(f"y = Identity({y})")
    text = f"g (float[N, 3, 224, 224] x) => (float[N, 1000] y) {{ {' '.join(lines)} }}"
    write_onnx(folder, text, config, **weights)


def minilm_inputs(batch, tokens):
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, tokens))
    return {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }


def one_node_model(operator, dtypes, opset, **attributes):
    types = [onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)) for dtype in dtypes]
    inputs = [
        onnx.helper.make_tensor_value_info(f"x{i}", each, None) for i, each in enumerate(types)
    ]
    node = onnx.helper.make_node(operator, [each.name for each in inputs], ["y"], **attributes)
    graph = onnx.helper.make_graph(
        [node], operator, inputs, [onnx.helper.make_empty_tensor_value_info("y")]
    )
    model = onnx.helper.make_model(
        graph, opset_imports=[onnx.helper.make_opsetid("", opset)], ir_version=10
    )
    return model.SerializeToString()
