"""Errors, keys, links, narrow screens, other origins and /docs."""

import numpy as np
import pytest

from tests.browsers import HOST, KEY, expect, running_nginx
from tests.processes import running_server

pytestmark = pytest.mark.extended

POST = """([url, headers]) => fetch(url, { method: "POST", headers,
    body: '{"equation": "i->", "operands": [[1, 2]]}' }).then((answer) => answer.status, () => 0)"""


def test_an_error_shows_at_its_field_as_text(user, tmp_path):
    user.run(stride="two")
    assert "stride" in user.error_at("stride")
    expect(user.field("stride")).to_be_focused()
    (tmp_path / "notes.txt").write_text("not an array")
    user.run(tmp_path / "notes.txt", stride="2")
    assert user.error_at("File") == "x is not a .npy file"

    user.open("einsum")
    user.run(equation="<b>i ..")
    assert "<b>i" in user.error_at("equation")
    user.run(operands="[1, 2]\n[3, x]")
    assert user.error_at("operands").startswith("Line 2: “x” is not a number.")
    user.run(operands="{1: 2}")
    assert user.error_at("operands").startswith("Line 1: braces hold names")
    user.run(operands="[[1, 2]")
    assert user.error_at("operands").startswith("Line 1: a [ is never closed.")


@pytest.mark.parametrize(
    ("ending", "message"),
    [("", "The answer was cut short"), ('data: {"error": "it broke"}\n\n', "it broke")],
)
def test_a_stream_that_does_not_finish_is_no_success(user, ending, message):
    events = 'data: {"text": "so far", "finish_reason": null}\n\n' + ending
    user.page.route("**/generate", lambda route: route.fulfill(body=events))
    user.open("writer")
    user.run()
    user.sees("section form > .error", message)
    user.sees(".timing", "Failed")
    assert user.printed() == ["so far"]


def test_a_body_over_the_proxys_limit_is_explained(user, tmp_path):
    np.save(tmp_path / "large.npy", np.ones((64, 64, 64)))
    user.run(tmp_path / "large.npy")
    user.sees("section form > .error", "refused this request of 2.1 MB as too large")


def test_a_server_that_has_gone_is_explained(stranger, tmp_path):
    with running_server() as server, running_nginx(tmp_path, server) as proxy:
        stranger.page.goto(proxy.page_url)
        stranger.sees(".timing", "ms computing")
        server.process.terminate()
        stranger.sees("#trouble", "Error 502: a proxy in front of the server cannot reach it")
        expect(stranger.find("#models")).to_have_class("stale")
        stranger.run()
        stranger.sees("section form > .error", "Check that tensorserve is running")
    stranger.sees("#trouble", "The server does not answer")
    stranger.run()
    stranger.sees("section form > .error", "The server does not answer")


def test_a_refusal_leads_to_the_key_and_nothing_is_reset(stranger, proxy):
    stranger.page.goto(f"{proxy.page_url}#waveflow/mel")
    stranger.sees("#trouble", "This server needs an API key")
    stranger.enter_key("wröng ключ")
    stranger.sees("#trouble", "That API key is wrong")
    stranger.enter_key()
    stranger.fill(sample_rate="16000")
    # As when the server's key is changed while the page is open.
    stranger.page.evaluate("import('./static/api.js').then(({ access }) => { access.key = 'old' })")
    stranger.run()
    expect(stranger.page.get_by_label("API key")).to_be_focused()
    stranger.enter_key()
    expect(stranger.find("#key-form")).to_be_hidden()
    stranger.run()
    stranger.sees(".request", "waveflow version 1, mel on")
    stranger.sees(".request", "sample_rate = 16000")
    stranger.sees(".timing", "ms computing")


def test_the_page_needs_no_openapi_document(stranger, proxy):
    stranger.page.route("**/openapi.json", lambda route: route.abort())
    stranger.page.goto(proxy.page_url)
    stranger.enter_key()
    stranger.sees(".timing", "ms computing")


def test_links_land_on_their_section_and_fit_a_phone(stranger, proxy):
    stranger.page.set_viewport_size({"width": 360, "height": 640})
    stranger.page.goto(f"{proxy.page_url}#einsum")
    stranger.enter_key()
    stranger.sees(".result pre", "[45, 101, 157]")
    expect(stranger.page.get_by_role("heading", name="einsum")).to_be_in_viewport()
    lines = """(cell) => { const range = new Range(); range.selectNodeContents(cell);
        return range.getClientRects().length }"""
    assert [cell.evaluate(lines) for cell in stranger.find("th").all()] == [1] * 4

    long_name = "a_very_long_name" * 6
    for link, title in [("pool", "pool"), (long_name, long_name), ("synthesize", "waveflow")]:
        stranger.page.goto(f"{proxy.page_url}#{link}")
        expect(stranger.page.get_by_role("heading", name=title)).to_be_in_viewport()
        stranger.run()
        stranger.find("summary").click()
        assert stranger.page.evaluate("document.documentElement.scrollWidth") <= 360
    widths = [player.bounding_box()["width"] for player in stranger.find("audio").all()]
    assert len(widths) == 2
    assert min(widths) >= 290


def test_try_it_out_works_under_the_prefix_with_a_query(stranger, proxy):
    stranger.page.goto(f"{proxy.page_url}docs")
    stranger.press("Authorize")
    stranger.find(".auth-container input").press_sequentially(KEY)
    stranger.find(".auth-container button.authorize").click()
    stranger.sees(".auth-container", "Authorized")
    stranger.find(".auth-container .btn-done").click()
    stranger.find('.opblock-summary-path[data-path="/v1/einsum"]').click()
    stranger.press("Try it out")
    stranger.page.get_by_placeholder("equation").press_sequentially("ij,ij->")
    # Swagger UI takes a box's text only after a pause in the typing.
    stranger.page.wait_for_timeout(1000)
    stranger.press("Execute")
    stranger.sees(".live-responses-table .response .response-col_status", "200")
    stranger.sees(".live-responses-table .highlight-code", '"data": 70')


def test_another_origin_runs_work_only_if_it_is_listed(stranger, tmp_path):
    def runs():
        return server.get("/v2/models/einsum/stats").json()["model_stats"][0]["execution_count"]

    (tmp_path / "other").mkdir()
    with (
        running_nginx(tmp_path / "other") as other,
        running_server(cors_origins=other.url) as server,
        running_nginx(tmp_path, server) as proxy,
    ):
        urls = f"{server.url}/v1/einsum", f"{proxy.page_url}v1/einsum"
        stranger.page.goto(f"http://{HOST}:{other.port}/blank")
        for url in urls:
            for headers in ({}, {"Tensorserve-Page": "1"}):
                assert stranger.page.evaluate(POST, [url, headers]) == 0
        assert runs() == 0
        stranger.page.goto(f"{other.url}/blank")
        assert [stranger.page.evaluate(POST, [url, {}]) for url in urls] == [200, 200]
        assert runs() == 2
