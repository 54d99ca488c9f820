"""Starting, loading and unloading models, with one worker and with several."""

import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import numpy as np
import psutil
import pytest

from tensorserve.dataplane.snapshots import Snapshots
from tests.makers import write_onnx, write_scaler
from tests.processes import running_server, wait_until

ONES = {"x": [[1, 1]]}
SMALL = {"equation": "i,i", "operands": [[1, 2], [3, 4]]}


def test_a_reload_fails_no_request_and_a_failed_one_changes_nothing(tmp_path):
    write_scaler(tmp_path / "scale", 1)
    request = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1, 2], "data": [1, 1]}]}
    with running_server(model_repository=tmp_path, model_control=True) as server:

        def factor():
            return server.post("/v2/models/scale/infer", json=request).json()["outputs"][0]["data"][
                0
            ]

        def control(name, action, **body):
            return server.post(f"/v2/repository/models/{name}/{action}", json=body).status_code

        done = threading.Event()
        with ThreadPoolExecutor(1) as pool:
            seen = pool.submit(lambda: [factor() for _ in iter(done.is_set, True)])
            try:
                for version in range(2, 8):
                    write_scaler(tmp_path / "scale", version, version)
                    assert control("scale", "load") == 200
            finally:
                done.set()
        assert seen.result() == sorted(seen.result())
        (tmp_path / "scale" / "7" / "model.onnx").write_bytes(b"broken")
        assert (control("scale", "load"), factor()) == (400, 7)
        assert control("scale", "load", parameters={"file:1/model.onnx": ""}) == 400
        assert [control("einsum", "unload"), control("%2E%2E", "load")] == [400, 404]
        assert control("scale", "unload") == 200
        assert server.post("/v2/models/scale/infer", json=request).status_code == 404
        assert server.get("/v2/health/ready").status_code == 200


def test_a_model_that_fails_at_the_start_keeps_the_server_unready(tmp_path):
    (tmp_path / "broken" / "1").mkdir(parents=True)
    with running_server("/v1/models", model_repository=tmp_path) as server:
        assert server.get("/v2/health/ready").status_code == 503
        assert "no model.onnx" in server.get("/v2/models/broken").text


def test_a_bare_model_file_is_explained(tmp_path):
    write_scaler(tmp_path / "scale", 2)
    shutil.move(tmp_path / "scale" / "1" / "model.onnx", tmp_path)
    shutil.rmtree(tmp_path / "scale")
    with running_server("/v1/models", model_repository=tmp_path) as server:
        assert server.get("/v2/health/ready").status_code == 503
        assert "REPOSITORY/NAME/1/model.onnx" in server.log


def test_a_broken_version_leaves_the_others_and_a_stored_model_keeps_a_new_name(tmp_path):
    for version in (1, 2):
        write_scaler(tmp_path / "scale", version, version)
    (tmp_path / "scale" / "2" / "model.onnx").write_bytes(b"broken")
    write_scaler(tmp_path / "pool", 7)
    with running_server(model_repository=tmp_path) as server:
        assert server.post("/v1/models/scale/infer", json=ONES).json()["y"]["data"] == [[1, 1]]
        assert "version 2" in server.get("/v2/models/scale/versions/2").json()["error"]
        index = server.post("/v2/repository/index").json()
        states = [(row["version"], row["state"]) for row in index if row["name"] == "scale"]
        assert states == [("1", "READY"), ("2", "UNAVAILABLE")]
        assert server.post("/v1/models/pool/infer", json=ONES).json()["y"]["data"] == [[7, 7]]
        write_scaler(tmp_path / "scale", 2, 2)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: server.get("/v2/models/scale/versions/2").is_success)


def test_the_voice_can_be_replaced_and_the_first_operations_cannot(tmp_path):
    for name in ("waveflow", "einsum"):
        write_scaler(tmp_path / name, 2)
    with running_server(model_repository=tmp_path) as server:
        platforms = [
            server.get(f"/v2/models/{name}").json()["platform"] for name in ("waveflow", "einsum")
        ]
        assert platforms == ["onnxruntime_onnx", "tensorserve"]


