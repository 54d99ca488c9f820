"""Overload, deadlines, limits, access and shutdown, on real processes."""

import gzip
import json
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import httpx
import numpy as np
import psutil
import pytest

import tensorserve
from tensorserve.server.uvicorn_internals import MAX_HEAD_BYTES
from tests.makers import binary_request, npy, random_mel, write_onnx
from tests.processes import TENSORSERVE, free_port, running_server, wait_until

NPY = {"Content-Type": "application/x-npy", "Accept": "application/x-npy"}
SMALL = {"json": {"equation": "i,i", "operands": [[1, 2], [3, 4]]}}
SYNTHESIZE = "/v1/models/waveflow/synthesize"
LONG_MEL = npy(random_mel(4000))
"""Long enough to be still running whenever a test looks."""


def in_flight(server):
    return server.metric("tensorserve_requests_in_flight")


@contextmanager
def posted(server, path, body, length=None):
    """Send a request and leave its response unread."""
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/x-npy\r\n"
        connection.sendall(f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body)
        yield connection


@pytest.fixture(scope="module")
def tight():
    limits = {
        "max_requests": 6,
        "max_long_requests": 4,
        "max_body_bytes": "8MB",
        "max_inflated_bytes": "9MB",
    }
    with running_server(
        max_rank=6,
        threads=1,
        transfer_timeout=1,
        max_intermediate_bytes="2GB",
        max_bytes_in_flight="8GB",
        **limits,
    ) as server:
        yield server


def test_long_work_leaves_room_and_stops_when_its_clients_leave(tight):
    with ExitStack() as clients:
        for _ in range(4):
            clients.enter_context(posted(tight, SYNTHESIZE, LONG_MEL))
        wait_until(lambda: tight.metric("tensorserve_bytes_in_flight") > 3 * 10**9)
        refused = tight.post(SYNTHESIZE, content=npy(random_mel(300)), headers=NPY)
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        assert tight.get("/v2/health/live").json() == {"live": True}
        assert tight.post("/v1/einsum", **SMALL).json()["output"]["data"] == 11
    wait_until(lambda: in_flight(tight) == 0)
    assert tight.metric('tensorserve_failures_total{model="waveflow",reason="disconnected"') == 4
    assert tight.metric("tensorserve_bytes_in_flight") == 0


def test_a_full_server_refuses_and_slow_uploads_lose_their_places(tight):
    with ExitStack() as clients:
        stalled = [clients.enter_context(posted(tight, "/v1/einsum", b"x", 99)) for _ in range(7)]
        statuses = sorted(connection.recv(12)[-3:] for connection in stalled)
    assert statuses == [b"408"] * 6 + [b"503"]
    assert tight.post("/v1/einsum", **SMALL).status_code == 200


def closed_by_server(connection):
    """Read to the end. A reset also counts, since unread bytes of ours may cause one."""
    received = b""
    with suppress(ConnectionError):
        while chunk := connection.recv(4096):
            received += chunk
    return received


@pytest.mark.parametrize("answered_before", [False, True])
@pytest.mark.parametrize("unfinished", [b"POST /v1/einsum HTTP/1.1\r\nHost: lo", b"\r\n"])
def test_headers_that_never_end_lose_their_connection(tight, answered_before, unfinished):
    with socket.create_connection(("127.0.0.1", tight.port), timeout=20) as connection:
        if answered_before:
            connection.sendall(b"GET /v2/health/live HTTP/1.1\r\nHost: localhost\r\n\r\n")
            assert connection.recv(4096).endswith(b'{"live":true}')
        connection.sendall(unfinished)
        assert closed_by_server(connection) == b""


def test_headers_may_come_in_parts_and_an_idle_connection_outlasts_their_deadline(tight):
    with socket.create_connection(("127.0.0.1", tight.port), timeout=20) as connection:
        for pause in (2.5, 0):
            connection.sendall(b"GET /v2/health/live HTTP/1.1\r\nHo")
            time.sleep(0.05)
            connection.sendall(b"st: localhost\r\n\r\n")
            assert connection.recv(4096).endswith(b'{"live":true}')
            time.sleep(pause)


def test_a_connection_that_never_speaks_is_closed_and_huge_headers_are_refused():
    with running_server(keep_alive_timeout=1) as server:
        address = ("127.0.0.1", server.port)
        with socket.create_connection(address, timeout=20) as connection:
            assert closed_by_server(connection) == b""
        with socket.create_connection(address, timeout=20) as connection:
            connection.sendall(b"GET / HTTP/1.1\r\nX: ".ljust(MAX_HEAD_BYTES + 1, b"x"))
            assert b"headers are over" in closed_by_server(connection)


def test_deadlines_stop_running_work(tight):
    headers = NPY | {"Tensorserve-Timeout": "0.2"}
    assert tight.post(SYNTHESIZE, content=LONG_MEL, headers=headers).status_code == 504
    request = binary_request({"mel": random_mel(4000)}, timeout=200_000)
    assert tight.post("/v2/models/waveflow/infer", **request).status_code == 504


def clique(size, labels):
    """Every pair of labels as an operand, which no order makes cheap."""
    terms = [a + b for i, a in enumerate(labels) for b in labels[i + 1 :]]
    tensors = {term: np.ones((size, size), bool) for term in terms}
    return binary_request(tensors, equation=",".join(terms) + "->")


