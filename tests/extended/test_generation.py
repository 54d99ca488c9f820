"""Optimum's own exports, beside Transformers' `generate`."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tensorserve import TextModel
from tests.processes import running_server
from tests.text_exports import export

pytestmark = pytest.mark.extended
DECODERS = ["gpt2", "gpt_neox", "gpt_bigcode", "llama", "mistral", "qwen3", "opt", "bloom"]
NAMES = ["distilgpt2", "t5-small", *DECODERS, "bart", "marian"]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    export(root := tmp_path_factory.mktemp("exports"), *NAMES)
    yield root
    shutil.rmtree(root)


@pytest.fixture(scope="module")
def server(repository):
    with running_server(model_repository=repository) as running:
        assert "alone" not in running.log and "cannot generate" not in running.log
        yield running


def expected(folder):
    return json.loads((folder / "expected.json").read_text())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("clients", [1, 16])
def test_tokens_and_text_are_those_of_transformers(repository, server, name, clients):
    def ask(case):
        request = case["request"] | {"stream": clients > 1}
        reply = server.post(f"/v1/models/{name}/generate", json=request).raise_for_status()
        events = reply.text.rstrip("\n").split("\n\n")
        pieces = [json.loads(event.removeprefix("data: ")) for event in events]
        ids = [token for piece in pieces for token in piece["ids"]["data"]]
        return case | {"ids": ids, "text": "".join(piece["text"] for piece in pieces)}

    cases = expected(repository / name)
    with ThreadPoolExecutor(clients) as pool:
        assert list(pool.map(ask, cases)) == cases


@pytest.mark.parametrize("name", ["t5-small", "bart"])
def test_the_merged_decoder_alone_gives_the_same(repository, tmp_path, name):
    for file in (repository / name / "1").iterdir():
        if file.name not in ("decoder_model.onnx", "decoder_with_past_model.onnx"):
            (tmp_path / file.name).symlink_to(file)
    model, cases = TextModel.load(tmp_path), expected(repository / name)
    with ThreadPoolExecutor(16) as pool:
        made = pool.map(lambda case: model.generate(**case["request"]).ids.tolist(), cases)
    assert list(made) == [case["ids"] for case in cases]
