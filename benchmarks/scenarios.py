"""What a deployment meets beyond steady requests: new shapes, large inputs, starting and Ray."""

import gzip
import io
import itertools
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx
import numpy as np

import tensorserve
from benchmarks import serving
from benchmarks.timing import once, start_runtime, table
from tests.makers import binary_request, npy, random_mel, write_minilm
from tests.processes import ROOT, TENSORSERVE, free_port, launched, peak_megabytes, running_server

NPY = {"Content-Type": "application/x-npy"}
SYNTHESIZE = "/v1/models/waveflow/synthesize"


def one_megabyte_calls(name: str, sizes) -> list[tuple[dict, dict]]:
    pool = np.random.default_rng(0).standard_normal(400_000, np.float32)

    def tensor(*shape):
        return pool[: np.prod(shape)].reshape(shape)

    if name == "einsum":
        return [
            ({"a": tensor(8, i + 64, j), "b": tensor(8, j + 200, j)}, {"equation": "bij,bkj->bik"})
            for i, j in sizes
        ]
    parameters = {"kernel_size": 3, "stride": 2} if name == "avg_pool3d" else {"axis": 2, "seed": 0}
    return [({"x": tensor(4, 16, i, j)}, parameters) for i, j in sizes]


def new_shapes() -> str:
    def from_python(name, tensors, parameters):
        if name == "einsum":
            return partial(tensorserve.einsum, parameters["equation"], *tensors.values())
        return partial(getattr(tensorserve, name), tensors["x"], **parameters)

    start_runtime()
    rows = []
    with running_server() as server:

        def over_http(name, tensors, parameters):
            request = binary_request(tensors, **parameters)
            return lambda: server.post(f"/v2/models/{name}/infer", **request).raise_for_status()

        for name, (interface, prepare) in itertools.product(
            ("avg_pool3d", "einsum", "shuffle_dim"), (("Python", from_python), ("/v2", over_http))
        ):
            sizes = itertools.product(range(58, 70), repeat=2)
            calls = [prepare(name, *call) for call in one_megabyte_calls(name, sizes)]
            new, warm = np.array([(once(call), once(call)) for call in calls]).T * 1e3
            rows.append(
                [
                    f"{name}, {interface}",
                    warm.mean(),
                    new.mean(),
                    (new - warm).max(),
                    warm.sum() / new.sum(),
                ]
            )
    return table(
        ["1 MB inputs", "Warm (ms)", "New shape (ms)", "Worst excess (ms)", "Throughput kept"], rows
    )


def post_to_a_fresh_server(path: str, request: dict) -> tuple[httpx.Response, float]:
    """The response, and the megabytes by which the server's peak grew. It may allocate 1 GiB."""
    with running_server(command=["prlimit", f"--data={2**30}", *TENSORSERVE]) as server:
        before = peak_megabytes(server.process.pid)
        if content := request.get("content"):
            # httpx is slow to send one huge piece.
            request["headers"] = request.get("headers", {}) | {"Content-Length": str(len(content))}
            request["content"] = iter(partial(io.BytesIO(content).read, 2**20), b"")
        response = server.post(path, **request)
        return response, peak_megabytes(server.process.pid) - before


def memory() -> str:
    same = {"kernel_size": 5, "pad_mode": "same"}
    cases = [
        ("avg_pool3d", "float32", [(1, 1, 300, 512, 512)], serving.POOLING),
        ("avg_pool3d", "float16", [(1, 1, 300, 400, 400)], same),
        ("avg_pool3d", "float64", [(1, 2, 200, 200, 200)], same),
        ("einsum", "float16", [(4000, 4000)] * 2, {"equation": "ji,kj->ki"}),
        ("einsum", "float32", [(60, 60, 60, 60)] * 2, {"equation": "aebf,dfce->abcd"}),
        ("einsum", "int8", [(4000, 4000)] * 2, {"equation": "ij,jk->ik"}),
        ("einsum", "float16", [(3000, 3000)] * 3, {"equation": "ij,jk,kl->il"}),
        ("einsum", "float64", [(9000, 2000)], {"equation": "ij->ji"}),
        ("shuffle_dim", "uint8", [(4000, 8000, 3)], {"axis": 2}),
        ("shuffle_dim", "float32", [(20_000_000,)], {"axis": 0}),
    ]
    rows = []
    for name, dtype, shapes, parameters in cases:
        tensors = {key: np.ones(shape, dtype) for key, shape in zip("xyz", shapes, strict=False)}
        request = binary_request(tensors, **parameters)
        sent = len(request["content"]) / 1e6
        response, growth = post_to_a_fresh_server(f"/v2/models/{name}/infer", request)
        received = len(response.raise_for_status().content) / 1e6
        what = "x".join(map(str, shapes[0]))
        equation = f" `{parameters['equation']}`" if name == "einsum" else ""
        label = f"{name}{equation}, {what} {dtype}"
        rows.append([label, sent, received, growth, growth / (sent + received)])
    return table(["Request", "In (MB)", "Out (MB)", "Peak growth (MB)", "Over in plus out"], rows)


