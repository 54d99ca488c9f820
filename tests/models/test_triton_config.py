"""config.pbtxt means what it means in Triton."""

import struct
import subprocess
import sys

import numpy as np
import pytest
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import ModelConfig

from tensorserve.kernels.errors import InvalidValueError, ModelError
from tensorserve.kernels.runtime import get_runtime
from tensorserve.models.onnx.session import OnnxSession
from tensorserve.models.repository.loading import load_versions
from tensorserve.models.repository.triton_config import read_config
from tests.makers import load_onnx, write_gru

NEGATE = "g (float[N, S] x) => (float[N, S] y, float[N, S] z) { y = Neg(x)  z = Abs(x) }"


def infer(model, **tensors):
    return model.default_operation.call(tensors, {})


def shapes(model):
    operation = model.default_operation
    return {spec.name: spec.shape for spec in (*operation.inputs, *operation.outputs)}


def test_the_library_does_not_import_tritons_schema():
    check = "import sys, tensorserve; sys.exit('tritonclient' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_a_valid_file_reads_as_protobuf_reads_it(tmp_path):
    text = """# max_batch_size: 99
        name: "m" "n" platform: 'onnxruntime_onnx'; max_batch_size : 16
        input [ { name: "max_batch_size: 3" data_type: TYPE_FP32 dims: [ -1, 2 ] }, < dims: 1 > ]
        output { reshape: { shape: [ ] } label_filename: "caf\\303\\251 é.txt" }
        parameters: { key: "a" value: { string_value: "}" } } dynamic_batching { }"""
    (tmp_path / "config.pbtxt").write_bytes(f"\ufeff{text}".replace("\n", "\r\n").encode())
    assert read_config(tmp_path) == text_format.Parse(text, ModelConfig())


def test_what_the_schema_lacks_is_named_and_the_rest_is_kept(tmp_path, caplog):
    (tmp_path / "config.pbtxt").write_text(
        """backend: onnxruntime  max_batch_size 2  max_batch_size: "4"  future { a: [1, {b: 2}] }
        input [ { name: "x" data_type: TYPE_FP8 dims: [ 3, ] colour: "red" } { name: "y" }, ]"""
    )
    wanted = 'backend: "onnxruntime" max_batch_size: 4 input [{name: "x" dims: 3}, {name: "y"}]'
    assert read_config(tmp_path, "m") == text_format.Parse(wanted, ModelConfig())
    assert "future, input.data_type: 'TYPE_FP8', input.colour" in caplog.text


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("input [ {", "ends too soon"),
        ('default_model_filename: "../x.onnx"', "not a path"),
        ("max_batch_size: many", "'many'"),
        ("n\0a\0m\0e\0", "UTF-8"),
    ],
)
def test_a_broken_file(tmp_path, config, cause):
    with pytest.raises(ModelError, match=cause):
        load_onnx(tmp_path, NEGATE, config)


@pytest.mark.parametrize(
    ("batch", "lead", "reshapes"),
    [
        (0, (), ("reshape { shape: [ 1, 3, 8, 8 ] }", "reshape { shape: [ 1, 3, 1, 1 ] }")),
        (1, (1,), ("", "reshape { shape: [ 3, 1, 1 ] }")),
    ],
)
def test_both_forms_of_the_densenet_example(tmp_path, caplog, batch, lead, reshapes):
    text = "g (float[1, 3, 8, 8] image) => (float[1, 3, 1, 1] y) { y = GlobalMaxPool(image) }"
    config = f"""platform: "onnxruntime_onnx" max_batch_size : {batch}
        input {{ name: "image" data_type: TYPE_FP32 format: FORMAT_NCHW dims: [ 3, 8, 8 ]
                 {reshapes[0]} }}
        output {{ name: "y" data_type: TYPE_FP32 dims: 3 {reshapes[1]} label_filename: "l.txt" }}"""
    (tmp_path / "l.txt").write_bytes("\ufeffRED\r\n\r\nBLEU CÉLESTE\r\n".encode())
    model = load_onnx(tmp_path, text, config)
    image = np.arange(192, dtype=np.float32).reshape(*lead, 3, 8, 8)
    np.testing.assert_array_equal(infer(model, image=image)["y"], image.max((-1, -2)), strict=True)
    assert shapes(model) == {"image": (*lead, 3, 8, 8), "y": (*lead, 3)}
    assert model.labels == {"y": ["RED", "", "BLEU CÉLESTE"]}
    given = text_format.Parse(config, ModelConfig())
    assert (model.config.input, model.config.output) == (given.input, given.output)
    assert not caplog.messages


