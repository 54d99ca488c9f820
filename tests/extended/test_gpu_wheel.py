"""What can be shown about CUDA with the real onnxruntime-gpu wheel and no GPU."""

import subprocess

import pytest

from tests.processes import ROOT, environment, free_port, running_server

pytestmark = pytest.mark.extended


def pins(name):
    return (ROOT / "docker" / name).read_text().splitlines()


@pytest.fixture(scope="module")
def python(device):
    if device == "cuda":
        pytest.skip("these tests are for machines without a GPU")
    wanted = [pin for pin in pins("requirements.txt") if not pin.startswith("onnxruntime==")]
    wanted += [pin for pin in pins("requirements-cuda.txt") if pin.startswith("onnxruntime-gpu")]
    return environment("gpu", "--no-deps", "--reinstall-package", "tensorserve", *wanted, ROOT)


def test_cuda_refuses_and_auto_explains(python):
    command = [python, "-m", "tensorserve"]
    arguments = ["serve", "--device", "cuda", "--port", str(free_port())]
    refused = subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=120)
    assert refused.returncode == 1
    assert "cannot use CUDA" in refused.stderr and "driver" in refused.stderr
    with running_server(command=command, device="auto") as server:
        assert "Using the device cpu" in server.log
        assert "driver" in server.get("/v1/models").json()["device_reason"]
