import shutil

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import psutil
import pytest
from onnx import helper, numpy_helper

from tensorserve import WaveFlow
from tensorserve.kernels.runtime import GraphError, get_runtime
from tensorserve.models.waveflow.model import BUNDLED_VOICE
from tests.makers import random_mel, write_onnx

SIZE = 2**14
WEIGHT = np.arange(SIZE, dtype=np.float32)
FEEDS = {"x": np.zeros(SIZE, np.float32), "flag": np.array(True)}
EVERYWHERE = """<ir_version: 10, opset_import: ["": 20, "local": 1]>
g (float[N] x, bool flag) => (float[N] y) {
    constant = Constant<value = float {0}>()
    branch = If(flag)<then_branch = a () => (float[N] t) { t = Add(x, inner) },
                      else_branch = b () => (float[N] e) { e = Neg(x) }>
    called = local.f(x)
    flat = Reshape(weight, shape)
    y = Sum(flat, constant, branch, called)
}
<domain: "local", opset_import: ["": 20]>
f (x) => (y) { constant = Constant<value = float {0}>()  y = Add(x, constant) }"""


@pytest.fixture
def path(tmp_path):
    """A model with external data in the graph, an attribute, a subgraph and a function."""
    model = onnx.parser.parse_model(EVERYWHERE)
    graph = model.graph
    graph.initializer.append(numpy_helper.from_array(WEIGHT.reshape(2, -1), "weight"))
    graph.initializer.append(numpy_helper.from_array(np.array([-1]), "shape"))
    graph.node[1].attribute[0].g.initializer.append(numpy_helper.from_array(WEIGHT, "inner"))
    for node in graph.node[0], model.functions[0].node[0]:
        node.attribute[0].t.CopyFrom(numpy_helper.from_array(WEIGHT))
    (path := tmp_path / "1" / "model.onnx").parent.mkdir()
    options = {"location": "data", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, path, save_as_external_data=True, **options)
    assert path.stat().st_size < 2000
    return path


def spoil(folder):
    """Overwrite every file in place, and then cut it short."""
    for size in None, 0:
        for file in folder.iterdir():
            with file.open("r+b") as open_file:
                open_file.write(bytes(file.stat().st_size))
                open_file.truncate(size)
        yield


@pytest.mark.parametrize("source", ["file", "graph", "ort"])
def test_a_loaded_model_needs_no_file(path, source):
    graph = onnx.load(path, load_external_data=False) if source == "graph" else None
    if source == "ort":
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        whole, path = onnx.load(path).SerializeToString(), path.with_suffix(".ort")
        options.optimized_model_filepath = str(path)
        ort.InferenceSession(whole, options, ["CPUExecutionProvider"])
    session = get_runtime().load_model(path, graph)
    for _ in spoil(path.parent):
        np.testing.assert_array_equal(session.run(FEEDS)["y"], 4 * WEIGHT)


def test_a_loaded_voice_needs_no_file(tmp_path):
    folder = shutil.copytree(BUNDLED_VOICE / "1", tmp_path / "1")
    voice, mel = WaveFlow.load(folder), random_mel(2)
    audio = voice.synthesize(mel, seed=0)
    for _ in spoil(folder):
        np.testing.assert_array_equal(voice.synthesize(mel, seed=0), audio)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data.write_bytes(data.read_bytes()[:-1]), "'data' is cut short"),
        (lambda data: data.unlink(), "'data' is missing"),
        (lambda data: data.symlink_to(data.rename(data.parents[1] / "other")), "outside"),
        (lambda data: data.with_name("model.onnx").write_bytes(b"\x0a\xff"), "not an ONNX model"),
    ],
)
def test_unusable_files_are_named(path, change, cause):
    change(path.with_name("data"))
    with pytest.raises(GraphError, match=cause):
        get_runtime().load_model(path)


def test_a_download_caches_links_are_followed(path):
    (blobs := path.parents[1] / "blobs").mkdir()
    for number, file in enumerate(list(path.parent.iterdir())):
        file.symlink_to(file.rename(blobs / str(number)))
    np.testing.assert_array_equal(get_runtime().load_model(path).run(FEEDS)["y"], 4 * WEIGHT)


def test_packed_weights_need_no_stated_length(tmp_path):
    text = "g (float s) => (float[5] y) { y = DequantizeLinear(w, s) }"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    weight = model.graph.initializer.add(name="w", dims=[5], data_type=onnx.TensorProto.UINT4)
    weight.data_location = onnx.TensorProto.EXTERNAL
    helper.set_metadata_props(model, {"made": "here"})
    weight.external_data.add(key="location", value="data")
    (tmp_path / "data").write_bytes(bytes([0x21, 0x43, 0x05]))
    session = get_runtime().host.load_model(tmp_path / "model.onnx", model)
    assert session.run({"s": np.array(1, "f")})["y"].tolist() == [1, 2, 3, 4, 5]
    assert session.metadata == {"made": "here"}


def test_bfloat16_and_omitted_inputs(tmp_path):
    text = """g (bfloat16[N] x, optional(float[1]) extra) => (bfloat16[M] y, bool given) {
        y = Concat<axis = 0>(x, x)  given = OptionalHasElement(extra) }"""
    write_onnx(tmp_path, text)
    session = get_runtime().host.load_model(tmp_path / "1/model.onnx")
    x = np.array([1.5, 0, -3e38], ml_dtypes.bfloat16)[::2]
    results = session.run({"x": x})
    assert (results["y"].dtype, results["y"].tolist()) == (x.dtype, x.tolist() * 2)
    assert not results["given"]
    assert session.run({"x": x, "extra": np.ones(1, "f")})["given"]


def test_trimming_gives_a_models_working_memory_back(tmp_path):
    text = """g (int64[1] size) => (float[1] y) {
        large = Expand(weight, size)  other = Neg(large)  y = ReduceMax(other) }"""
    runtime = get_runtime().host
    write_onnx(tmp_path, text, weight=np.ones(1, "f"))
    session = runtime.load_model(tmp_path / "1/model.onnx")
    runtime.trim()
    before = psutil.Process().memory_info().rss
    session.run({"size": np.array([2**25])})
    assert psutil.Process().memory_info().rss > before + 2**26
    # A model that is loaded meanwhile must not settle in that memory.
    write_onnx(tmp_path, "g (float[N] x) => (float[N] y) { y = Add(x, w) }", version=2, w=WEIGHT)
    later = runtime.load_model(tmp_path / "2/model.onnx")
    runtime.trim()
    assert psutil.Process().memory_info().rss < before + 2**24
    np.testing.assert_array_equal(later.run({"x": WEIGHT})["y"], 2 * WEIGHT)
