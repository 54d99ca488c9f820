import threading
from contextvars import copy_context

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from tensorserve.kernels.cancellation import Cancellation, current_cancellation
from tensorserve.kernels.errors import CancelledError, ModelError
from tensorserve.kernels.operations import OPERATIONS
from tensorserve.kernels.runtime import get_runtime
from tensorserve.models.repository import loading
from tensorserve.models.repository.kind import Kind, Loaded
from tensorserve.models.repository.kinds import documented_tasks
from tensorserve.models.repository.loading import load_versions, selected_versions
from tensorserve.models.repository.served import built_in
from tests.makers import write_gru, write_onnx, write_scaler


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"token_input": "tok"}, r"'tok'.*'token'"),
        ({"logits_output": "scores"}, r"'scores'.*'logits'"),
        ({"end_token": 12}, "vocabulary of 12"),
        ({"kind": "other"}, "kind"),
    ],
)
def test_a_step_model_must_match_its_manifest(tmp_path, changes, cause):
    write_gru(tmp_path, **changes)
    with pytest.raises(ModelError, match=cause):
        load_versions("gru", tmp_path, get_runtime())


@pytest.mark.parametrize("location", ["weights", "../../weights", "{root}/weights", "link"])
def test_external_data_stays_in_its_folder(tmp_path, location):
    write_scaler(tmp_path / "model", [3, 3])
    version = tmp_path / "model" / "1"
    for folder in (tmp_path, version):
        (folder / "weights").write_bytes(np.float32([5, 5]).tobytes())
    (version / "link").symlink_to(tmp_path / "weights")
    model = onnx.load(version / "model.onnx")
    onnx.external_data_helper.set_external_data(
        model.graph.initializer[0], location.format(root=tmp_path)
    )
    model.graph.initializer[0].ClearField("raw_data")
    (version / "model.onnx").write_bytes(model.SerializeToString())
    if location == "weights":
        operation = (
            load_versions("m", version.parent, get_runtime()).served["1"].operations["infer"]
        )
        assert operation.call({"x": np.ones((1, 2), np.float32)}, {})["y"].tolist() == [[5, 5]]
    else:
        with pytest.raises(ModelError, match=r"(?i)external data"):
            load_versions("m", version.parent, get_runtime())


@pytest.mark.parametrize(
    ("policy", "served", "missing"),
    [
        ("", ["1", "2", "10"], []),
        ("all {}", ["1", "2", "10"], []),
        ("latest { num_versions: 2 }", ["2", "10"], []),
        ("latest {}", ["10"], []),
        ("specific { versions: [1] }", ["1"], []),
        ("specific { versions: [10, 3, 2] }", ["2", "10"], ["3"]),
    ],
)
def test_version_policies(tmp_path, policy, served, missing):
    for version in (1, 2, 10):
        write_scaler(tmp_path, version, version, f"version_policy {{ {policy} }}")
    versions = load_versions("m", tmp_path, get_runtime())
    assert list(versions.served) == list(selected_versions(tmp_path)) == served
    assert list(versions.failed) == missing
    for number, model in versions.served.items():
        results = model.default_operation.call({"x": np.ones((1, 2), np.float32)}, {})
        assert results["y"][0, 0] == int(number)


def test_a_policy_that_selects_nothing_serves_nothing(tmp_path):
    write_scaler(tmp_path, 2, config="version_policy { specific { versions: 7 } }")
    with pytest.raises(ModelError, match=r"selects \[7\], but the versions are \[1\]"):
        load_versions("m", tmp_path, get_runtime())


def test_a_broken_version_leaves_the_others(tmp_path):
    for version in (1, 2, 3, 4):
        write_scaler(tmp_path, version, version)
    (tmp_path / "2" / "model.onnx").write_bytes(b"half a file")
    (tmp_path / "3" / "model.onnx").unlink()
    (tmp_path / "4" / "model.json").write_text('{"format_version": 1, "kind": []}')
    served, failed = load_versions("m", tmp_path, get_runtime())
    assert list(served) == ["1"]
    assert failed["2"].startswith("version 2: cannot load model.onnx")
    assert failed["3"] == "version 3: it has no model.onnx"
    assert failed["4"].startswith("version 4: model.json has the kind []")


def test_a_load_can_be_cancelled_in_a_warm_up_that_never_ends(tmp_path):
    text = """g (float[1] x) => (y) { y = Loop<body = b (int64 i, bool go, float[1] h)
        => (bool on, float[1] next) { on = Identity(go)  next = Neg(h) }>(, yes, x) }"""
    write_onnx(tmp_path, text, yes=np.array(True))
    context, cancellation = copy_context(), Cancellation()
    context.run(current_cancellation.set, cancellation)
    threading.Timer(0.2, cancellation.cancel).start()
    with pytest.raises(CancelledError):
        context.run(load_versions, "m", tmp_path, get_runtime())


def test_a_new_kind_is_one_line(tmp_path, monkeypatch):
    [task, *_] = OPERATIONS
    kind = Kind(
        "words",
        lambda source, runtime: Loaded({task.name: task}),
        recognises=lambda source: (source.version / "words.txt").exists(),
    )
    monkeypatch.setattr(loading, "KINDS", (kind, *loading.KINDS))
    write_scaler(tmp_path, 2)
    (tmp_path / "1" / "words.txt").touch()
    model = load_versions("m", tmp_path, get_runtime()).served["1"]
    assert (model.platform, model.config.input) == ("words", built_in(task).config.input)
    assert [each.name for _, each in documented_tasks()][:4] == [
        "synthesize",
        "encode",
        "mel",
        "decode",
    ]


def test_onnx_runtimes_own_format(tmp_path, caplog):
    write_scaler(tmp_path, 2, config='default_model_filename: "model.ort" max_batch_size: 4')
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "1" / "model.ort")
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    ort.InferenceSession(tmp_path / "1" / "model.onnx", options, ["CPUExecutionProvider"])
    operation = load_versions("m", tmp_path, get_runtime()).served["1"].default_operation
    assert operation.call({"x": np.ones((1, 2), np.float32)}, {})["y"].tolist() == [[2, 2]]
    assert "cannot be screened" in caplog.text


def test_a_folder_for_another_back_end(tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / "model.py").touch()
    for config, back_end in ("", "Python"), ("sequence_batching {}", "sequence batching"):
        (tmp_path / "config.pbtxt").write_text(config)
        with pytest.raises(loading.ForeignModelError, match=back_end):
            load_versions("m", tmp_path, get_runtime())
