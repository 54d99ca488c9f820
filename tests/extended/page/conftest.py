"""Every test runs in both browsers, behind nginx with a prefix, on a server with a key."""

import json
import shutil

import numpy as np
import pytest

from tests.browsers import HOST, KEY, Visitor, running_browser, running_nginx
from tests.makers import write_gru, write_lookup, write_onnx, write_scaler
from tests.processes import running_server
from tests.text_makers import write_decoder

MIXED = """g (int64[N] count, float16[N, 2] x, bool flag)
    => (int64[N] same, float16[N, 2] y, bool other) {
    same = Identity(count)  y = Neg(x)  other = Not(flag) }"""


def write_models(root):
    write_scaler(root / "scale", 2)
    write_scaler(root / ("a_very_long_name" * 6), 1)
    for version in (1, 2):
        write_scaler(root / "versioned", 10 * version, version, "version_policy { all {} }")
    write_onnx(root / "mixed", MIXED)
    write_onnx(root / "echo", "g (string[N] words) => (string[N] same) { same = Identity(words) }")
    write_onnx(
        root / "image", "g (float[N, 3, 40, 50] x) => (float[N, 3, 40, 50] y) { y = Neg(x) }"
    )
    waits = "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 99000000 }"
    write_lookup(root / "waits_for_two", waits)
    write_gru(root / "gru")
    write_decoder(root / "writer")
    (root / "tokens" / "1").mkdir(parents=True)
    shutil.copy(root / "writer" / "1" / "tokenizer.json", root / "tokens" / "1")
    (root / "broken" / "1").mkdir(parents=True)
    (root / "broken" / "1" / "model.onnx").write_text("not a model")
    steps = [
        {"model": "scale", "inputs": {"x": "x"}, "outputs": {"y": "twice"}},
        {
            "model": "einsum",
            "parameters": {"equation": "nk,k->n"},
            "inputs": {"a": "twice", "b": "weights"},
            "outputs": {"output": "y"},
        },
    ]
    (chain := root / "chain" / "1").mkdir(parents=True)
    pipeline = {"kind": "pipeline", "inputs": ["x"], "outputs": ["y"], "steps": steps}
    (chain / "model.json").write_text(json.dumps({"format_version": 1, **pipeline}))
    np.save(chain / "weights.npy", np.array([1, 10], np.float32))


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    write_models(root := tmp_path_factory.mktemp("models"))
    settings = {"api_key": KEY, "model_repository": root, "model_control": True}
    with running_server("/v2/health/live", **settings) as running:
        running.client.headers["Authorization"] = f"Bearer {KEY}"
        running.repository = root
        yield running


@pytest.fixture(scope="session")
def proxy(server, tmp_path_factory):
    with running_nginx(tmp_path_factory.mktemp("nginx"), server) as running:
        yield running


@pytest.fixture(scope="session")
def downloads(tmp_path_factory):
    return tmp_path_factory.mktemp("downloads")


# Playwright's event loop must have ended before any other module's tests begin.
@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request, downloads):
    with running_browser(request.param, downloads) as running:
        yield running


@pytest.fixture
def stranger(browser, downloads):
    """Has opened no page yet."""
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    requests, errors = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("pageerror", lambda error: errors.append(error))
    yield Visitor(page, downloads)
    page.close()
    # Firefox counts a request that it blocks for another origin among a page's errors.
    assert not [error for error in errors if "Same Origin Policy" not in error.message]
    local = f"http://{HOST}:", "http://127.0.0.1:", "data:", "blob:"
    assert all(url.startswith(local) for url in requests)


@pytest.fixture
def user(stranger, proxy):
    stranger.page.goto(proxy.page_url)
    stranger.enter_key()
    stranger.sees(".timing", "ms computing")
    return stranger
