"""For someone with a GPU: run the device tests, then time it beside PyTorch and write the table."""

import argparse
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import numpy as np
import torch

import tensorserve
from benchmarks.timing import race, table, workloads
from benchmarks.waveflow import inputs
from tensorserve.kernels.runtime import Runtime, use_runtime
from tensorserve.settings import RuntimeSettings
from tests.makers import random_waveflow
from tests.processes import ROOT
from tools.waveflow_torch import WaveFlow as TorchWaveFlow

TESTS = "tests/devices/test_values.py", "tests/models/test_decoding.py"
PEER = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


class Case(NamedTuple):
    label: str
    ours: Callable[[], np.ndarray]
    theirs: Callable[..., torch.Tensor]
    arrays: list[np.ndarray]
    audio_seconds: float | None = None


def random(shape) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def float32_workloads(name: str, tiny: bool) -> list[dict]:
    cases = [case for case in workloads(name) if case.get("dtype", "float32") == "float32"]
    return cases[:3] if tiny else cases


def waveflow_cases(tiny: bool) -> Iterator[Case]:
    small = {"n_flows": 2, "n_group": 8} if tiny else {}
    for channels, seconds in [(4, 0.03)] if tiny else [(64, 5), (64, 30), (128, 5)]:
        config, weights = random_waveflow(channels=channels, **small)
        model, peer = tensorserve.WaveFlow(config, weights), TorchWaveFlow(config).to(PEER)
        peer.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
        mel, z = inputs(seconds)
        size = f"{channels} channels, {seconds} s"
        synthesize = partial(model.synthesize, mel, z)
        yield Case(f"synthesize, {size}", synthesize, peer.synthesize, [mel, z], seconds)
        yield Case(
            f"encode, {size}",
            lambda model=model, mel=mel, z=z: model.encode(z, mel).z,
            lambda audio, mel, peer=peer: peer.encode(audio, mel)[0],
            [z, mel],
            seconds,
        )


def pooling_cases(tiny: bool) -> Iterator[Case]:
    for case in float32_workloads("avg_pool3d", tiny):
        k, s, p = (
            np.broadcast_to(case[n], 3).tolist() for n in ("kernel_size", "stride", "padding")
        )
        x = random([1, 2, *np.add(k, 2)] if tiny else case["shape"])
        yield Case(
            f"{'x'.join(map(str, x.shape))}, {case['kernel_size']}, {case['stride']}",
            partial(tensorserve.avg_pool3d, x, k, s, "pad", p),
            partial(torch.nn.functional.avg_pool3d, kernel_size=k, stride=s, padding=p),
            [x],
        )


def einsum_cases(tiny: bool) -> Iterator[Case]:
    for case in float32_workloads("einsum", tiny):
        equation = case["equation"]
        sizes = {label: min(size, 4) if tiny else size for label, size in case["sizes"].items()}
        terms = equation.split("->")[0].split(",")
        operands = [random([sizes[label] for label in term]) for term in terms]
        ours = partial(tensorserve.einsum, equation, *operands)
        yield Case(f"`{equation}`", ours, partial(torch.einsum, equation), operands)


def measure(case: Case, rounds: int) -> list:
    tensors = [torch.from_numpy(array) for array in case.arrays]
    resident = [tensor.to(PEER) for tensor in tensors]

    def host_to_host() -> np.ndarray:
        return case.theirs(*(tensor.to(PEER) for tensor in tensors)).contiguous().cpu().numpy()

    def on_device() -> None:
        case.theirs(*resident).contiguous()
        if PEER.type != "cpu":
            torch.accelerator.synchronize()

    expected = host_to_host()
    if not np.allclose(case.ours(), expected, rtol=0, atol=1e-3 * np.abs(expected).max()):
        raise SystemExit(f"tensorserve and PyTorch disagree on {case.label}")
    ours, theirs, bare = race({"a": case.ours, "b": host_to_host, "c": on_device}, rounds).values()
    real_time = [case.audio_seconds / ours] if case.audio_seconds else []
    return [case.label, ours * 1e3, theirs * 1e3, bare * 1e3, theirs / ours, *real_time]


def report(runtime: Runtime, tiny: bool) -> str:
    peer = torch.cuda.get_device_name() if PEER.type == "cuda" else PEER.type
    parts = [
        f"# tensorserve on {runtime.device.name}, PyTorch on {peer}\n",
        f"PyTorch {torch.__version__}, tensorserve {version('tensorserve')}, float32 with TF32 "
        f"{'on' if runtime.config.cuda_tf32 else 'off'}. The device tests passed. Times are from "
        "host arrays to a host array, but for the column of tensors already on the device.\n",
    ]
    if tiny or PEER.type == "cpu":
        parts.append("**No comparison of GPUs: the sizes are tiny, or PyTorch found no GPU.**\n")
    header = ["Case (ms)", "tensorserve", "PyTorch", "PyTorch, on the device", "Speed-up"]
    for name, cases in (
        ("WaveFlow", waveflow_cases),
        ("Pooling", pooling_cases),
        ("Einsum", einsum_cases),
    ):
        rows = [measure(case, rounds=1 if tiny else 3) for case in cases(tiny)]
        mean = geometric_mean(row[4] for row in rows)
        columns = [*header, "Times real time"][: len(rows[0])]
        parts += [f"## {name}\n", table(columns, rows), f"Geometric mean: {mean:.3g}x.\n"]
    return "\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "webgpu"], default="cuda")
    parser.add_argument("--output", type=Path, default=Path("gpu-results.md"))
    parser.add_argument("--tiny", action="store_true", help="sizes for a software adapter")
    arguments = parser.parse_args()
    tests = [sys.executable, "-m", "pytest", "-qx", "--device", arguments.device, *TESTS]
    if subprocess.run(tests, cwd=ROOT).returncode:
        raise SystemExit("the device tests failed, so nothing was timed")
    with use_runtime(Runtime(RuntimeSettings(device=arguments.device))) as runtime:
        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = runtime.config.cuda_tf32
        torch.backends.cuda.matmul.allow_tf32 = runtime.config.cuda_tf32
        text = report(runtime, arguments.tiny)
    arguments.output.write_text(text)
    print(f"{text}\nWritten to {arguments.output}")


if __name__ == "__main__":
    main()
