import subprocess

import pytest
import tritonclient.http

from tests import makers
from tests.processes import TENSORSERVE, free_port, running_server
from tests.text_makers import write_decoder


@pytest.fixture(scope="session")
def repository(tmp_path_factory, device):
    root = tmp_path_factory.mktemp("repository")
    source = makers.DATA / "waveflow" / "g8_c8"
    subprocess.run([*TENSORSERVE, "import-waveflow", source, root / "golden"], check=True)
    makers.write_gru(root / "gru")
    write_decoder(root / "distilgpt2")
    for version in (2, 10):
        makers.write_scaler(root / "scale", version, version)
    makers.write_onnx(
        root / "join", "g (string[N] a, string[N] b) => (string[N] c) { c = StringConcat(a, b) }"
    )
    makers.write_onnx(root / "square", "g (float[N] x) => (float[N] y) { y = Mul(x, x) }")
    makers.write_lookup(root / "lookup", "max_batch_size: 8")
    makers.write_onnx(
        root / "fruit",
        "g (float[N, 4] x) => (float[N, 4] scores) { scores = Identity(x) }",
        'max_batch_size: 4 output { name: "scores" label_filename: "labels.txt" }',
    )
    (root / "fruit" / "labels.txt").write_text("plum\npickle\napple\n")
    (root / "engine" / "1").mkdir(parents=True)
    (root / "engine" / "config.pbtxt").write_text('platform: "tensorrt_plan"')
    return root


@pytest.fixture(scope="session")
def server(repository):
    with running_server(model_repository=repository, grpc_port=free_port()) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture
def triton(server):
    with tritonclient.http.InferenceServerClient(server.address) as client:
        yield client
