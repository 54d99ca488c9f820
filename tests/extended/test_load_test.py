import json
import os
import signal
import ssl
import subprocess
import sys

import numpy as np
import pytest
import trustme

from tests.makers import write_onnx, write_scaler
from tests.processes import TENSORSERVE, free_port, running_server, wait_until

pytestmark = pytest.mark.extended

SABOTAGED = """
from tensorserve.cli import app
from tensorserve.codecs import npy

write = npy.write_npz
npy.write_npz = lambda arrays: write({name: 2 * each for name, each in arrays.items()})
app()
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    write_scaler(root / "scale", 2, config="max_batch_size: 8")
    write_onnx(root / "text", "g (string[N] x) => (string[N] y) { y = Identity(x) }")
    write_onnx(root / "random", "g (float[8] x) => (float[8] y) { y = RandomUniformLike(x) }")
    return root


@pytest.fixture(scope="module")
def server(repository):
    with running_server(model_repository=repository, model_control=True) as running:
        yield running


def start(url, *options, seconds=0.5, **variables):
    command = [*TENSORSERVE, "load-test", url, "--seconds", str(seconds), *map(str, options)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, **pipes, text=True, env=os.environ | variables)


def load_test(url, *options, status=0, **variables):
    process = start(url, *options, **variables)
    out, errors = process.communicate(timeout=120)
    assert process.returncode == status and "Traceback" not in errors, out + errors
    return json.loads(out) if "--json" in options else out + errors


def test_the_mix_is_right_and_counted_as_the_server_counts_it(server):
    before = server.metric("tensorserve_requests_total")
    report = load_test(server.url, "--json", seconds=4)
    assert report["requests"] == server.metric("tensorserve_requests_total") - before
    assert report["errors"] == {} and len(report["operations"]) == 7
    assert 0 < report["p50_ms"] < report["p99_ms"]
    rate = report["requests"] / report["seconds"]
    assert report["right_per_second"] == pytest.approx(rate, rel=0.01)


def test_the_mix_notices_wrong_answers():
    with running_server(command=[sys.executable, "-c", SABOTAGED]) as server:
        report = load_test(server.url, "--json", seconds=2, status=1)
    for name in ("avg_pool3d", "einsum"):
        assert list(report["operations"][name]["errors"]) == ["wrong"]


def test_inputs_come_from_metadata_or_a_file(server, tmp_path):
    assert "scale" in load_test(server.url, "--model", "scale", "--model-version", 1)
    assert "even without load: y" in load_test(server.url, "--model", "random")
    assert load_test(server.url, "--model", "waveflow", "--parameter", "seed=1", "--json")["passed"]
    np.savez(file := tmp_path / "in.npz", x=["é", "text"])
    assert load_test(server.url, "--model", "text", "--input", file, "--json")["requests"] > 0
    assert "no strings" in load_test(server.url, "--model", "scale", "--input", file, status=1)


def test_an_answer_that_changes_under_load_is_wrong(server, repository):
    write_scaler(repository / "drift", 2)
    server.post("/v2/repository/models/drift/load").raise_for_status()

    def answered(version):
        prefix = f'tensorserve_requests_total{{model="drift",status="200",version="{version}"'
        return server.metric(prefix) > 50

    process = start(server.url, "--model", "drift", "--json", seconds=100)
    try:
        wait_until(lambda: answered(1))
        write_scaler(repository / "drift", 2.01, version=2)
        server.post("/v2/repository/models/drift/load").raise_for_status()
        wait_until(lambda: answered(2))
    finally:
        process.send_signal(signal.SIGINT)
    report = json.loads(process.communicate(timeout=30)[0])
    assert process.returncode == 1 and list(report["errors"]) == ["wrong"]


def test_refusals_of_a_full_server_are_reported_but_pass():
    with running_server(max_requests=1) as server:
        report = load_test(server.url, "--model", "waveflow", "--json")
    assert list(report["errors"]) == ["503"]


def test_the_key_and_the_certificate_are_honoured(tmp_path):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    authority.cert_pem.write_to_path(root := tmp_path / "root.pem")
    pair = tmp_path / "pair.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pair)
    with running_server(tls=trust, api_key="k", tls_cert_file=pair, tls_key_file=pair) as server:
        assert "CERTIFICATE_VERIFY_FAILED" in load_test(server.url, status=1)
        assert "set TENSORSERVE_API_KEY" in load_test(server.url, status=1, SSL_CERT_FILE=str(root))
        load_test(server.url, SSL_CERT_FILE=str(root), TENSORSERVE_API_KEY="k")


def test_mistakes_are_named(server, tmp_path):
    np.save(lone := tmp_path / "x.npy", np.ones(2))
    assert "no answer" in load_test(f"http://127.0.0.1:{free_port()}", status=1)
    assert "http://HOST:PORT" in load_test(server.address, status=2)
    assert "status 404" in load_test(server.url, "--model", "absent", status=1)
    assert "np.savez" in load_test(server.url, "--model", "scale", "--input", lone, status=1)
