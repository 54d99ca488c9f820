"""The GPU code with no GPU: CUDA's provider run dry, and WebGPU on a software adapter."""

import os
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.devices import cuda_stand_in, software_adapter
from tests.makers import (
    binary_request,
    minilm_inputs,
    random_mel,
    write_gru,
    write_minilm,
    write_onnx,
    write_scaler,
)
from tests.processes import ROOT, TENSORSERVE, free_port, running_server, wait_until

pytestmark = pytest.mark.extended


def set_variables(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


@pytest.fixture
def dry_cuda(monkeypatch):
    """For the processes that a test starts. Gives a function that sets up the stand-in."""
    set_variables(monkeypatch, cuda_stand_in.environment())
    return lambda **settings: set_variables(
        monkeypatch, {f"STAND_IN_{name.upper()}": value for name, value in settings.items()}
    )


@pytest.fixture
def webgpu(monkeypatch):
    set_variables(monkeypatch, software_adapter.ENVIRONMENT)


def run_tests(device, *paths):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--device", device, *paths]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stdout + result.stderr


def refusal(device):
    command = [*TENSORSERVE, "serve", "--device", device, "--port", str(free_port())]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    return result.stderr


def pool(server, megabytes):
    request = binary_request({"x": np.zeros((megabytes, 64, 64, 64), "f")}, kernel_size=2)
    return server.post("/v2/models/avg_pool3d/infer", **request)


def test_what_cuda_is_asked_to_do(dry_cuda):
    run_tests("cuda", "tests/devices/dry_cuda.py")


def test_a_server_on_cuda(dry_cuda, tmp_path):
    repository, fault = tmp_path / "repository", tmp_path / "fault"
    write_minilm(repository / "minilm", "max_batch_size: 32")
    write_gru(repository / "gru")
    write_scaler(repository / "scaler", 2)
    growing = "g (float[1] x, int64[1] n) => (float[N] y) { y = Expand(x, n) }"
    write_onnx(repository / "growing", growing)
    dry_cuda(capacity=2**29, fault_file=fault)
    with running_server(device="auto", model_repository=repository) as server:

        def infer(name, **tensors):
            return server.post(f"/v2/models/{name}/infer", **binary_request(tensors))

        assert server.get("/v1/models").json()["device"] == "cuda"
        assert "cuDNN 9 does not work" in server.log
        assert infer("minilm", **minilm_inputs(2, 9)).status_code == 200
        assert infer("gru", h=np.zeros((2, 8), "f")).status_code == 200
        assert infer("waveflow", mel=random_mel(20)).status_code == 200

        # One is known beforehand to be too large for the device, and the other only as it runs.
        refused = infer("waveflow", mel=random_mel(3000))
        assert (refused.status_code, "GPU_MEMORY_BYTES" in refused.text) == (413, True)
        one = np.ones(1, "f")
        assert infer("growing", x=one, n=np.array([2**28])).status_code in (413, 503)
        assert infer("growing", x=one, n=np.array([5])).status_code == 200
        assert pool(server, 4).status_code == 200

        fault.touch()
        for reply in pool(server, 1), infer("scaler", x=np.ones((1, 2), "f")):
            assert (reply.status_code, "cuda device failed" in reply.text) == (500, True)
        assert infer("gru", h=np.zeros((2, 8), "f")).status_code == 500


def test_a_gpu_that_cannot_run_the_providers_kernels_is_not_used(dry_cuda):
    no_kernel_image = 209
    dry_cuda(launch_status=no_kernel_image)
    assert "cannot use CUDA" in refusal("cuda")
    with running_server(device="auto") as server:
        assert server.get("/v1/models").json()["device"] == "cpu"


@pytest.mark.parametrize(
    ("kept", "cause"),
    [
        ("PYTHONPATH", "needs an NVIDIA GPU and driver"),
        ("LD_LIBRARY_PATH", "replace onnxruntime with onnxruntime-gpu"),
        (None, "no NVIDIA driver"),
    ],
    ids=["the GPU wheel alone", "the driver alone", "neither"],
)
def test_cuda_refuses_and_auto_explains(monkeypatch, device, kept, cause):
    if device != "cpu":
        pytest.skip("this is for machines without a GPU")
    if kept:
        monkeypatch.setenv(kept, cuda_stand_in.environment()[kept])
    assert re.search(f"cannot use CUDA.*{cause}", " ".join(refusal("cuda").split()))
    with running_server(device="auto") as server:
        assert cause in server.get("/v1/models").json()["device_reason"]


def test_workers_spread_over_gpus_and_the_supervisor_uses_none(dry_cuda, tmp_path):
    dry_cuda(gpus=2, log=(log := tmp_path / "allocations"))

    def gpus_of_living_processes():
        used = defaultdict(set)
        for process, gpu in (map(int, line.split()) for line in log.read_text().splitlines()):
            if psutil.pid_exists(process):
                used[process].add(gpu)
        return used

    with running_server(device="cuda", workers=2) as server:
        wait_until(lambda: len(gpus_of_living_processes()) == 2)
        assert all(pool(server, 1).status_code == 200 for _ in range(4))
        assert sorted(map(sorted, gpus_of_living_processes().values())) == [[0], [1]]
        assert "libcudart" not in Path(f"/proc/{server.process.pid}/maps").read_text()


def test_webgpu_agrees_with_the_cpu(webgpu):
    decoding = "tests/models/test_decoding.py", "tests/models/test_step_model.py"
    run_tests("webgpu", "tests/devices/test_values.py", *decoding)


def test_a_server_on_webgpu(webgpu, tmp_path):
    write_scaler(tmp_path / "scaler", 2)
    with running_server(device="webgpu", model_repository=tmp_path) as server:
        assert server.get("/v1/models").json()["device"] == "webgpu"
        request = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 4]}]}
        reply = server.post("/v2/models/scaler/infer", json=request).json()
        assert reply["outputs"][0]["data"] == [2, 8]


def test_auto_never_picks_webgpu_and_webgpu_needs_an_adapter(webgpu, monkeypatch):
    with running_server(device="auto") as server:
        assert server.get("/v1/models").json()["device"] != "webgpu"
    monkeypatch.setenv("VK_ICD_FILENAMES", os.devnull)
    assert "cannot use WebGPU" in refusal("webgpu")
