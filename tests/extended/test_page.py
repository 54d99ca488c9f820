import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from tests.processes import running_server

pytestmark = pytest.mark.extended
KEY = "open-sesame"


@pytest.fixture(scope="module")
def server():
    with running_server(api_key=KEY) as running:
        yield running


@pytest.fixture
def page(server):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1200, "height": 900})
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", errors.append)
        page.goto(server.url)
        page.get_by_label("API key").fill(KEY)
        page.keyboard.press("Enter")
        page.wait_for_selector("#einsum table")
        page.wait_for_selector("#avg_pool3d canvas")
        page.wait_for_selector("#shuffle_dim .result pre")
        yield page
        browser.close()
    assert not errors
    assert all(url.removeprefix("blob:").startswith((server.url, "data:")) for url in requests)


def shows(page, selector, text):
    from playwright.sync_api import expect

    expect(page.locator(selector)).to_contain_text(text)


def test_every_form_starts_with_a_working_example(page, tmp_path):
    shows(page, "#models", "synthesize, encode, mel")
    shows(page, "#avg_pool3d .result", "Output 1\N{MULTIPLICATION SIGN}11")
    shows(page, "#einsum .result", "[45, 101, 157]")
    shows(page, "#einsum table", "operand 1, operand 2")
    page.locator("#synthesize button").press("Enter")
    shows(page, "#synthesize .timing", "ms computing")
    durations = "[...document.querySelectorAll('audio')].map(player => player.duration)"
    page.wait_for_timeout(500)
    original, result = page.evaluate(durations)
    assert 2 < result <= original
    page.screenshot(path=tmp_path / "wide.png", full_page=True)

    page.set_viewport_size({"width": 340, "height": 700})
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    page.screenshot(path=tmp_path / "narrow.png", full_page=True)


def test_an_error_shows_at_its_field_as_text(page):
    page.fill("#avg_pool3d-stride", "64")
    page.keyboard.press("Enter")
    shows(page, "#avg_pool3d-stride-error", "less than or equal to 63")
    page.fill("#einsum-equation", "<b>i")
    page.keyboard.press("Enter")
    shows(page, "#einsum-equation-error", "'<b>i'")


def test_an_upload_is_pooled_and_the_snippets_repeat_it(page, tmp_path):
    volume = np.asfortranarray(np.ones((1, 1, 5, 7, 9), ">f8"))
    np.save(tmp_path / "it's.npy", volume)
    page.set_input_files("#avg_pool3d-x", tmp_path / "it's.npy")
    page.click("#avg_pool3d button")
    shows(page, "#avg_pool3d .result", "\N{MULTIPLICATION SIGN}".join("11234"))
    curl, python = page.locator("#avg_pool3d details pre").all_text_contents()
    assert KEY not in curl + python
    for command in (["bash", "-c", curl], [sys.executable, "-c", python]):
        subprocess.run(
            command, cwd=tmp_path, env=os.environ | {"TENSORSERVE_API_KEY": KEY}, check=True
        )
        assert np.load(tmp_path / "pooled.npy").shape == (1, 1, 2, 3, 4)
        (tmp_path / "pooled.npy").unlink()


def test_the_api_reference_renders_offline(page, server):
    page.goto(f"{server.url}/docs")
    shows(page, "#swagger-ui", "Average the windows of a volume")
