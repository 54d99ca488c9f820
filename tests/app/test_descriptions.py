"""What the web page makes its forms from."""

import pytest

from tests.makers import write_gru, write_scaler
from tests.processes import running_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("described")
    for version in (1, 2):
        write_scaler(root / "scale", 2, version, "version_policy { all {} }")
    write_gru(root / "gru")
    with running_server(model_repository=root, api_key="key") as running:
        running.client.headers["Authorization"] = "Bearer key"
        yield running


def test_a_model_is_described_by_version_and_only_with_the_key(server):
    assert server.get("/v1/models/scale").json()["version"] == "2"
    described = server.get("/v1/models/scale/versions/1").json()
    [[x]] = (task["inputs"] for task in described["tasks"])
    assert (described["version"], x["name"], x["dtype"], x["shape"]) == (
        "1",
        "x",
        "float32",
        [-1, 2],
    )
    assert server.get("/v1/models/absent").status_code == 404
    assert server.get("/v1/models/scale", headers={"Authorization": ""}).status_code == 401


def test_a_task_has_its_groups_and_parameters(server):
    [task] = server.get("/v1/models/gru").json()["tasks"]
    assert [member["name"] for member in task["inputs"][0]["members"]] == ["h"]
    assert task["parameters"]["properties"]["beam_size"]["type"] == "integer"