def write_endless(folder):
    write_onnx(
        folder,
        """g (float[1] x) => (float[1] y) {
            y = Loop(forever, yes, x)
                <body = b (int64 i, bool c, float[1] v) => (bool d, float[1] w) {
                d = Identity(c)  w = Neg(v) }> }""",
        'model_warmup { name: "w" inputs { key: "x" value { data_type: TYPE_FP32 dims: 1 '
        "zero_data: true } } }",
        forever=np.array(2**62),
        yes=np.array(True),
    )


def test_an_endless_warm_up_holds_up_neither_other_models_nor_sigterm(tmp_path):
    write_endless(tmp_path / "endless")
    write_scaler(tmp_path / "scale", 2)
    with running_server(
        "/v2/models/scale/ready", model_repository=tmp_path, max_requests=2
    ) as server:
        assert "Still loading 'endless'" in server.log
        assert server.get("/v2/health/ready").status_code == 503
        late = server.post(
            "/v1/models/endless/infer", json={"x": [1]}, headers={"Tensorserve-Timeout": "0.1"}
        )
        assert late.status_code == 504
        with ThreadPoolExecutor(2) as pool:
            waiting = [
                pool.submit(
                    server.post,
                    "/v1/models/endless/infer",
                    json={"x": [1]},
                    headers={"Tensorserve-Timeout": "2"},
                )
                for _ in range(2)
            ]
            wait_until(lambda: server.metric("tensorserve_requests_in_flight") == 2)
            assert server.post("/v1/models/endless/infer", json={"x": [1]}).status_code == 503
            assert server.post("/v1/models/scale/infer", json=ONES).status_code == 200
        assert sorted(each.result().status_code for each in waiting) == [503, 504]
        server.process.terminate()
        assert server.process.wait(20) == 0


def test_a_load_that_takes_too_long_fails_with_its_cause(tmp_path):
    write_endless(tmp_path / "endless")
    with running_server("/v1/models", model_repository=tmp_path, model_load_timeout=1) as server:
        assert "MODEL_LOAD_TIMEOUT" in server.get("/v2/models/endless").json()["error"]


def test_a_repository_may_be_mounted_late(tmp_path):
    root = tmp_path / "models"
    with running_server("/v2/health/live", model_repository=root, wait_for_models=True) as server:
        assert server.get("/v2/health/ready").status_code == 503
        write_scaler(root / "scale", 3)
        assert server.post("/v1/models/scale/infer", json=ONES).json()["y"]["data"] == [[3, 3]]
        wait_until(lambda: server.get("/v2/health/ready").is_success)


def test_a_snapshot_has_the_selected_versions_and_keeps_links_as_links(tmp_path):
    model, home = tmp_path / "repository" / "m", tmp_path / "home"
    for version in (1, 2):
        write_scaler(model, version, version, "version_policy { latest { num_versions: 1 } }")
    (tmp_path / "outside").write_text("weights")
    (model / "2" / "link").symlink_to("../../../outside")
    (model / "2" / "up").symlink_to(tmp_path)
    home.mkdir()
    snapshots = Snapshots(home)
    copy = snapshots.take(model)
    (tmp_path / "outside").write_text("changed")
    assert sorted(path.name for path in copy.iterdir()) == ["2", "config.pbtxt"]
    assert (copy / "2" / "link").read_text() == "weights"
    assert not (copy / "2" / "link").resolve().is_relative_to(copy)
    snapshots.remove(copy)
    assert not any(home.iterdir())


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    root = tmp_path_factory.mktemp("fleet")
    write_scaler(root / "scale", 1)
    with running_server(model_repository=root, model_control=True, workers=2) as server:
        # Each request gets a connection of its own, and so may reach either worker.
        server.client.headers["Connection"] = "close"
        server.folder = root / "scale"
        yield server
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log


def factor(server):
    """None where the request was lost with its worker."""
    with suppress(httpx.TransportError):
        response = server.post("/v1/models/scale/infer", json=ONES)
        return response.json()["y"]["data"][0][0] if response.is_success else response.status_code


def from_every_worker(server):
    """A stopped worker accepts nothing, so the other one answers."""
    answers, workers = set(), server.workers()
    assert len(workers) == 2
    for worker in workers:
        worker.suspend()
        try:
            answers.add(factor(server))
        finally:
            worker.resume()
    return answers


