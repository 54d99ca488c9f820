"""The operations from Python, beside the libraries that a user could pick instead."""

import time
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean

import numpy as np
import onnxruntime as ort
import torch

import tensorserve
from benchmarks import compiled_peers, pool_peers
from benchmarks.timing import PAUSE_SECONDS, once, race, start_runtime, table, workloads
from tensorserve.kernels.runtime import get_runtime
from tests.makers import one_node_model

OURS = "tensorserve"
BEST = "the best of each case"
ALLOWANCE_SECONDS = 20e-6
ROUNDS = 3
SLOW_SECONDS = 0.25
"""A peer that takes longer, and ten times as long as the fastest, is timed once."""
PAIRS = {
    "faster of the two ORT": ["ORT", "ORT, fixed shape"],
    "faster of PyTorch and SciPy or scikit-image": ["PyTorch", "SciPy or scikit-image"],
}
Calls = dict[str, Callable[[], np.ndarray]]
Case = tuple[str, Calls]


def random(shape, dtype) -> np.ndarray:
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind in "iu":
        return rng.integers(0, 4, shape).astype(dtype)
    real = rng.standard_normal(shape, np.float32)
    if np.dtype(dtype).kind == "c":
        return (real + 1j * rng.standard_normal(shape, np.float32)).astype(dtype)
    return real.astype(dtype)


def ort_call(operator: str, arrays, opset: int, **attributes) -> Callable[[], np.ndarray] | None:
    if any(array.dtype.kind == "c" for array in arrays):
        return None
    model = one_node_model(operator, [array.dtype for array in arrays], opset, **attributes)
    return model_call(model, arrays)


