import json

import numpy as np
import pytest

from tensorserve.kernels.errors import InvalidValueError, LimitError, ModelError
from tensorserve.kernels.runtime import Runtime, RuntimeConfig, get_runtime
from tensorserve.models.repository.loading import load_versions
from tests.makers import write_scaler

WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "a", "b", "c"]
VOCABULARY = {word: number for number, word in enumerate(WORDS)}
PADDING = {
    "strategy": {"Fixed": 128},
    "direction": "Right",
    "pad_id": 3,
    "pad_type_id": 0,
    "pad_token": "[PAD]",
}


def write(folder, padding=None, encoding="utf-8"):
    # As Transformers saves them.
    saved = {
        "version": "1.0",
        "truncation": {"max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "padding": padding and {**PADDING, **padding},
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {"type": "BertProcessing", "sep": ["[SEP]", 2], "cls": ["[CLS]", 1]},
        "model": {"type": "WordLevel", "vocab": VOCABULARY, "unk_token": "[UNK]"},
    }
    (folder / "1").mkdir(exist_ok=True)
    (folder / "1" / "tokenizer.json").write_text(json.dumps(saved), encoding)


def load(folder):
    return load_versions("words", folder, get_runtime()).served["1"]


def tokenize(folder, texts, runtime=None, **parameters):
    tensors = {"text": np.array(texts, object)}
    results = load(folder).default_operation.call(tensors, parameters, runtime)
    return {name: array.tolist() for name, array in results.items()}


@pytest.mark.parametrize("padding", [None, PADDING])
def test_texts_are_whole_and_padded_to_the_longest(tmp_path, padding):
    write(tmp_path, padding, "utf-8-sig")
    assert tokenize(tmp_path, ["a b c é", ""]) == {
        "input_ids": [[1, 4, 5, 6, 0, 2], [1, 2, 3, 3, 3, 3]],
        "attention_mask": [[1] * 6, [1, 1, 0, 0, 0, 0]],
        "token_type_ids": [[0] * 6] * 2,
    }


def test_max_length_keeps_the_special_tokens_and_padding_its_side(tmp_path):
    write(tmp_path, {"direction": "Left"})
    ids = tokenize(tmp_path, [["a b c"], ["c"]], max_length=4)["input_ids"]
    assert ids == [[1, 4, 5, 2], [3, 1, 6, 2]]
    assert tokenize(tmp_path, [])["input_ids"] == []


@pytest.mark.parametrize(
    ("texts", "cause"), [([1], "strings"), ([["a", "b"]], "N strings"), (["\ud800"], "surrogate")]
)
def test_what_is_not_text_is_refused(tmp_path, texts, cause):
    write(tmp_path)
    with pytest.raises(InvalidValueError, match=cause):
        tokenize(tmp_path, texts)


def test_padding_counts_against_the_limit(tmp_path):
    write(tmp_path)
    runtime = Runtime(RuntimeConfig(device="cpu", max_result_bytes=10**6))
    with pytest.raises(LimitError, match="MAX_RESULT_BYTES"):
        tokenize(tmp_path, ["a " * 500] + [""] * 500, runtime)


def test_a_tokenizer_beside_a_network_is_not_the_model(tmp_path):
    write_scaler(tmp_path, 2)
    write(tmp_path)
    assert load(tmp_path).platform == "onnxruntime_onnx"
    (tmp_path / "1" / "model.onnx").rename(tmp_path / "1" / "model.pt")
    with pytest.raises(ModelError, match="PyTorch"):
        load(tmp_path)


def test_a_broken_file_is_named(tmp_path):
    write(tmp_path)
    (tmp_path / "1" / "tokenizer.json").write_text("{")
    with pytest.raises(ModelError, match=r"tokenizer\.json is not a tokenizer"):
        load(tmp_path)