@contextmanager
def under_load(server):
    """Yields each change in the answers, with lost requests left out. Only a kill may lose one."""
    done, changes, lost = threading.Event(), [factor(server)], []

    def ask():
        while not done.wait(0.005):
            if (answer := factor(server)) is None:
                lost.append(answer)
            elif answer != changes[-1]:
                changes.append(answer)

    deaths = server.log.count("ended with the status")
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask)
        try:
            yield changes
            expected = factor(server)
            wait_until(lambda: changes[-1] == expected)
        finally:
            done.set()
    asking.result()
    assert len(lost) <= server.log.count("ended with the status") - deaths


@contextmanager
def worker_killed(server, delay=0.0):
    ready, victim = server.log.count("] Ready"), server.workers()[-1]
    timer = threading.Timer(delay, victim.kill)
    timer.start()
    yield
    timer.join()
    wait_until(lambda: server.log.count("] Ready") > ready)


def control(server, action):
    """Until it has succeeded: a worker's death may lose the call, or call the load off."""

    def attempt():
        with suppress(httpx.TransportError):
            response = server.post(f"/v2/repository/models/scale/{action}")
            assert response.is_success or "a worker died" in response.text, response.text
            return response.is_success

    wait_until(attempt)


def hang_up(server):
    reloads = server.log.count("Reloaded the repository")
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: server.log.count("Reloaded the repository") > reloads)


def serve_only(server, *versions):
    shutil.rmtree(server.folder)
    for version in versions:
        write_scaler(server.folder, version, version)
    control(server, "load")


def test_a_rollout_and_a_rollback_reach_all_workers_at_once_despite_a_kill(fleet):
    serve_only(fleet, 1)
    with under_load(fleet) as changes:
        for version in (2, 3):
            write_scaler(fleet.folder, version, version)
            with worker_killed(fleet, delay=0.02 * (version - 2) + 0.01):
                control(fleet, "load")
        (fleet.folder / "config.pbtxt").write_text("version_policy { specific { versions: 1 } }")
        with worker_killed(fleet, delay=0.01):
            control(fleet, "load")
    assert changes == [1, 2, 3, 1]
    assert from_every_worker(fleet) == {1}


def test_a_replacement_serves_what_its_siblings_do_whatever_the_folder_holds(fleet):
    serve_only(fleet, 4)
    write_scaler(fleet.folder, 5, 5)
    shutil.rmtree(fleet.folder / "4")
    with under_load(fleet) as changes, worker_killed(fleet):
        pass
    assert changes == [4]
    assert from_every_worker(fleet) == {4}


def test_sighup_takes_a_good_version_and_keeps_it_beside_a_corrupt_one(fleet):
    serve_only(fleet, 6)
    with under_load(fleet) as changes:
        write_scaler(fleet.folder, 7, 7)
        hang_up(fleet)
        write_scaler(fleet.folder, 8, 8)
        (fleet.folder / "8" / "model.onnx").write_bytes(b"corrupt")
        with worker_killed(fleet, delay=0.01):
            hang_up(fleet)
    assert changes == [6, 7]
    assert from_every_worker(fleet) == {7}
    refused = fleet.post("/v2/repository/models/scale/load")
    assert (refused.status_code, "version 8" in refused.text) == (400, True)


def test_an_unload_holds_in_all_workers_and_their_figures_outlive_them(fleet):
    serve_only(fleet, 9)
    assert [factor(fleet) for _ in range(10)] == [9] * 10
    [statistics] = fleet.get("/v2/models/scale/stats").json()["model_stats"]
    assert statistics["inference_count"] == 10
    with under_load(fleet) as changes, worker_killed(fleet, delay=0.005):
        control(fleet, "unload")
    hang_up(fleet)
    assert changes == [9, 404]
    assert from_every_worker(fleet) == {404}
    assert fleet.metric('tensorserve_requests_total{model="scale",status="200",version="9"') >= 10


def test_workers_end_with_a_killed_supervisor(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with running_server(workers=2) as server:
        wait_until(lambda: server.log.count("] Ready") == 2)
        workers = server.workers()
        server.process.kill()

        def gone(worker):
            with suppress(psutil.NoSuchProcess):
                return worker.status() == "zombie"
            return True

        wait_until(lambda: all(map(gone, workers)), 20)
    assert not list(tmp_path.glob("tensorserve-*"))
