"""One pooling behind tensorserve, Triton, KServe and MLServer, each in a single process."""

import io
import itertools
import json
import subprocess
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from tritonclient.http import InferenceServerClient

from benchmarks.timing import table
from benchmarks.wrk import requests_per_second
from tests.makers import binary_request, npy, one_node_model
from tests.processes import environment, free_port, launched, running_server

PEERS = {"Triton": "nvidia-pytriton", "KServe": "kserve", "MLServer": "mlserver"}
SIZES = {"Small": ((1, 1, 4, 4, 4), 16), "Large": ((1, 3, 16, 112, 112), 2)}
"""The input's shape, and the connections."""
CASES = [(size, form) for size in SIZES for form in ("JSON", "binary")]
ROUNDS = 5
V2 = "/v2/models/avg_pool3d/infer"
POOLING = {"kernel_size": 2, "stride": 2}
JSON = {"Content-Type": "application/json"}


def v2_request(x: np.ndarray, form: str, parameters: dict) -> dict:
    if form == "binary":
        request = binary_request({"x": x}, **parameters)
        return request | {
            "headers": request["headers"] | {"Content-Type": "application/octet-stream"}
        }
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.ravel().tolist()}
    return {
        "content": json.dumps({"inputs": [tensor], "parameters": parameters}).encode(),
        "headers": JSON,
    }


def v1_request(x: np.ndarray, form: str) -> tuple[str, dict]:
    if form == "binary":
        headers = dict.fromkeys(("Content-Type", "Accept"), "application/x-npy")
        return "/v1/avg_pool3d?kernel_size=2&stride=2", {"content": npy(x), "headers": headers}
    tensor = {"dtype": "float32", "shape": x.shape, "data": x.ravel().tolist()}
    return "/v1/avg_pool3d", {
        "content": json.dumps({"x": tensor, **POOLING}).encode(),
        "headers": JSON,
    }


def read_output(path: str, form: str, response) -> np.ndarray:
    if path == V2:
        length = int(response.headers.get("Inference-Header-Content-Length", 0)) or None
        return InferenceServerClient.parse_response_body(
            response.content, header_length=length
        ).as_numpy("output")
    return (
        np.load(io.BytesIO(response.content))
        if form == "binary"
        else np.array(response.json()["output"]["data"])
    )


def checked_request(server, interface: str, size: str, form: str) -> tuple[str, dict]:
    """`interface` is /v1, /v2, or peer: /v2 on a model whose parameters are built in."""
    shape = SIZES[size][0]
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    parameters = POOLING if interface == "/v2" else {}
    path, request = (
        v1_request(x, form) if interface == "/v1" else (V2, v2_request(x, form, parameters))
    )
    got = read_output(path, form, server.post(path, **request).raise_for_status())
    expected = x.reshape(*shape[:2], *(n for axis in shape[2:] for n in (axis // 2, 2))).mean(
        (3, 5, 7)
    )
    np.testing.assert_allclose(got.reshape(expected.shape), expected, atol=1e-5)
    return server.url + path, request


def compare(targets: dict[str, tuple]) -> dict[str, list[float | None]]:
    """Each (server, interface)'s best rate for each case, over rounds in which all take turns."""
    rates: dict[str, list] = {name: [None] * len(CASES) for name in targets}
    for _, (i, (size, form)), name in itertools.product(range(ROUNDS), enumerate(CASES), targets):
        if (name, form) != ("MLServer", "binary"):
            url, request = checked_request(*targets[name], size, form)
            rate = requests_per_second(url, request, SIZES[size][1], seconds=2)
            # Let the server finish what wrk left queued before the next one is timed.
            targets[name][0].get("/v2/health/live")
            rates[name][i] = max(rates[name][i] or 0, rate)
    return rates


def peer_server(name: str, graph: Path):
    python = environment(name.lower(), PEERS[name], "onnxruntime")
    script = Path(__file__).parent / "peers" / f"{name.lower()}_server.py"
    # Triton's Python back end links against the interpreter's shared library.
    find_library = "import sysconfig; print(sysconfig.get_config_var('LIBDIR'))"
    library = subprocess.check_output([python, "-c", find_library], text=True).strip()
    port, variables = free_port(), {"LD_LIBRARY_PATH": library}
    ready = "/v2/models/avg_pool3d/ready"
    return launched([python, script, str(port), graph], port, ready, variables, graph.parent)


def run() -> tuple[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as servers:
        graph = Path(folder, "pool.onnx")
        graph.write_bytes(
            one_node_model("AveragePool", ["float32"], 18, kernel_shape=[2] * 3, strides=[2] * 3)
        )
        ours = servers.enter_context(running_server())
        targets = {f"tensorserve {interface}": (ours, interface) for interface in ("/v2", "/v1")}
        targets |= {
            name: (servers.enter_context(peer_server(name, graph)), "peer") for name in PEERS
        }
        rates = compare(targets)
    labels = [" ".join(case) for case in CASES]
    leads = [
        ours / max(rates[name][i] or 0 for name in PEERS)
        for i, ours in enumerate(rates["tensorserve /v2"])
    ]
    rows = [*([name, *each] for name, each in rates.items()), ["/v2 over the best peer", *leads]]
    return table(["Requests a second", *labels], rows), {
        f"best peer, {label}": lead for label, lead in zip(labels, leads, strict=True)
    }
