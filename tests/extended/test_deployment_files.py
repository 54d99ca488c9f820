import os
import re
import ssl
import subprocess
import sys

import onnx
import pytest
import trustme
import yaml

from tensorserve.settings import PREFIX, Settings
from tests.makers import write_scaler
from tests.processes import (
    ROOT,
    TENSORSERVE,
    environment,
    free_port,
    launched,
    running_server,
    wait_until,
)

pytestmark = pytest.mark.extended
DOCKER = ROOT / "docker"


def documents(name):
    return list(yaml.safe_load_all((DOCKER / name).read_text()))


def settings_of(container):
    return {each["name"]: each["value"] for each in container["env"] if "value" in each}


def test_kubernetes_manifests_fit_their_schemas_and_the_drain():
    import kubernetes_validate

    manifests = documents("kubernetes/tensorserve.yaml")
    for manifest in manifests:
        kubernetes_validate.validate(manifest, "1.33", strict=True)
    pod = manifests[0]["spec"]["template"]["spec"]
    settings = settings_of(pod["containers"][0])
    assert {name.removeprefix(PREFIX).lower() for name in settings} <= Settings.model_fields.keys()
    drain = sum(int(value) for name, value in settings.items() if "DRAIN" in name)
    assert 0 < drain <= pod["terminationGracePeriodSeconds"] - 5

    # KServe's schema is not at hand offline, but its containers and volumes are Kubernetes' own.
    [runtime] = documents("kubernetes/kserve-runtime.yaml")
    spec = {key: runtime["spec"][key] for key in ("containers", "volumes")}
    as_pod = {"apiVersion": "v1", "kind": "Pod", "metadata": runtime["metadata"], "spec": spec}
    kubernetes_validate.validate(as_pod, "1.33", strict=True)

    for each in (pod, spec):
        mounts = {mount["mountPath"]: mount for mount in each["containers"][0]["volumeMounts"]}
        assert {"name": mounts["/tmp"]["name"], "emptyDir": {}} in each["volumes"]


def test_the_images_ports_are_published_everywhere():
    dockerfile = (ROOT / "Dockerfile").read_text()
    ports = [
        Settings.model_fields["port"].default,
        int(re.search(r"GRPC_PORT=(\d+)", dockerfile)[1]),
    ]
    assert f"EXPOSE {ports[0]} {ports[1]}\n" in dockerfile

    services = documents("compose.yaml")[0]["services"]
    published = {name: [p.split(":")[-2:] for p in s["ports"]] for name, s in services.items()}
    for name in ("tensorserve", "tensorserve-gpu"):
        assert [int(inner) for _, inner in published[name]] == ports
    on_the_host = [outer for pairs in published.values() for outer, _ in pairs]
    assert len(set(on_the_host)) == len(on_the_host)

    deployment, service, *_ = documents("kubernetes/tensorserve.yaml")
    [container] = deployment["spec"]["template"]["spec"]["containers"]
    named = {each["name"]: each["containerPort"] for each in container["ports"]}
    assert [named[each["targetPort"]] for each in service["spec"]["ports"]] == ports


def test_kserve_finds_the_runtime_and_it_waits_for_a_late_mount(tmp_path):
    [runtime] = documents("kubernetes/kserve-runtime.yaml")
    wanted = documents("kubernetes/kserve-service.yaml")[0]["spec"]["predictor"]["model"]
    formats = [each["name"] for each in runtime["spec"]["supportedModelFormats"]]
    assert wanted["runtime"] == runtime["metadata"]["name"]
    assert wanted["protocolVersion"] in runtime["spec"]["protocolVersions"]
    assert wanted["modelFormat"]["name"] in formats

    [container] = runtime["spec"]["containers"]
    port, mount, probe = free_port(), tmp_path / "models", container["readinessProbe"]["httpGet"]
    here = {str(probe["port"]): str(port), "/mnt/models": str(mount)}
    command = [*TENSORSERVE, *(here.get(each, each) for each in container["args"])]
    with launched(command, port, "/v2/health/live", settings_of(container)) as server:
        wait_until(lambda: "Waiting for models" in server.log)
        assert not server.answers(probe["path"])
        write_scaler(tmp_path / "image" / "scale", 2)
        mount.symlink_to(tmp_path / "image")
        wait_until(lambda: server.answers(probe["path"]))
        assert server.post("/v1/models/scale/infer", json={"x": [[1, 2]]}).is_success


@pytest.mark.skipif(os.geteuid() != 0, reason="a mount namespace needs root")
def test_models_that_only_a_sidecar_has_mounted(tmp_path):
    """For oci://, KServe links to them through the root of that container's process."""
    image, inside, link = (tmp_path / name for name in ("image", "inside", "models"))
    write_scaler(image / "scale", 2)
    graph = image / "scale" / "1" / "model.onnx"
    onnx.save(onnx.load(graph), graph, save_as_external_data=True, size_threshold=0)
    inside.mkdir()
    script = 'mount --bind "$1" "$2" && echo && exec cat'
    command = ["unshare", "--mount", "sh", "-c", script, "sh", image, inside]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as sidecar:
        if not sidecar.stdout.readline():
            pytest.skip("mounting is not allowed here")
        link.symlink_to(f"/proc/{sidecar.pid}/root{inside}")
        for workers in (1, 2):
            with running_server(
                "/v2/health/live", model_repository=link, workers=workers
            ) as server:
                answer = server.post("/v1/models/scale/infer", json={"x": [[1, 2]]})
                assert answer.is_success and answer.json()["y"]["data"] == [[2, 4]], answer.text


def test_the_health_check_copes_with_tls_a_key_and_a_prefix(tmp_path):
    authority, trust, pair = trustme.CA(), ssl.create_default_context(), tmp_path / "pair.pem"
    authority.configure_trust(trust)
    trust.check_hostname = False
    authority.issue_cert("example.com").private_key_and_cert_chain_pem.write_to_path(pair)
    settings = {
        "tls_cert_file": pair,
        "tls_key_file": pair,
        "api_key": "k",
        "root_path": "/ml",
        "model_repository": tmp_path / "models",
        "wait_for_models": True,
    }
    with running_server("/v2/health/live", tls=trust, **settings) as server:

        def check():
            variables = {f"{PREFIX}PORT": str(server.port), f"{PREFIX}TLS_CERT_FILE": str(pair)}
            command = [sys.executable, DOCKER / "healthcheck.py"]
            return subprocess.run(command, env=os.environ | variables).returncode

        assert check() == 1
        write_scaler(tmp_path / "models" / "scale", 2)
        wait_until(lambda: server.answers("/v2/health/ready"))
        assert check() == 0


def test_the_images_pins_satisfy_the_project():
    python = environment("pins", "--no-deps", "-r", DOCKER / "requirements.txt", ROOT)
    check = subprocess.run(["uv", "pip", "check", "-p", python], capture_output=True, text=True)
    assert check.returncode == 0, check.stderr
