"""The Grafana dashboard's queries, put to a real Prometheus that scrapes a real server."""

import json
import math
import re
import time

import pytest
import yaml

from tests.makers import write_scaler
from tests.processes import ROOT, free_port, launched, running_server, wait_until

pytestmark = pytest.mark.extended

DASHBOARD = json.loads((ROOT / "docker" / "grafana" / "tensorserve.json").read_text())
PANELS = {panel["title"]: panel["targets"] for panel in DASHBOARD["panels"]}
SCRAPE_SECONDS = 0.5


@pytest.fixture(scope="module")
def prometheus(tmp_path_factory):
    """It has seen two versions get two rows a request. A third of the second's have failed."""
    folder, port = tmp_path_factory.mktemp("prometheus"), free_port()
    for version in (1, 2):
        write_scaler(folder / "repository" / "scale", 2, version, config="max_batch_size: 8")
    config = yaml.safe_load((ROOT / "docker" / "prometheus.yaml").read_text())
    command = [
        "prometheus",
        f"--config.file={folder / 'config.yaml'}",
        f"--storage.tsdb.path={folder / 'data'}",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    with running_server(model_repository=folder / "repository", workers=2) as server:
        config["scrape_configs"][0] |= {
            "scrape_interval": f"{SCRAPE_SECONDS * 1000:.0f}ms",
            "static_configs": [{"targets": [server.address]}],
        }
        (folder / "config.yaml").write_text(yaml.safe_dump(config))

        def send_some():
            good, bad = [[1, 2], [3, 4]], [[1, 2, 3]]
            for version, x in [(1, good), (2, good), (2, good), (2, bad)]:
                server.post(f"/v1/models/scale/versions/{version}/infer", json={"x": x})

        send_some()
        with launched(command, port, "/-/ready") as running:
            wait_until(lambda: evaluate(running, "tensorserve_requests_total"))
            for _ in range(30):
                send_some()
            time.sleep(3 * SCRAPE_SECONDS)
            yield running


def evaluate(prometheus, query, model=".*"):
    query = query.replace("$__rate_interval", "5m").replace("$model", model)
    answer = prometheus.get("/api/v1/query", params={"query": query}).raise_for_status().json()
    return [(each["metric"], float(each["value"][1])) for each in answer["data"]["result"]]


def shown(prometheus, title, model=".*"):
    """A panel's values, by their legends."""
    return {
        re.sub(r"{{(\w+)}}", r"{\1}", target["legendFormat"]).format(**labels): value
        for target in PANELS[title]
        for labels, value in evaluate(prometheus, target["expr"], model)
    }


@pytest.mark.parametrize("title", PANELS)
def test_every_query_gives_numbers(prometheus, title):
    values = shown(prometheus, title)
    assert all(evaluate(prometheus, target["expr"]) for target in PANELS[title])
    assert all(map(math.isfinite, values.values())), values


def test_a_canary_can_be_compared(prometheus):
    rates = shown(prometheus, "Requests")
    assert rates["scale 2"] == pytest.approx(3 * rates["scale 1"], rel=0.1)
    failed = shown(prometheus, "Share that failed")
    assert failed == pytest.approx({"scale 1": 0, "scale 2": 1 / 3}, rel=0.1)
    assert list(shown(prometheus, "Failures by reason")) == ["scale invalid"]
    assert shown(prometheus, "Mean rows in a run") == pytest.approx(
        {"scale 1": 2, "scale 2": 2}, rel=0.1
    )
    median, tail = (shown(prometheus, t) for t in ("Median latency", "99th percentile of latency"))
    assert all(0 < median[version] < tail[version] for version in ("scale 1", "scale 2"))


def test_the_list_of_models_filters(prometheus):
    [variable] = [each for each in DASHBOARD["templating"]["list"] if each["name"] == "model"]
    series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
    answer = prometheus.get(f"/api/v1/label/{label}/values", params={"match[]": series})
    assert answer.json()["data"] == ["scale"]
    assert shown(prometheus, "Requests", "scale") and not shown(prometheus, "Requests", "other")
