"""Choosing the device, in this process or in another."""

import json
import subprocess
import sys
from typing import Any, NamedTuple

from tensorserve.kernels.errors import DeviceError, TensorserveError
from tensorserve.kernels.runtime.config import RuntimeConfig
from tensorserve.kernels.runtime.cuda import Cuda
from tensorserve.kernels.runtime.device import Device
from tensorserve.kernels.runtime.webgpu import WebGpu

_ASKED = "it was asked for"
_SURVEY_SECONDS = 300


def choose_device(config: RuntimeConfig) -> Device:
    if config.device == "cpu":
        return Device(_ASKED)
    try:
        return WebGpu(config) if config.device == "webgpu" else Cuda(config)
    except TensorserveError as fault:
        if config.device == "auto":
            return Device(str(fault))
        kind = "WebGPU" if config.device == "webgpu" else "CUDA"
        raise DeviceError(
            f"cannot use {kind}: {fault}. Use --device cpu to run without it", "device"
        ) from None


class Survey(NamedTuple):
    name: str
    reason: str
    gpus: int
    """That workers may spread over."""

    def placement(self, config: RuntimeConfig, worker: int, workers: int) -> dict[str, Any]:
        """The settings that give a worker, counted from 0, its GPU and its part of the memory."""
        if self.gpus <= 1 or config.gpu_index is not None:
            return {"gpu_share": config.gpu_share / workers}
        index = worker % self.gpus
        sharing = len(range(index, workers, self.gpus))
        return {"gpu_index": index, "gpu_share": config.gpu_share / sharing}


def survey(config: RuntimeConfig) -> Survey:
    """Choose as a worker will, or raise as it would. A GPU's context takes hundreds of megabytes
    and is never given back, so this is done in a process that then ends."""
    if config.device == "cpu":
        return Survey("cpu", _ASKED, 0)
    settings = config.model_dump_json(include=set(RuntimeConfig.model_fields))
    command = [sys.executable, "-P", "-c", f"from {__name__} import report; report()", settings]
    try:
        child = subprocess.run(command, capture_output=True, text=True, timeout=_SURVEY_SECONDS)
    except subprocess.TimeoutExpired:
        raise DeviceError(f"the GPU did not answer in {_SURVEY_SECONDS} s", "device") from None
    if child.returncode:
        raise DeviceError(f"checking the device failed: {child.stderr.strip()[-600:]}", "device")
    answer = json.loads(child.stdout.splitlines()[-1])
    if isinstance(answer, str):
        raise DeviceError(answer, "device")
    return Survey(*answer)


def report() -> None:
    """The other process's part of `survey`."""
    try:
        device = choose_device(RuntimeConfig.model_validate_json(sys.argv[1]))
        print(json.dumps(Survey(device.name, device.reason, device.count)))
    except DeviceError as error:
        print(json.dumps(str(error)))
