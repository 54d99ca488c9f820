import pytest
from hypothesis import HealthCheck, settings

from tensorserve.kernels.runtime import (
    Runtime,
    RuntimeConfig,
    Target,
    costs,
    get_runtime,
    use_runtime,
)
from tensorserve.kernels.runtime.costs import shuffle as shuffle_costs
from tensorserve.kernels.runtime.gpu import MAX_GPU_RANK

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--device", default="cpu", choices=["cpu", "cuda", "webgpu"], help="where tests compute"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs only with `--device cuda` or `--device webgpu`")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--device") == "cpu":
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("gpu")])
        items[:] = [x for x in items if not x.get_closest_marker("gpu")]


@pytest.fixture(scope="session", autouse=True)
def device(request):
    name = request.config.getoption("--device")
    with pytest.MonkeyPatch.context() as patch, use_runtime(Runtime(RuntimeConfig(device=name))):
        patch.setenv("TENSORSERVE_DEVICE", name)
        yield name


@pytest.fixture(params=["whole", "tiled", "plain"])
def lowering(request, device, monkeypatch):
    """Run a test as small inputs run, cut up as large ones are, and as a GPU is given them."""
    if request.param == "whole":
        yield get_runtime()
        return
    # A thread count that nothing else uses keeps these plans apart in the caches.
    runtime = Runtime(RuntimeConfig(device=device, threads=3))
    if device == "cpu" and request.param == "plain":
        runtime.target = Target(tiled=False, max_rank=MAX_GPU_RANK)
    monkeypatch.setattr(costs, "TILE_BYTES", 256)
    monkeypatch.setattr(costs, "PARALLEL_NANOSECONDS", 1)
    monkeypatch.setattr(costs, "PIECE_NANOSECONDS", 1)
    monkeypatch.setattr(shuffle_costs, "FEW_BLOCKS", 0)
    with use_runtime(runtime):
        yield runtime