def test_a_batch_of_scalars(tmp_path):
    entry = "data_type: TYPE_FP32 dims: [1] reshape { shape: [] }"
    config = f'max_batch_size: 4 input {{ name: "x" {entry} }} output {{ name: "y" {entry} }}'
    model = load_onnx(tmp_path, "g (float[N] x) => (float[N] y) { y = Neg(x) }", config)
    requests = [{"x": np.float32([[1], [2]])}, {"x": np.float32([[3]])}]
    together = model.default_operation.plan(requests[0], {}, get_runtime()).batchable.run_together
    assert [each["y"].tolist() for each in together(requests)] == [[[-1], [-2]], [[-3]]]
    with pytest.raises(InvalidValueError, match=r"shape \[-1, 1\]"):
        infer(model, x=np.float32([1, 2]))


def test_dims_narrow_the_graph_and_only_listed_outputs_are_given(tmp_path):
    config = """input { name: "x" dims: [2, -1, 2] reshape { shape: [4, -1] } }
        output { name: "z" dims: [4, -1] }"""
    model = load_onnx(tmp_path, NEGATE, config)
    results = infer(model, x=np.ones((2, 5, 2), np.float32))
    assert {name: array.shape for name, array in results.items()} == {"z": (4, 5)}
    with pytest.raises(InvalidValueError, match=r"shape \[2, -1, 2\]"):
        infer(model, x=np.ones((3, 5, 2), np.float32))


@pytest.mark.parametrize(
    ("config", "logged"),
    [
        ('name: "other"', "its folder's name"),
        ('input { name: "w" } output { name: "w" }', "has the input 'w'"),
        ('input { name: "x" data_type: TYPE_INT8 }', "TYPE_INT8, but the graph has TYPE_FP32"),
        ('input { name: "x" dims: [2, 4] }', "[2, 4], but the graph has [2, 3]"),
        ('input { name: "x" dims: [5] reshape { shape: [2, 3] } }', "reshaped to [2, 3]"),
        ('input { name: "x" optional: true }', "the graph needs it"),
        ('input { name: "x" is_shape_tensor: true }', "TensorRT"),
        ('input { name: "x" allow_ragged_batch: true }', "ragged"),
        ('batch_input { target_name: "n" source_input: "x" }', "batch_input"),
        ('output { name: "y" label_filename: "missing" }', "cannot read 'missing'"),
        ('output { name: "y" label_filename: "../config.pbtxt" }', "outside"),
        ("max_batch_size: 4", "fixes the shape of 'x' at [2, 3], so it is 0"),
        ("max_batch_size: -1", "negative"),
        ("model_transaction_policy { decoupled: true }", "no effect: model_transaction_policy"),
        ("optimization { graph { level: 1 } }", "no effect: optimization"),
    ],
)
def test_the_graph_and_the_folder_win(tmp_path, caplog, config, logged):
    text = "g (float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }"
    plain = load_onnx(tmp_path, text)
    model = load_onnx(tmp_path, text, config)
    assert model.config == plain.config and not model.labels
    assert infer(model, x=np.ones((2, 3), np.float32))["y"].sum() == -6
    assert logged in caplog.text


def test_the_effective_configuration(tmp_path):
    config = """max_batch_size: 8 instance_group [{ kind: KIND_CPU }, { count: 3 }]
        parameters { key: "note" value { string_value: "kept" } }
        dynamic_batching { preferred_batch_size: [16, 4] priority_levels: 2
                           max_queue_delay_microseconds: 50 }"""
    port = "data_type: TYPE_FP32 dims: -1"
    wanted = f"""name: "m" platform: "onnxruntime_onnx" backend: "onnxruntime" max_batch_size: 8
        version_policy {{ all {{}} }} default_model_filename: "model.onnx"
        input {{ name: "x" {port} }} output [{{ name: "y" {port} }}, {{ name: "z" {port} }}]
        instance_group [{{ count: 1 }}, {{ count: 3 }}]
        parameters {{ key: "note" value {{ string_value: "kept" }} }}
        dynamic_batching {{ preferred_batch_size: 4 priority_levels: 2 default_priority_level: 2
                            max_queue_delay_microseconds: 50 }}"""
    assert load_onnx(tmp_path, NEGATE, config).config == text_format.Parse(wanted, ModelConfig())


