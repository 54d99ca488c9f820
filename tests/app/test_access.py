"""Who may call, and how the server is reached: origins, hosts, prefixes and TLS."""

import ssl

import grpc
import httpx
import pytest
import tritonclient.grpc
import trustme
from starlette.testclient import TestClient

from tensorserve.http.application import create_app
from tensorserve.settings import Settings
from tests.processes import free_port, running_server

SMALL = {"equation": "i,i", "operands": [[1, 2], [3, 4]]}


def client(**settings):
    return TestClient(create_app(Settings(**settings)), "http://127.0.0.1:8000")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:9"}, 403),
        ({"Origin": "http://127.0.0.1:8000"}, 200),
        ({"Origin": "http://127.0.0.1:9", "Sec-Fetch-Site": "same-site"}, 403),
        ({"Origin": "https://127.0.0.1:8000", "Sec-Fetch-Site": "cross-site"}, 403),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Origin": "http://proxy.example", "X-Forwarded-Host": "proxy.example"}, 200),
        ({"Origin": "http://proxy.example", "Tensorserve-Page": "1"}, 200),
    ],
)
def test_only_the_servers_own_pages_may_post(headers, status):
    own = client(model_control=True)
    assert own.post("/v1/einsum", json=SMALL, headers=headers).status_code == status
    unload = own.post("/v2/repository/models/waveflow/unload", headers=headers)
    assert unload.status_code == status


def test_allowed_origins_get_cors_for_answers_and_errors():
    own = client(cors_origins="https://App.example:443/, http://b.example:3000", api_key="k")
    preflight = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization, tensorserve-page",
    }
    page = {"Origin": "https://app.example", "Sec-Fetch-Site": "cross-site"}
    assert own.options("/v1/einsum", headers=page | preflight).status_code == 200
    for key, status in (("k", 200), ("wrong", 401)):
        response = own.post(
            "/v1/einsum", json=SMALL, headers=page | {"Authorization": f"Bearer {key}"}
        )
        assert response.status_code == status
        assert response.headers["Access-Control-Allow-Origin"] == "https://app.example"
        assert "Tensorserve-Seed" in response.headers["Access-Control-Expose-Headers"]
    for server in (own, client()):
        refused = server.options("/v1/einsum", headers={"Origin": "https://c.example"} | preflight)
        assert refused.is_error and "Access-Control-Allow-Origin" not in refused.headers


@pytest.mark.parametrize(
    ("settings", "answered", "refused"),
    [
        ({}, ["localhost:1", "[::1]:8000", "a.localhost", "LOCALHOST."], ["127.0.0.1.example"]),
        ({"host": "0.0.0.0"}, ["any.example"], []),
        ({"allowed_hosts": "*"}, ["any.example"], []),
        (
            {"host": "0.0.0.0", "allowed_hosts": "a.example,*.b.example"},
            ["a.example:80", "x.b.example", "localhost"],
            ["x.a.example", "xb.example"],
        ),
    ],
)
def test_hosts(settings, answered, refused):
    own = client(**settings)
    for host in answered + refused:
        response = own.get("/v2", headers={"Host": host})
        assert response.status_code == (200 if host in answered else 403), host
        assert own.get("/v2/health/live", headers={"Host": host}).is_success


def test_a_real_server_on_loopback_refuses_a_foreign_host(server):
    refused = server.get("/v1/models", headers={"Host": "rebound.example"})
    assert (refused.status_code, "ALLOWED_HOSTS" in refused.text) == (403, True)


@pytest.mark.parametrize("prefix", ["/ml", "/v1"])
@pytest.mark.parametrize("stripped", [True, False])
def test_everything_works_under_a_prefix(prefix, stripped):
    own, at = client(root_path=f"{prefix}/", api_key="k"), "" if stripped else prefix
    for path in ("/", "/docs", "/openapi.json", "/static/page.js", "/docs-static/swagger-ui.css"):
        assert own.get(at + path).status_code == 200, path
    assert own.get(f"{at}/v2/health/live").json() == {"live": True}
    assert own.post(f"{at}/v1/einsum", json=SMALL).status_code == 401
    own.headers["Authorization"] = "Bearer k"
    assert own.post(f"{at}/v1/einsum", json=SMALL).json()["output"]["data"] == 11
    assert own.post(f"{at}/v2/models/einsum/infer", json={"inputs": []}).status_code == 400


def test_an_application_computes_with_its_own_settings():
    refused = client(max_result_bytes=4).post("/v1/einsum", json=SMALL)
    assert (refused.status_code, "MAX_RESULT_BYTES" in refused.text) == (413, True)


def test_tls_and_the_key_guard_both_transports(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    authority.cert_pem.write_to_path(tmp_path / "authority")
    certificate = authority.issue_cert("127.0.0.1")
    certificate.private_key_pem.write_to_path(tmp_path / "key")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "chain")
    files = {"tls_cert_file": tmp_path / "chain", "tls_key_file": tmp_path / "key"}
    with running_server(tls=context, grpc_port=free_port(), api_key="k", **files) as server:
        key = {"authorization": "Bearer k"}
        large = {"equation": "i,j", "operands": [[1] * 999] * 2}
        assert (
            server.post("/v1/einsum", json=large, headers=key).json()["output"]["shape"]
            == [999] * 2
        )
        with pytest.raises(httpx.TransportError):
            httpx.get(f"http://{server.address}/v2/health/live", trust_env=False)
        options = {"ssl": True, "root_certificates": str(tmp_path / "authority")}
        with tritonclient.grpc.InferenceServerClient(server.grpc_address, **options) as secure:
            assert secure.is_server_ready()
            assert secure.get_server_metadata(headers=key).name == "tensorserve"
            for call in (secure.get_server_metadata, lambda: secure.infer("einsum", [])):
                with pytest.raises(Exception, match=str(grpc.StatusCode.UNAUTHENTICATED)):
                    call()
        with (
            tritonclient.grpc.InferenceServerClient(server.grpc_address) as plain,
            pytest.raises(Exception, match="UNAVAILABLE"),
        ):
            plain.is_server_live()
