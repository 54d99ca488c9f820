import numpy as np
import onnx
import pytest

from tensorserve.kernels.errors import ModelError
from tensorserve.kernels.runtime import get_runtime
from tensorserve.models.repository.catalog import Repository
from tensorserve.models.repository.loading import load_versions
from tensorserve.models.repository.triton_config import read_config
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


def test_tritons_config_as_people_write_it(tmp_path):
    text = """\ufeff# max_batch_size: 99
        name: "m" platform: 'onnxruntime_onnx'; max_batch_size : 16
        input [ { name: "max_batch_size: 3" data_type: TYPE_FP32 dims: [ -1, 2 ] }, { dims: 1 } ]
        parameters: { key: "a" value: { string_value: "}" } } dynamic_batching { }"""
    (tmp_path / "config.pbtxt").write_bytes(text.replace("\n", "\r\n").encode())
    assert read_config(tmp_path).max_batch_size == 16
    for broken in ("input [ {", 'default_model_filename: "../x.onnx"', "max_batch_size: many"):
        (tmp_path / "config.pbtxt").write_text(broken)
        with pytest.raises(ModelError):
            read_config(tmp_path)


def test_a_fixed_first_axis_cannot_be_a_batch(tmp_path):
    write_onnx(tmp_path, "g (float[2] x) => (float[2] y) { y = Neg(x) }", "max_batch_size: 4")
    with pytest.raises(ModelError, match="fixed at 2"):
        load_versions("m", tmp_path, get_runtime())


def test_the_voice_can_be_replaced_and_the_operations_cannot(tmp_path):
    for name in ("waveflow", "einsum"):
        write_scaler(tmp_path / name, 2)
    (tmp_path / "script" / "1").mkdir(parents=True)
    (tmp_path / "script" / "1" / "model.py").touch()
    repository = Repository(tmp_path)
    repository.load_all()
    assert [repository.get(name).platform for name in ("waveflow", "einsum")] == [
        "onnxruntime_onnx",
        "tensorserve",
    ]
    assert repository.healthy
    assert "Python" in repository.index()["script"].reason
