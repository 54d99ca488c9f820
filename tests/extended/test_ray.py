import io
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import soundfile
import tritonclient.http

import tensorserve
from tests.makers import decibels, npy, random_mel, triton_inputs, write_scaler
from tests.processes import ROOT, free_port, launched, wait_until

pytestmark = pytest.mark.extended

RAYS_OWN_PATIENCE = 20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    write_scaler((repository := tmp_path_factory.mktemp("repository")) / "scale", 2)
    settings = {
        "TENSORSERVE_MODEL_REPOSITORY": str(repository),
        "TENSORSERVE_MODEL_CONTROL": "true",
        "TENSORSERVE_DRAIN_TIMEOUT": "90",
        "TENSORSERVE_TRANSFER_TIMEOUT": "90",
    }
    port = free_port()
    command = [sys.executable, "-m", "tests.ray_cluster", str(port), "2"]
    with launched(command, port, "/v2/health/ready", settings, cwd=ROOT) as running:
        wait_until(lambda: len(replicas(running)) == 2)
        yield running


def replicas(server):
    children = psutil.Process(server.process.pid).children(recursive=True)
    return [
        c for c in children if c.status() != "zombie" and "ServeReplica" in " ".join(c.cmdline())
    ]


def pools_correctly(server):
    x = np.random.default_rng(0).standard_normal((2, 8, 64, 64), np.float32)
    with tritonclient.http.InferenceServerClient(server.address) as client:
        got = client.infer("avg_pool3d", triton_inputs({"x": x}), parameters={"kernel_size": 2})
    return np.allclose(got.as_numpy("output"), tensorserve.avg_pool3d(x, 2), atol=1e-6)


def test_operations_models_and_streams(server):
    assert pools_correctly(server)
    assert server.post("/v1/models/scale/infer", json={"x": [[1, 2]]}).json()["y"]["data"] == [
        [2, 4]
    ]
    assert "several replicas" in server.post("/v2/repository/models/scale/unload").text
    assert "tensorserve_requests_in_flight" in server.get("/metrics").text
    mel = random_mel(200)
    streamed = server.post(
        "/v1/models/waveflow/synthesize?stream=true&seed=1",
        content=npy(mel),
        headers={"Content-Type": "application/x-npy"},
    )
    assert streamed.headers["transfer-encoding"] == "chunked"
    whole = tensorserve.WaveFlow.load().synthesize(mel, seed=1).clip(-1, 1)
    assert decibels(whole, soundfile.read(io.BytesIO(streamed.content))[0]) > 40


def test_a_killed_replica_is_replaced(server):
    victim = replicas(server)[0]
    victim.kill()
    victim.wait(30)
    # Requests that Ray has already routed to the dead replica may fail until it notices.
    wait_until(lambda: all(server.get("/v2/health/ready").is_success for _ in range(10)))
    assert all(pools_correctly(server) for _ in range(10))
    wait_until(lambda: len(replicas(server)) == 2)


def test_scaling_down_lets_long_requests_finish(server):
    """A slow upload is as long a request as a job is, and costs nothing."""

    def slow_body():
        yield b'{"x": '
        time.sleep(RAYS_OWN_PATIENCE + 15)
        yield b"[[1, 2]]}"

    def in_flight():
        return server.metric("tensorserve_requests_in_flight")

    before = replicas(server)
    with ThreadPoolExecutor(64) as pool:
        answers = []
        # Ray chooses the replica, for a scrape too, so go on until none is seen to be idle.
        while not all(in_flight() for _ in range(10)):
            answers.append(pool.submit(server.post, "/v1/models/scale/infer", content=slow_body()))
            time.sleep(0.2)
        server.process.send_signal(signal.SIGHUP)
    assert [each.result().json()["y"]["data"] for each in answers] == [[[2, 4]]] * len(answers)
    wait_until(lambda: len(set(before) & set(replicas(server))) < 2)