def test_other_kinds_have_a_configuration_too(tmp_path, caplog):
    write_gru(tmp_path)
    (tmp_path / "config.pbtxt").write_text("max_batch_size: 8 instance_group { count: 2 }")
    config = load_versions("gru", tmp_path, get_runtime()).served["1"].config
    assert (config.max_batch_size, config.instance_group[0].count) == (0, 2)
    assert [each.name for each in (*config.input, *config.output)] == [
        "h",
        "ids",
        "lengths",
        "scores",
    ]
    assert "no effect: max_batch_size" in caplog.text


@pytest.mark.parametrize(
    ("kind", "rank", "wanted"),
    [
        ("ELEMENT_COUNT", 1, [6]),
        ("ACCUMULATED_ELEMENT_COUNT", 1, [6]),
        ("ACCUMULATED_ELEMENT_COUNT_WITH_ZERO", 1, [0, 6]),
        ("MAX_ELEMENT_COUNT_AS_SHAPE", 1, [0] * 6),
        ("ITEM_SHAPE", 2, [[3], [3]]),
        ("ITEM_SHAPE_FLATTEN", 1, [3, 3]),
    ],
)
def test_a_ragged_batch(tmp_path, kind, rank, wanted):
    axes = ", ".join("AB"[:rank])
    text = (
        f"g (float[M] x, int32[{axes}] n) => (float[M] y, echo) {{ y = Neg(x) echo = Identity(n) }}"
    )
    config = f"""max_batch_size: 4 input {{ name: "x" dims: -1 allow_ragged_batch: true }}
        output [{{ name: "y" dims: -1 }}, {{ name: "echo" }}]
        batch_input {{ kind: BATCH_{kind} target_name: "n" source_input: "x" }}
        batch_output {{ target_name: "y" source_input: "x" }}"""
    results = infer(load_onnx(tmp_path, text, config), x=np.ones((2, 3), np.float32))
    assert (results["y"].tolist(), results["echo"].tolist()) == ([[-1] * 3] * 2, wanted)


def warm_up(count=0, batch_size=2, **inputs):
    entries = (f'inputs {{ key: "{name}" value {{ {each} }} }}' for name, each in inputs.items())
    sample = f'name: "first" batch_size: {batch_size} count: {count} {" ".join(entries)}'
    return f"model_warmup {{ {sample} }}"


def test_warm_up_samples_are_run(tmp_path, monkeypatch):
    runs, run = [], OnnxSession.run
    monkeypatch.setattr(OnnxSession, "run", lambda *given: runs.append(given[1]) or run(*given))
    (tmp_path / "warmup").mkdir()
    (tmp_path / "warmup" / "numbers").write_bytes(np.int64([3, 4]).tobytes())
    (tmp_path / "warmup" / "text").write_bytes(struct.pack("<I3sI", 3, "né".encode(), 0))
    text = (
        "g (float[N, 2] a, float[N, 2] b, int64[N, 2] c, string[N, 2] d) => (y) { y = NonZero(b) }"
    )
    config = warm_up(
        count=3,
        a="data_type: TYPE_FP32 dims: 2 zero_data: true",
        b="data_type: TYPE_FP32 dims: 2 random_data: true",
        c='data_type: TYPE_INT64 dims: 2 input_data_file: "numbers"',
        d='data_type: TYPE_STRING dims: 2 input_data_file: "text"',
    )
    load_onnx(tmp_path, text, f"max_batch_size: 2 {config}")
    assert len(runs) == 3 and len(np.unique(runs[0]["b"])) == 2
    assert [runs[0][name].tolist() for name in "acd"] == [
        [[0, 0]] * 2,
        [[3, 4]] * 2,
        [["né", ""]] * 2,
    ]


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        ('dims: 1 input_data_file: "far"', "out of data bounds"),
        ('dims: 2 input_data_file: "far"', "does not hold 2 int64"),
        ('dims: 1 input_data_file: "../config.pbtxt"', "outside"),
        ("dims: -1 zero_data: true", "dims without -1"),
        ("dims: [1, 1] zero_data: true", "must have the shape"),
        ("dims: 1000000000000 zero_data: true", "larger than"),
    ],
)
def test_a_failed_warm_up_fails_the_version(tmp_path, sample, cause):
    (tmp_path / "warmup").mkdir()
    (tmp_path / "warmup" / "far").write_bytes(np.int64([9]).tobytes())
    config = warm_up(batch_size=1, i=f"data_type: TYPE_INT64 {sample}")
    with pytest.raises(ModelError, match=f"version 1: the warm-up 'first' failed: .*{cause}"):
        load_onnx(tmp_path, "g (int64[N] i) => (y) { y = Gather(t, i) }", config, t=np.ones(2))
