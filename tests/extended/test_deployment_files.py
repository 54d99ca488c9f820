import subprocess

import pytest
import yaml

from tests.processes import ROOT, environment

pytestmark = pytest.mark.extended
MANIFESTS = ROOT / "docker" / "kubernetes"


def test_kubernetes_manifests_fit_their_schemas_and_the_drain():
    import kubernetes_validate

    documents = list(yaml.safe_load_all((MANIFESTS / "tensorserve.yaml").read_text()))
    for document in documents:
        kubernetes_validate.validate(document, "1.33", strict=True)
    pod = documents[0]["spec"]["template"]["spec"]
    drain = [int(each["value"]) for each in pod["containers"][0]["env"] if "DRAIN" in each["name"]]
    assert 0 < sum(drain) <= pod["terminationGracePeriodSeconds"] - 5

    # KServe's schema is not at hand offline, but its containers are Kubernetes' own.
    runtime = yaml.safe_load((MANIFESTS / "kserve-runtime.yaml").read_text())
    as_pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": runtime["metadata"],
        "spec": {"containers": runtime["spec"]["containers"]},
    }
    kubernetes_validate.validate(as_pod, "1.33", strict=True)


def test_the_images_pins_satisfy_the_project():
    python = environment("pins", "--no-deps", "-r", ROOT / "docker" / "requirements.txt", ROOT)
    check = subprocess.run(["uv", "pip", "check", "-p", python], capture_output=True, text=True)
    assert check.returncode == 0, check.stderr
