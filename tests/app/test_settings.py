import pytest

from tensorserve.settings import Settings


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("TENSORSERVE_API_KEY", "", "blank"),
        ("TENSORSERVE_API_KEY", " \n", "blank"),
        ("TENSORSERVE_APIKEY", "secret", "TENSORSERVE_API_KEY"),
        ("TENSORSERVE_KEY", "secret", "TENSORSERVE_API_KEY"),
        ("TENSORSERVE_AUTH_TOKEN", "secret", "TENSORSERVE_API_KEY"),
        ("TENSORSERVE_API_KEY_FILE", "secret", "TENSORSERVE_API_KEY"),
        ("TENSOR_SERVE_API_KEY", "secret", "TENSORSERVE_API_KEY"),
        ("TENSORSERVER_API_KEY", "secret", "TENSORSERVE_API_KEY"),
        ("tensorserve_max_request", "3", "TENSORSERVE_MAX_REQUESTS"),
        ("TENSORSERVE_MODEL_REPO", "here", "TENSORSERVE_MODEL_REPOSITORY"),
        ("TENSORSERVE_CORS_ORIGINS", "example.com", "https://example.com"),
        ("TENSORSERVE_ALLOWED_HOSTS", "example.com:80", "no port"),
        ("TENSORSERVE_TLS_KEY_FILE", __file__, "TLS_CERT_FILE"),
        ("TENSORSERVE_MODEL_REPOSITORY", "absent", "no folder absent"),
    ],
)
def test_a_mistake_stops_the_start(monkeypatch, variable, value, cause):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=cause) as caught:
        Settings()
    assert "secret" not in str(caught.value)


def test_kubernetes_own_variables_and_unrelated_ones_pass(monkeypatch):
    link = "tcp://192.0.2.1:8000"
    for service in ("TENSORSERVE", "TENSORSERVE_GRPC", "TENSORSERVE_GPU"):
        for name, value in {
            "SERVICE_HOST": "192.0.2.1",
            "SERVICE_PORT": "8000",
            "SERVICE_PORT_HTTP": "8000",
            "PORT": link,
            "PORT_8000_TCP": link,
            "PORT_8000_TCP_PORT": "8000",
            "PORT_8000_TCP_PROTO": "tcp",
        }.items():
            monkeypatch.setenv(f"{service}_{name}", value)
    monkeypatch.setenv("TENSORSERVE_URL", "a script's own")
    assert (Settings().port, Settings().grpc_port) == (8000, None)