@pytest.mark.parametrize(
    ("path", "make", "setting"),
    [
        ("/v1/einsum", lambda: {"content": bytes(9_000_000)}, "MAX_BODY_BYTES"),
        ("/v1/einsum", lambda: {"content": iter([bytes(10**6)] * 9)}, "MAX_BODY_BYTES"),
        (
            "/v1/einsum",
            lambda: {
                "content": gzip.compress(bytes(10**7)),
                "headers": {"Content-Encoding": "gzip"},
            },
            "MAX_INFLATED_BYTES",
        ),
        (
            "/v1/shuffle_dim?axis=0",
            lambda: {"content": npy(np.ones([1] * 7)), "headers": NPY},
            "MAX_RANK",
        ),
        ("/v2/models/einsum/infer", lambda: clique(200, "abcdef"), "MAX_INTERMEDIATE_BYTES"),
        (
            SYNTHESIZE,
            lambda: {"content": npy(random_mel(40_000).astype("f2")), "headers": NPY},
            "MAX_INTERMEDIATE_BYTES",
        ),
    ],
)
def test_a_refusal_names_its_setting(tight, path, make, setting):
    response = tight.post(path, **make())
    assert (response.status_code, setting in response.text) == (413, True), response.text


def test_one_huge_result_does_not_get_later_requests_refused(tmp_path):
    write_onnx(tmp_path / "grow", "g (int64[1] n) => (float[M] y) { y = ConstantOfShape(n) }")
    with running_server(model_repository=tmp_path, max_json_bytes="1MB") as server:
        for size, status in ((10**6, 413), (3, 200)) * 2:
            assert server.post("/v1/models/grow/infer", json={"n": [size]}).status_code == status


def test_estimated_work_is_limited_for_each_chunk_of_a_stream():
    with running_server(max_work=1e11) as server:
        request = {"content": npy(random_mel(1000)), "headers": NPY}
        assert "MAX_WORK" in server.post(SYNTHESIZE, **request).json()["error"]
        assert server.post(f"{SYNTHESIZE}?stream=true", **request).status_code == 200


def test_a_failure_in_mid_stream_does_not_look_finished():
    request = {"content": LONG_MEL, "headers": NPY}
    with (
        running_server(drain_timeout=0, threads=1) as server,
        server.client.stream("POST", f"{SYNTHESIZE}?stream=true", **request) as response,
    ):
        assert response.status_code == 200
        server.process.terminate()
        with pytest.raises(httpx.RemoteProtocolError, match="incomplete"):
            response.read()


def test_threads_do_not_multiply_with_shapes(tight):
    for size in range(2, 60):
        request = binary_request(
            {"x": np.ones((1, 4, size, 64), np.float32)}, kernel_size=f"1,{size},3"
        )
        assert tight.post("/v2/models/avg_pool3d/infer", **request).status_code == 200
    sessions = tight.metric("tensorserve_session_cache_sessions")
    assert psutil.Process(tight.process.pid).num_threads() < 24 + 5 * psutil.cpu_count()
    assert 0 < sessions < 58


def test_sigterm_finishes_accepted_work_and_exits_0():
    body = npy(random_mel(30))
    with running_server() as server, posted(server, SYNTHESIZE, body[:-1], len(body)) as accepted:
        wait_until(lambda: in_flight(server))
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.get("/v2/health/ready").status_code == 503)
        wait_until(lambda: server.post("/v1/einsum", **SMALL).status_code == 503)
        assert server.get("/v2/health/live").status_code == 200
        accepted.sendall(body[-1:])
        head, _, content = accepted.makefile("rb").read().partition(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 200")
        assert json.loads(content)["audio"]["shape"] == [30 * 256 - 272]
        assert server.process.wait(30) == 0


def test_work_cut_off_by_the_drain_timeout_fails_visibly():
    with running_server(drain_timeout=0.1) as server, posted(server, SYNTHESIZE, LONG_MEL) as cut:
        wait_until(lambda: in_flight(server))
        server.process.terminate()
        assert cut.recv(12) == b"HTTP/1.1 503"
        assert server.process.wait(30) == 0
        assert "cutting off 1 requests" in server.log


def test_the_api_key_guards_all_but_health_and_static_pages():
    with running_server(api_key="s3cret", access_log=True, log_json=True) as server:
        for path in ("/", "/docs", "/openapi.json", "/static/page.js", "/v2/health/live"):
            assert server.get(path).status_code == 200
        assert "http" not in server.get("/docs").text
        for path in ("/metrics", "/v2", "/v1/models", "/v2/models/einsum", "/static/%2e%2e/cli.py"):
            assert server.get(path).status_code == 401
        assert server.get("/v2", headers={"Authorization": "Bearer s3cre"}).status_code == 401
        headers = {"Authorization": "Bearer s3cret", "X-Request-Id": "mine-1"}
        response = server.post("/v1/einsum", headers=headers, **SMALL)
        assert (response.status_code, response.headers["X-Request-Id"]) == (200, "mine-1")
        assert "compute;dur=" in response.headers["Server-Timing"]
        assert (
            server.post("/v2/repository/models/waveflow/unload", headers=headers).status_code == 403
        )
        server.get("/%0Aforged")
        wait_until(lambda: "forged" in server.log)
        entries = [json.loads(line) for line in server.log.splitlines()]
        mine = next(entry for entry in entries if entry.get("request_id") == "mine-1")
        assert (mine["worker"], mine["model"], mine["version"]) == (1, "einsum", "1")
        assert any(entry.get("reason") == "unauthorized" for entry in entries)
        assert entries[0]["message"] == f"Starting tensorserve {tensorserve.__version__}"
        assert "s3cre" not in server.log


def test_cuda_is_refused_where_it_does_not_work(device):
    if device == "cuda":
        pytest.skip("this machine has a GPU")
    command = [*TENSORSERVE, "serve", "--device", "cuda", "--port", str(free_port())]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, "cannot use CUDA" in result.stderr) == (1, True)
