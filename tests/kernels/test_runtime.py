import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tensorserve.kernels.runtime import Graph, Runtime, RuntimeConfig
from tensorserve.kernels.runtime.choice import Survey
from tensorserve.kernels.runtime.quota import cpu_quota, memory_quota
from tensorserve.kernels.runtime.workers import Workers
from tests.makers import write_scaler


def negations(count):
    graph = Graph()
    x = graph.input()
    for _ in range(count):
        x = graph.op("Neg", x)
    return graph.finish(x)


def test_concurrent_misses_build_one_session():
    runtime = Runtime(RuntimeConfig(device="cpu"))
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(
            lambda n: runtime.run(negations(201), np.float32([n]))[0].item(), range(8)
        )
        assert list(results) == [-n for n in range(8)]
    assert runtime.cache_statistics()["misses"] == 1


@pytest.mark.parametrize("bound", [{"session_cache_count": 3}, {"session_cache_bytes": 2**20}])
def test_the_cache_is_bounded(bound):
    runtime = Runtime(RuntimeConfig(device="cpu", **bound))
    for count in range(30, 42):
        runtime.run(negations(count), np.float32([1]))
    assert runtime.cache_statistics()["sessions"] == 3


def test_a_failed_tile_fails_the_call_and_stops_the_rest():
    started = []

    def work(item):
        started.append(item)
        raise KeyError(item)

    with pytest.raises(KeyError):
        Workers(3).for_each(work, range(100))
    assert len(started) <= 3


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/box",
            "pod/cpu.max": "50000 100000",
            "pod/box/cpu.max": "max 100000",
            "pod/box/memory.max": "1000000",
        },
        {
            "proc/self/cgroup": "2:cpu,cpuacct:/host/path\n1:memory:/",
            "cpu/cpu.cfs_quota_us": "100000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "1000000",
        },
    ],
)
def test_quotas_come_from_the_container(tmp_path, files):
    for name, text in files.items():
        path = tmp_path / (name if name.startswith("proc") else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert (cpu_quota(tmp_path), memory_quota(tmp_path)) == (1, 1_000_000)


LIBRARY_USE = """
import os, sys
os.environ["TENSORSERVE_THREADS"] = "3"
del os.environ["ORT_DISABLE_TELEMETRY"]
import numpy as np, tensorserve, onnxruntime, psutil
from tests.kernels.test_runtime import negations

assert not {"fastapi", "starlette", "uvicorn"} & sys.modules.keys()
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
before = psutil.Process().num_threads()
for kernel in range(2, 30):
    tensorserve.avg_pool3d(np.ones((8, 3, 64, 64), "f"), (1, kernel, 2))
assert tensorserve.kernels.runtime.get_runtime().config.threads == 3
assert psutil.Process().num_threads() - before <= 13 * 2
own = onnxruntime.InferenceSession(negations(1).serialize())
assert own.run(None, {"input0": np.float32([1])})[0] == -1
"""


def test_the_library_bounds_its_threads_and_leaves_other_sessions_working(request):
    result = subprocess.run(
        [sys.executable, "-c", LIBRARY_USE],
        capture_output=True,
        text=True,
        cwd=request.config.rootpath,
    )
    assert result.returncode == 0, result.stderr


def test_a_value_knows_its_dtype():
    graph = Graph()
    x = graph.input(np.float16)
    wide = graph.cast(x, np.dtype(np.float64))
    chosen = graph.op("Where", graph.op("Less", x, x), wide, wide)
    values = [chosen, *graph.op_with_outputs(2, "TopK", chosen, graph.constant([1]))]
    results = Runtime(RuntimeConfig(device="cpu")).run(graph.finish(*values), np.ones(2, "e"))
    assert [value.dtype for value in values] == [result.dtype for result in results]


def test_workers_spread_over_gpus_and_share_their_memory():
    config, survey = RuntimeConfig(), Survey("cuda", "", gpus=2)
    placed = [survey.placement(config, worker, 3) for worker in range(3)]
    assert [(each["gpu_index"], each["gpu_share"]) for each in placed] == [
        (0, 0.5),
        (1, 1),
        (0, 0.5),
    ]
    assert survey.placement(RuntimeConfig(gpu_index=1), 2, 4) == {"gpu_share": 0.25}


FORKS = """
import multiprocessing, os, pathlib, sys, threading
os.environ.update(TENSORSERVE_THREADS="3", TENSORSERVE_DEVICE="cpu")
import numpy as np, tensorserve
from tensorserve.kernels.runtime import get_runtime
from tests.kernels.test_runtime import negations

def work(counts):
    global model
    assert model.run({"x": np.ones((10**5, 2), "f")})["y"].max() == 3
    model = None
    for count in counts:
        get_runtime().run(negations(count), np.float32([1]), threaded=True)
    together = threading.Barrier(3, timeout=20)
    get_runtime().workers.for_each(lambda _: together.wait(), range(3))
    return tensorserve.avg_pool3d(np.ones((4, 32, 64, 64), "f"), 3).mean().round(3)

path = pathlib.Path(sys.argv[1])
model = get_runtime().load_model(path)
work(range(1, 4))
model = get_runtime().load_model(path)
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(work, [range(4, 30)]).get(30) == 1
if not (child := os.fork()):
    __import__("signal").alarm(30)
    sys.exit(0)
assert os.waitpid(child, 0)[1] == 0
"""


def test_a_forked_child_computes_on_all_threads_and_exits(request, tmp_path):
    write_scaler(tmp_path, 3)
    command = [sys.executable, "-c", FORKS, tmp_path / "1/model.onnx"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=request.config.rootpath)
    assert result.returncode == 0, result.stderr
