import io
import sys

import numpy as np
import psutil
import pytest
import soundfile
import tritonclient.http

import tensorserve
from tests.makers import decibels, npy, random_mel, triton_inputs
from tests.processes import ROOT, free_port, launched, wait_until

pytestmark = pytest.mark.extended


def test_two_replicas_answer_stream_and_survive_a_kill():
    port = free_port()
    command = [sys.executable, "-m", "tests.ray_cluster", str(port), "2"]
    with launched(command, port, "/v2/health/ready", cwd=ROOT) as server:

        def replicas():
            children = psutil.Process(server.process.pid).children(recursive=True)
            return [
                c
                for c in children
                if c.status() != "zombie" and "ServeReplica" in " ".join(c.cmdline())
            ]

        def pools_correctly():
            x = np.random.default_rng(0).standard_normal((2, 8, 64, 64), np.float32)
            with tritonclient.http.InferenceServerClient(server.address) as client:
                got = client.infer(
                    "avg_pool3d", triton_inputs({"x": x}), parameters={"kernel_size": 2}
                )
            return np.allclose(got.as_numpy("output"), tensorserve.avg_pool3d(x, 2), atol=1e-6)

        wait_until(lambda: len(replicas()) == 2)
        assert pools_correctly()
        mel = random_mel(200)
        streamed = server.post(
            "/v1/models/waveflow/synthesize?stream=true&seed=1",
            content=npy(mel),
            headers={"Content-Type": "application/x-npy"},
        )
        assert streamed.headers["transfer-encoding"] == "chunked"
        whole = tensorserve.WaveFlow.load().synthesize(mel, seed=1).clip(-1, 1)
        assert decibels(whole, soundfile.read(io.BytesIO(streamed.content))[0]) > 40

        victim = replicas()[0]
        victim.kill()
        victim.wait(30)
        # Requests that Ray has already routed to the dead replica may fail until it notices.
        wait_until(lambda: all(server.get("/v2/health/ready").is_success for _ in range(10)))
        assert all(pools_correctly() for _ in range(10))
        wait_until(lambda: len(replicas()) == 2)