def refusals() -> str:
    np.savez_compressed(bomb := io.BytesIO(), x=np.zeros(10**9, np.uint8))
    pooling = "/v1/avg_pool3d"
    cases = {
        "A 64 GB result": (f"{pooling}?pad_mode=pad&padding=1000", {"json": {"x": [[[[1]]]]}}),
        "gzip that inflates to 1 GB": (
            pooling,
            {"content": gzip.compress(bytes(10**9), 1), "headers": {"Content-Encoding": "gzip"}},
        ),
        ".npz that inflates to 1 GB": (
            pooling,
            {"content": bomb.getvalue(), "headers": {"Content-Type": "application/x-npz"}},
        ),
        "100 MB of JSON": (pooling, {"content": bytes(10**8)}),
    }
    rows = []
    for label, (path, request) in cases.items():
        response, growth = post_to_a_fresh_server(path, request)
        rows.append([label, response.status_code, response.elapsed.total_seconds(), growth])
    return table(["Request", "Status", "Seconds", "Peak growth (MB)"], rows)


def under_long_work() -> str:
    small = {"json": {"equation": "i,i", "operands": [[1, 2], [3, 4]]}}
    with running_server() as server, ThreadPoolExecutor(4) as pool:
        request = {"content": npy(random_mel(1500)), "headers": NPY | {"Accept": "audio/wav"}}
        long = [pool.submit(server.post, SYNTHESIZE, **request) for _ in range(4)]
        medium = binary_request({"x": np.ones((1, 3, 16, 112, 112), np.float32)}, **serving.POOLING)
        probes = {
            "Health": partial(server.get, "/v2/health/live"),
            "Small einsum": partial(server.post, "/v1/einsum", **small),
            "2.4 MB pooling": partial(server.post, serving.V2, **medium),
        }
        times = []
        while not any(each.done() for each in long):
            times.append(
                [once(lambda probe=probe: probe().raise_for_status()) for probe in probes.values()]
            )
            time.sleep(0.02)
        for each in long:
            each.result().raise_for_status()
    rows = [
        [name, np.median(each), each.max()]
        for name, each in zip(probes, np.array(times).T * 1e3, strict=True)
    ]
    return table(["Beside four syntheses of 17 s of audio", "Median (ms)", "Worst (ms)"], rows)


def start_up() -> str:
    def until_ready(**settings):
        start = time.perf_counter()
        with running_server(**settings):
            return time.perf_counter() - start

    def command(*arguments):
        return once(partial(subprocess.run, arguments, check=True, capture_output=True))

    with tempfile.TemporaryDirectory() as folder:
        write_minilm(Path(folder, "minilm"), "max_batch_size: 32")
        ways = {
            "`import tensorserve`": partial(command, sys.executable, "-c", "import tensorserve"),
            "`tensorserve --version`": partial(command, *TENSORSERVE, "--version"),
            "`serve`, until ready": until_ready,
            "The same with MiniLM": partial(until_ready, model_repository=folder),
            "The same with two workers": partial(until_ready, model_repository=folder, workers=2),
        }
        rows = [[name, min(way() for _ in range(3))] for name, way in ways.items()]
    return table(["Start", "Seconds"], rows)


def ray_overhead() -> str:
    port, cases = free_port(), serving.pooling_cases(["JSON", "binary"])
    command = [sys.executable, "-m", "tests.ray_cluster", str(port), "2"]
    # One after the other, since an idle Ray cluster still takes processor time.
    with running_server() as server:
        rates = serving.compare({"`tensorserve serve`": (server, "/v2")}, cases)
    with launched(command, port, "/v2/health/ready", cwd=ROOT) as server:
        rates |= serving.compare({"Ray Serve, two replicas": (server, "/v2")}, cases)
    rows = [[name, *each] for name, each in rates.items()]
    return table(["Requests a second", *(case.label for case in cases)], rows)


SCENARIOS = {
    each.__name__: each
    for each in (new_shapes, memory, refusals, under_long_work, start_up, ray_overhead)
}
