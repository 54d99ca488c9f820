"""What ordinary and careless HTTP clients do."""

import http.client
import io
import json
import shutil
import socket
import subprocess
import wave
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

from tests.makers import npy, random_mel
from tests.processes import running_server, wait_until

SMALL = {"equation": "i,i", "operands": [[1, 2], [3, 4]]}
SYNTHESIZE = "/v1/models/waveflow/synthesize"
NPY = "Content-Type: application/x-npy\r\nAccept: application/x-npy\r\n"
LIVE = b"GET /v2/health/live HTTP/1.1\r\nHost: localhost\r\n\r\n"


def post(path, body, headers=NPY, length=None, version="1.1"):
    head = f"POST {path} HTTP/{version}\r\nHost: localhost\r\n{headers}"
    return f"{head}Content-Length: {length or len(body)}\r\n\r\n".encode() + body


def read_response(file):
    status = int(file.readline().split()[1])
    return status, file.read(int(http.client.parse_headers(file)["Content-Length"]))


def in_flight(server):
    return server.metric("tensorserve_requests_in_flight")


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
@pytest.mark.parametrize("options", [[], ["-H", "Transfer-Encoding: chunked"]])
def test_curl_offering_http2(server, options):
    command = ["curl", "-sS", "--http2", *options, "-d", json.dumps(SMALL)]
    twice = subprocess.check_output([*command, *[f"{server.url}/v1/einsum"] * 2], text=True)
    assert twice.count('"data":11') == 2


def test_an_offer_to_upgrade_changes_nothing_however_it_is_cut(server):
    offer = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMA\r\n"
    request = post("/v1/einsum", json.dumps(SMALL).encode(), offer)
    with server.connect() as connection, connection.makefile("rb") as file:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for cut in (40, request.index(b"{"), len(request) - 3):
            connection.sendall(request[:cut])
            server.get("/v2/health/live")
            connection.sendall(request[cut:] + request)
            assert [b'"data":11' in read_response(file)[1] for _ in range(2)] == [True, True]
        connection.sendall(b"CONNECT localhost:1 HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert read_response(file)[0] == 400


def test_http_1_0_gets_a_stream_without_chunk_markers(server):
    path, body = f"{SYNTHESIZE}?stream=true&seed=1", npy(random_mel(70))
    with server.connect() as connection:
        connection.sendall(post(path, body, version="1.0"))
        content = connection.makefile("rb").read().partition(b"\r\n\r\n")[2]
    assert (
        content
        == server.post(path, content=body, headers={"Content-Type": "application/x-npy"}).content
    )
    with wave.open(io.BytesIO(content)) as file:
        assert len(content) == 44 + 2 * file.getnframes()


def test_a_deep_pipeline_is_answered_in_order(server):
    requests = [post("/v1/einsum?equation=i-%3E", npy(np.array([n, 0]))) for n in range(300)]
    with server.connect() as connection, connection.makefile("rb") as file:
        connection.sendall(b"".join(requests))
        assert [np.load(io.BytesIO(read_response(file)[1])) for _ in requests] == list(range(300))


@pytest.mark.parametrize("followers", [1, 3])
def test_work_stops_when_a_client_that_pipelines_leaves(server, followers):
    reason = 'tensorserve_failures_total{model="waveflow",reason="disconnected"'
    before = server.metric(reason)
    with server.connect() as connection:
        connection.sendall(post(SYNTHESIZE, npy(random_mel(4000))))
        wait_until(lambda: server.metric("tensorserve_bytes_in_flight") > 10**8)
        for _ in range(followers):
            connection.sendall(LIVE)
            server.get("/v2/health/live")
    wait_until(lambda: in_flight(server) == 0)
    assert server.metric(reason) == before + 1


@pytest.fixture(scope="module")
def small():
    limits = {"max_requests": 4, "max_bytes_in_flight": "2GiB"}
    with running_server(transfer_timeout=4, min_transfer_rate="1GB", **limits) as server:
        yield server


@pytest.mark.parametrize(("padding", "count"), [(11, 400), (60, 1)], ids=["48 KB", "7 MB"])
def test_clients_that_never_read_keep_nobody_out_and_lose_their_connections(small, padding, count):
    path = f"/v1/avg_pool3d?pad_mode=pad&padding={padding}"
    requests = post(path, npy(np.ones((1, 1, 1, 1), np.float32))) * count
    with ExitStack() as stack:
        connections = [stack.enter_context(small.connect()) for _ in range(6)]
        for connection in connections:
            connection.sendall(requests)
            connection.recv(1, socket.MSG_PEEK)
        assert small.post("/v1/einsum", json=SMALL).status_code == 200
        ports = {connection.getsockname()[1] for connection in connections}
        process = psutil.Process(small.process.pid)
        wait_until(
            lambda: (
                not ports & {each.raddr.port for each in process.net_connections() if each.raddr}
            )
        )
    wait_until(lambda: in_flight(small) == 0)


def test_uploads_that_only_declare_their_size_take_no_memory_and_yield_their_places(small):
    with ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(small.connect()).sendall(post("/v1/einsum", b"", length=2**30))
        wait_until(lambda: in_flight(small) == 4)
        assert small.metric("tensorserve_bytes_in_flight") == 0
        wait_until(lambda: small.post("/v1/einsum", json=SMALL).is_success)
        assert in_flight(small) == 3