def model_call(model: bytes, arrays) -> Callable[[], np.ndarray] | None:
    """None where ONNX Runtime has no kernel for the dtype."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = get_runtime().config.threads, 4
    provider = f"{get_runtime().device.name.upper()}ExecutionProvider"
    try:
        session = ort.InferenceSession(model, options, [provider], enable_fallback=False)
    except ort.capi.onnxruntime_pybind11_state.NotImplemented:
        return None
    feeds = {f"x{i}": array for i, array in enumerate(arrays)}
    return lambda: session.run(None, feeds)[0]


def torch_call(function, *arrays) -> Callable[[], np.ndarray]:
    tensors, device = [torch.from_numpy(array) for array in arrays], get_runtime().device.name
    if device == "cpu":
        return lambda: function(*tensors).contiguous().numpy()
    return lambda: function(*(each.to(device) for each in tensors)).contiguous().cpu().numpy()


def avg_pool3d_case(case: dict) -> Case:
    x = random(case["shape"], case.get("dtype", "float32"))
    k, s, p = (np.broadcast_to(case[n], 3).tolist() for n in ("kernel_size", "stride", "padding"))

    def pool(tensor):
        # PyTorch has no float16 pooling on the CPU.
        wide = tensor.float() if tensor.dtype == torch.float16 else tensor
        return torch.nn.functional.avg_pool3d(wide, k, s, p).to(tensor.dtype)

    attributes = {"kernel_shape": k, "strides": s, "pads": p * 2, "count_include_pad": 1}
    windows = pool_peers.Windows(x.ndim, {"kernel_size": k, "stride": s, "padding": p})
    return f"{'x'.join(map(str, x.shape))} {x.dtype}, {case['kernel_size']}, {case['stride']}", {
        OURS: lambda: tensorserve.avg_pool3d(x, k, s, "pad", p),
        "PyTorch": torch_call(pool, x),
        "ORT opset 22": ort_call("AveragePool", [x], 22, **attributes),
        "ORT opset 18": ort_call("AveragePool", [x], 18, **attributes),
        "OpenVINO": compiled_peers.openvino_pool(windows, x),
    }


def pool_case(case: dict) -> Case:
    parameters = {name: value for name, value in case.items() if name not in ("shape", "dtype")}
    x, windows = random(case["shape"], case["dtype"]), pool_peers.Windows(len(case["shape"]), case)
    calls = {
        OURS: lambda: tensorserve.pool(x, **parameters),
        "PyTorch": torch_call(pool_peers.pytorch(windows), x),
    }

    def max_pool(fixed: bool) -> Callable[[], np.ndarray] | None:
        if not windows.kernel:
            return None
        model, shape = pool_peers.max_pool_model(windows, x, fixed)
        return model_call(model, [x.reshape(shape)])

    if windows.mode == "mean":
        calls["SciPy or scikit-image"] = pool_peers.scientific(windows, x)
    else:
        calls |= {"ORT": max_pool(False), "ORT, fixed shape": max_pool(True)}
    calls["OpenVINO"] = compiled_peers.openvino_pool(windows, x)
    sizes = f"{windows.kernel}, {windows.stride}" if windows.kernel else f"to {windows.output_size}"
    return f"{'x'.join(map(str, x.shape))} {x.dtype}, {windows.mode} {sizes}", calls


def einsum_case(case: dict) -> Case:
    equation, dtype = case["equation"], case.get("dtype", "float32")
    terms = equation.split("->")[0].split(",")
    operands = [random([case["sizes"][label] for label in term], dtype) for term in terms]
    return f"`{equation}` {dtype}", {
        OURS: lambda: tensorserve.einsum(equation, *operands),
        "NumPy": lambda: np.asarray(
            np.einsum(equation, *operands, optimize=("greedy", 2**40)), order="C"
        ),
        "PyTorch": torch_call(partial(torch.einsum, equation), *operands),
        "ORT": ort_call("Einsum", operands, 22, equation=equation),
        "JAX": compiled_peers.jax_einsum(equation, operands),
        "OpenVINO": compiled_peers.openvino_einsum(equation, operands),
    }


def shuffle_case(case: dict) -> Case:
    x, axis = random(case["shape"], case["dtype"]), case["axis"]
    perm = np.random.default_rng(0).permutation(x.shape[axis])
    return f"{'x'.join(map(str, x.shape))} {x.dtype}, axis {axis}", {
        OURS: lambda: tensorserve.shuffle_dim(x, axis, perm),
        "NumPy": lambda: np.take(x, perm, axis),
        "ORT": ort_call("Gather", [x, perm], 22, axis=axis),
    }


SUITES = {
    "avg_pool3d": avg_pool3d_case,
    "einsum": einsum_case,
    "shuffle_dim": shuffle_case,
    "avg_pool3d_varied": avg_pool3d_case,
    "einsum_varied": einsum_case,
    "avg_pool3d_unseen": avg_pool3d_case,
    "einsum_unseen": einsum_case,
    "einsum_complex": einsum_case,
    "pool_max": pool_case,
    "pool_mean": pool_case,
    "pool_max_unseen": pool_case,
    "pool_mean_unseen": pool_case,
}


def check_agreement(label: str, calls: Calls) -> None:
    ours = calls[OURS]()
    tolerance = (2e-2 if ours.dtype == np.float16 else 1e-3) * float(np.abs(ours).max())
    for name, call in calls.items():
        if not np.allclose(call().reshape(ours.shape), ours, rtol=0, atol=tolerance):
            raise SystemExit(f"{name} disagrees on {label}")


def time_calls(label: str, calls: Calls) -> dict[str, float]:
    check_agreement(label, calls)
    warm = {name: once(call) for name, call in calls.items()}
    slow = max(SLOW_SECONDS, 10 * min(warm.values()))
    quick = {name: call for name, call in calls.items() if name == OURS or warm[name] < slow}
    return warm | race(quick, ROUNDS)


def run_suite(name: str) -> tuple[str, dict[str, float]]:
    """The suite's report, and the geometric mean of the speed-up over each peer."""
    torch.set_num_threads(get_runtime().config.threads)
    start_runtime()
    rows, timings, names = [], [], []
    for case in workloads(name):
        label, offered = SUITES[name](case)
        names, calls = list(offered), {peer: call for peer, call in offered.items() if call}
        time.sleep(PAUSE_SECONDS)
        first = once(calls[OURS])
        timings.append(times := time_calls(label, calls))
        rows.append([label, first * 1e3, *(times[n] * 1e3 if n in times else None for n in names)])

    rivals = {peer: [peer] for peer in names[1:]}
    rivals |= {rival: peers for rival, peers in PAIRS.items() if set(peers) <= set(names)}
    rivals[BEST] = names[1:]
    summary = []
    for rival, peers in rivals.items():
        pairs = [
            (min(times[peer] for peer in peers if peer in times), times[OURS])
            for times in timings
            if times.keys() & peers
        ]
        if not pairs:
            continue
        worst = min((theirs + ALLOWANCE_SECONDS) / ours for theirs, ours in pairs)
        summary.append([rival, geometric_mean(theirs / ours for theirs, ours in pairs), worst])
    report = table(["Case (ms)", "First call", *names], rows)
    report += "\n" + table(["Speed-up over", "Geometric mean", "Worst, allowing 20 µs"], summary)
    return report, {rival: mean for rival, mean, _ in summary}
