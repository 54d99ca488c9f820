import subprocess

import numpy as np
import pytest
import tritonclient.http

from tests import makers
from tests.processes import TENSORSERVE, running_server


@pytest.fixture(scope="session")
def repository(tmp_path_factory, device):
    root = tmp_path_factory.mktemp("repository")
    source = makers.DATA / "waveflow" / "g8_c8"
    subprocess.run([*TENSORSERVE, "import-waveflow", source, root / "golden"], check=True)
    makers.write_gru(root / "gru")
    for version in (2, 10):
        makers.write_scaler(root / "scale", version, version)
    makers.write_onnx(
        root / "join", "g (string[N] a, string[N] b) => (string[N] c) { c = StringConcat(a, b) }"
    )
    # Slow enough for requests to meet in the queue, and fails on an index beyond the table.
    makers.write_onnx(
        root / "lookup",
        """g (int64[N] index) => (float[N] value) {
            row = Gather(table, index)  wide = Expand(one, square)  product = MatMul(wide, wide)
            noise = RandomUniformLike(product)  more = MatMul(noise, noise)
            least = ReduceMin<keepdims = 0>(more)  sign = Sign(least)  value = Mul(row, sign) }""",
        "max_batch_size: 8 dynamic_batching { preferred_batch_size: [4] }\n"
        "instance_group [{ count: 2 }]",
        table=np.arange(100, dtype=np.float32) * 2,
        one=np.ones(1, np.float32),
        square=np.array([900, 900]),
    )
    (root / "engine" / "1").mkdir(parents=True)
    (root / "engine" / "config.pbtxt").write_text('platform: "tensorrt_plan"')
    return root


@pytest.fixture(scope="session")
def server(repository):
    with running_server(model_repository=repository) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.fixture
def triton(server):
    with tritonclient.http.InferenceServerClient(server.address) as client:
        yield client
