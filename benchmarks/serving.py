"""One model behind tensorserve, Triton, KServe and MLServer, each in a single process."""

import io
import itertools
import json
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import grpc
import numpy as np
import onnxruntime as ort
from tritonclient.grpc import InferResult, service_pb2
from tritonclient.http import InferenceServerClient

from benchmarks.generators import INFER, calls_per_second, requests_per_second
from benchmarks.timing import table
from tests.makers import binary_request, npy, one_node_model, write_resnet18
from tests.processes import environment, free_port, launched, running_server

PEERS = {"Triton": "nvidia-pytriton", "KServe": "kserve", "MLServer": "mlserver"}
FORMS = "JSON", "binary", "gRPC"
ROUNDS = 3
V2 = "/v2/models/avg_pool3d/infer"
POOLING = {"kernel_size": 2, "stride": 2}
JSON = {"Content-Type": "application/json"}


class Case(NamedTuple):
    label: str
    model: str
    form: str
    connections: int
    x: np.ndarray
    expected: np.ndarray


def random(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def pooling_cases(forms=FORMS) -> list[Case]:
    def case(size, form, x, connections):
        halves = (n for axis in x.shape[2:] for n in (axis // 2, 2))
        means = x.reshape(*x.shape[:2], *halves).mean((3, 5, 7))
        return Case(f"{size} {form}", "avg_pool3d", form, connections, x, means)

    sizes = {"Small": (random(1, 1, 4, 4, 4), 16), "Large": (random(1, 3, 16, 112, 112), 2)}
    return [case(size, form, *sizes[size]) for size in sizes for form in forms]


def v2_request(case: Case, parameters: dict) -> tuple[str, dict]:
    path, x = f"/v2/models/{case.model}/infer", case.x
    if case.form == "binary":
        request = binary_request({"x": x}, **parameters)
        request["headers"]["Content-Type"] = "application/octet-stream"
        return path, request
    tensor = {"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.ravel().tolist()}
    content = json.dumps({"inputs": [tensor], "parameters": parameters}).encode()
    return path, {"content": content, "headers": JSON}


def v1_request(case: Case) -> tuple[str, dict]:
    x = case.x
    if case.form == "binary":
        headers = dict.fromkeys(("Content-Type", "Accept"), "application/x-npy")
        return "/v1/avg_pool3d?kernel_size=2&stride=2", {"content": npy(x), "headers": headers}
    tensor = {"dtype": "float32", "shape": x.shape, "data": x.ravel().tolist()}
    return "/v1/avg_pool3d", {
        "content": json.dumps({"x": tensor, **POOLING}).encode(),
        "headers": JSON,
    }


def read_output(path: str, form: str, response) -> np.ndarray:
    if path.startswith("/v2"):
        length = int(response.headers.get("Inference-Header-Content-Length", 0)) or None
        result = InferenceServerClient.parse_response_body(response.content, header_length=length)
        return result.as_numpy(result.get_response()["outputs"][0]["name"])
    if form == "binary":
        return np.load(io.BytesIO(response.content))
    return np.array(response.json()["output"]["data"])


def grpc_message(case: Case, parameters: dict) -> bytes:
    return service_pb2.ModelInferRequest(
        model_name=case.model,
        inputs=[{"name": "x", "datatype": "FP32", "shape": case.x.shape}],
        raw_input_contents=[case.x.tobytes()],
        parameters={name: {"int64_param": value} for name, value in parameters.items()},
    ).SerializeToString()


def checked_load(server, interface: str, case: Case) -> Callable[[int], float]:
    """Gives the rate over so many seconds. `interface` is /v1, /v2, or plain: /v2 on a model
    whose parameters are built in."""
    parameters = POOLING if interface == "/v2" else {}
    if case.form == "gRPC":
        message = grpc_message(case, parameters)
        with grpc.insecure_channel(server.grpc_address) as channel:
            reply = channel.unary_unary(INFER)(message, timeout=60, wait_for_ready=True)
        response = service_pb2.ModelInferResponse.FromString(reply)
        [output] = response.outputs
        typed = output.contents.fp32_contents
        got = np.array(typed) if typed else InferResult(response).as_numpy(output.name)
        load = partial(calls_per_second, server.grpc_address, message, got.size * 4)
    else:
        path, request = v1_request(case) if interface == "/v1" else v2_request(case, parameters)
        got = read_output(path, case.form, server.post(path, **request).raise_for_status())
        load = partial(requests_per_second, server.url + path, request)
    np.testing.assert_allclose(got.reshape(case.expected.shape), case.expected, atol=1e-4)
    return partial(load, case.connections)


def compare(targets: dict[str, tuple], cases: list[Case], seconds: int = 2) -> dict[str, list]:
    """Each (server, interface)'s best rate for each case, over rounds in which all take turns."""
    rates: dict[str, list] = {name: [None] * len(cases) for name in targets}
    loads = {
        (index, name): checked_load(server, interface, case)
        for index, case in enumerate(cases)
        for name, (server, interface) in targets.items()
        if (name, case.form) != ("MLServer", "binary") and (interface, case.form) != ("/v1", "gRPC")
    }
    for _, ((index, name), load) in itertools.product(range(ROUNDS), loads.items()):
        rates[name][index] = max(rates[name][index] or 0, load(seconds))
        # Let the server finish what was left queued before the next one is timed.
        checked_load(*targets[name], cases[index])
    return rates


@contextmanager
def peer_server(name: str, model: str, graph: Path, rank: int):
    python = environment(name.lower(), PEERS[name], "onnxruntime")
    script = Path(__file__).parent / "peers" / f"{name.lower()}_server.py"
    # Triton's Python back end links against the interpreter's shared library.
    find_library = "import sysconfig; print(sysconfig.get_config_var('LIBDIR'))"
    library = subprocess.check_output([python, "-c", find_library], text=True).strip()
    port, grpc_port, variables = free_port(), free_port(), {"LD_LIBRARY_PATH": library}
    command = [python, script, *map(str, (port, grpc_port, model, graph, rank))]
    with launched(command, port, f"/v2/models/{model}/ready", variables, graph.parent) as server:
        server.grpc_address = f"127.0.0.1:{grpc_port}"
        yield server


def beside_peers(ours: dict[str, tuple], graph: Path, cases: list[Case], seconds: int = 2):
    """The table, and the lead of the first of `ours` in each case."""
    with ExitStack() as servers:
        started = (peer_server(name, cases[0].model, graph, cases[0].x.ndim) for name in PEERS)
        peers = {
            name: (servers.enter_context(each), "plain")
            for name, each in zip(PEERS, started, strict=True)
        }
        rates = compare(ours | peers, cases, seconds)
    leads = {
        case.label: rate / max(rates[name][index] or 0 for name in PEERS)
        for index, (case, rate) in enumerate(zip(cases, rates[next(iter(ours))], strict=True))
    }
    rows = [
        *([name, *each] for name, each in rates.items()),
        ["Over the best peer", *leads.values()],
    ]
    return table(["Requests a second", *leads], rows), {
        f"the best peer, {label}": lead for label, lead in leads.items()
    }


def run() -> tuple[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder, running_server(grpc_port=free_port()) as server:
        graph = Path(folder, "pool.onnx")
        graph.write_bytes(
            one_node_model("AveragePool", ["float32"], 18, kernel_shape=[2] * 3, strides=[2] * 3)
        )
        ours = {f"tensorserve {interface}": (server, interface) for interface in ("/v2", "/v1")}
        return beside_peers(ours, graph, pooling_cases())


def resnet() -> tuple[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        write_resnet18(Path(folder, "resnet"), "max_batch_size: 8")
        graph, x = Path(folder, "resnet", "1", "model.onnx"), random(1, 3, 224, 224)
        [expected] = ort.InferenceSession(graph).run(None, {"x": x})
        cases = [Case(form, "resnet", form, 4, x, expected) for form in FORMS]
        with running_server(model_repository=folder, grpc_port=free_port()) as server:
            return beside_peers({"tensorserve": (server, "plain")}, graph, cases)
