"""The manual's `python` and `bash` examples run. Commands that install or serve are marked `sh`."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tensorserve.settings import Settings
from tests.processes import ROOT, free_port, running_server
from tools.write_settings import with_tables

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"```(python|bash)\n(.*?)```\n(?:\n```text\n(.*?)\n```)?", re.DOTALL)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    (folder / "repository").mkdir()
    return folder


@pytest.fixture(scope="module")
def server(folder):
    settings = {"model_control": True, "grpc_port": free_port()}
    with running_server(model_repository=folder / "repository", **settings) as running:
        yield running


def _as_case(page):
    downloads = any("hf_hub_download" in code for _, code, _ in EXAMPLE.findall(page.read_text()))
    return pytest.param(page, id=page.name, marks=[pytest.mark.extended] * downloads)


@pytest.mark.parametrize(
    "page", [_as_case(page) for page in PAGES if EXAMPLE.search(page.read_text())]
)
def test_examples_run_and_print_what_is_shown(page, folder, server):
    if "curl " in page.read_text() and not shutil.which("curl"):
        pytest.skip("needs curl")
    variables = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    }
    for language, code, shown in EXAMPLE.findall(page.read_text()):
        code = code.replace("127.0.0.1:8000", server.address)
        code = code.replace("127.0.0.1:8001", server.grpc_address)
        strict_curl = 'curl() { command curl -sS --fail-with-body "$@"; }\n'
        command = (
            [sys.executable, "-c", code]
            if language == "python"
            else ["bash", "-ec", strict_curl + code]
        )
        result = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
        assert result.returncode == 0, code + result.stdout + result.stderr
        assert shown in result.stdout


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "settings.md").read_text()
    assert page == with_tables(page), "run: python -m tools.write_settings"
    assert set(re.findall(r"^\| `([A-Z_0-9]+)` \|", page, re.MULTILINE)) == set(
        map(str.upper, Settings.model_fields)
    )


def _exists(file, anchor):
    if not (anchor and file.exists()):
        return file.exists()
    headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    assert [
        link for link in links if not _exists(page.parent / (link[0] or page.name), link[1])
    ] == []
