"""Clients that are not Python's own: perf_analyzer, Java's, and KServe's over gRPC."""

import os
import re
import subprocess

import pytest

from tests.makers import write_scaler
from tests.processes import environment, free_port, running_server

pytestmark = pytest.mark.extended

JAVA_CLIENT = """
import java.net.URI;
import java.net.http.*;

public class Client {
    public static void main(String[] arguments) throws Exception {
        var client = HttpClient.newHttpClient();
        var body = HttpRequest.BodyPublishers.ofString(arguments[1]);
        for (int i = 0; i < 2; i++) {
            var request = HttpRequest.newBuilder(URI.create(arguments[0])).POST(body).build();
            System.out.println(client.send(request, HttpResponse.BodyHandlers.ofString()).body());
        }
    }
}
"""
KSERVE_CLIENT = """
import asyncio, sys
import numpy as np
from kserve import InferenceGRPCClient, InferInput, InferRequest

async def main(address):
    limits = [("grpc.max_send_message_length", -1), ("grpc.max_receive_message_length", -1)]
    client = InferenceGRPCClient(address, channel_args=limits)
    assert await client.is_server_live() and await client.is_server_ready()
    assert await client.is_model_ready("plain")
    for rows in (1, 600_000):
        x = np.arange(2 * rows, dtype=np.float32).reshape(rows, 2)
        for raw in (True, False):
            tensor = InferInput("x", [rows, 2], "FP32")
            tensor.set_data_from_numpy(x, binary_data=raw)
            response = await client.infer(InferRequest("plain", [tensor]))
            print(np.array_equal(response.outputs[0].as_numpy(), 2 * x))

asyncio.run(main(sys.argv[1]))
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    write_scaler(root / "plain", 2)
    write_scaler(root / "batched", 2, config="max_batch_size: 8")
    with running_server(model_repository=root, grpc_port=free_port(), workers=2) as running:
        yield running
        assert "Traceback" not in running.log


@pytest.mark.parametrize("options", [["http"], ["grpc"], ["grpc", "--streaming"]], ids=" ".join)
def test_perf_analyzer(server, options):
    # Later releases of it need a newer C library than Debian 12 has.
    python = environment(
        "perf_analyzer", "--no-deps", "tritonclient==2.41.0", "nvidia-cuda-runtime-cu12"
    )
    [libraries] = python.parent.parent.glob("lib/*/site-packages/nvidia/cuda_runtime/lib")
    address = server.address if options == ["http"] else server.grpc_address
    command = [
        python.with_name("perf_analyzer"),
        "-m",
        "batched",
        "-b",
        "2",
        "-u",
        address,
        "-i",
        *options,
    ]
    limits = ["--concurrency-range", "4", "-p", "500", "-s", "999", "-r", "4"]
    variables = os.environ | {"LD_LIBRARY_PATH": str(libraries)}
    result = subprocess.run(
        [*command, *limits], capture_output=True, text=True, env=variables, timeout=120
    )
    assert result.returncode == 0, result.stdout + result.stderr
    rows, runs, requests = (
        int(re.search(rf"{name} count: (\d+)", result.stdout)[1])
        for name in ("Inference", "Execution", "Successful request")
    )
    assert 0 < runs <= requests + 4 and rows == 2 * requests


def test_javas_default_client(server, tmp_path):
    (tmp_path / "Client.java").write_text(JAVA_CLIENT)
    command = [
        "java",
        tmp_path / "Client.java",
        f"{server.url}/v1/models/plain/infer",
        '{"x": [[1, 2]]}',
    ]
    assert subprocess.check_output(command, text=True).count('"data":[[2.0,4.0]]') == 2


def test_kserves_grpc_client_with_raw_and_typed_contents(server):
    python = environment("kserve", "kserve", "onnxruntime")
    printed = subprocess.check_output([python, "-c", KSERVE_CLIENT, server.grpc_address], text=True)
    assert printed.split()[-4:] == ["True"] * 4
