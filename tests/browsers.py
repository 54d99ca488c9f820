"""Real browsers, a real nginx, and the web page as its user sees it."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

from tests.processes import free_port, launched, wait_until

HOST = "tensorserve.test"
"""The browsers resolve it to loopback, but trust it no more than any other site on plain HTTP."""
KEY = "open-sesame"

_NGINX = """
daemon off; master_process off; pid nginx.pid; events {}
http {
  access_log off;
  client_body_temp_path body; proxy_temp_path proxy;
  fastcgi_temp_path fastcgi; uwsgi_temp_path uwsgi; scgi_temp_path scgi;
  server { listen 127.0.0.1:%d; location = /blank { default_type text/html; return 200 " "; } %s }
}"""
_CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP {HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_FIREFOX_PREFERENCES = {
    "network.dns.localDomains": HOST,
    "network.dns.forceResolve": "127.0.0.1",
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "app.normandy.enabled": False,
    "browser.region.network.url": "",
    "datareporting.policy.dataSubmissionEnabled": False,
    "dom.push.connection.enabled": False,
    "services.settings.server": "data:,",
    "toolkit.telemetry.enabled": False,
    "toolkit.telemetry.unified": False,
}


@contextmanager
def running_browser(name, downloads):
    """Both are the system's. Playwright drives an unpatched Firefox through WebDriver BiDi."""
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        if name == "chromium":
            browser = playwright.chromium.launch(
                executable_path=shutil.which("chromium"),
                args=_CHROMIUM_FLAGS,
                downloads_path=downloads,
            )
        else:
            browser = playwright.firefox.launch(
                channel="moz-firefox",
                executable_path=shutil.which("firefox-esr") or shutil.which("firefox"),
                firefox_user_prefs=_FIREFOX_PREFERENCES,
                downloads_path=downloads,
            )
        yield browser
        browser.close()


@contextmanager
def running_nginx(folder, server=None):
    """Serves an empty page at /blank, and `server` under /a/prefix/. All else is its defaults."""
    port = free_port()
    proxy = f"location /a/prefix/ {{ proxy_pass {server.url}/; }}" if server else ""
    (folder / "nginx.conf").write_text(_NGINX % (port, proxy))
    nginx = shutil.which("nginx") or "/usr/sbin/nginx"
    with launched(
        [nginx, "-p", folder, "-c", "nginx.conf", "-e", "stderr"], port, "/blank"
    ) as made:
        made.page_url = f"http://{HOST}:{port}/a/prefix/"
        yield made


def expect(locator):
    from playwright.sync_api import expect

    return expect(locator)


class Visitor:
    def __init__(self, page, downloads):
        self.page, self.find, self._downloads = page, page.locator, downloads

    def sees(self, selector, text):
        expect(self.find(selector)).to_contain_text(text)

    def enter_key(self, key=KEY):
        self.page.get_by_label("API key").fill(key)
        self.page.keyboard.press("Enter")

    def open(self, model):
        self.find(f'#models a[href="#{model}"]').click()
        self.find(f'section[aria-label="{model}"] form').wait_for()

    def field(self, label):
        return self.page.get_by_label(label, exact=True)

    def fill(self, file=None, **texts):
        for name, text in texts.items():
            control = self.field(name)
            is_choice = control.evaluate("control => control.tagName") == "SELECT"
            control.select_option(text) if is_choice else control.fill(text)
        if file:
            self.field("File").set_input_files(file)

    def press(self, label):
        self.page.get_by_role("button", name=label, exact=True).first.click()

    def start(self, file=None, **texts):
        self.fill(file, **texts)
        self.press("Run")

    def run(self, file=None, **texts):
        self.start(file, **texts)
        self.find('article[aria-busy="false"]').wait_for()

    def error_at(self, label):
        return self.find(f"#{self.field(label).get_attribute('id')}-error").inner_text()

    def printed(self):
        return self.find(".result pre").all_text_contents()

    def save(self, name, folder):
        """Playwright does not hear of Firefox's downloads, so this watches their folder."""

        def finished():
            files = list(self._downloads.iterdir())
            whole = len(files) == 1 and files[0].suffix not in (".part", ".crdownload")
            return whole and files[0].stat().st_size and files[0]

        self.find(f'a[download="{name}"]', has_text=f"Save {name}").click()
        return wait_until(finished, 30).rename(folder / f"saved {name}")

    def snippets(self):
        """As commands. The Python has no packages, and neither resolves the browsers' name."""
        texts = self.find("details pre").all_text_contents()
        curl, python = (text.replace(HOST, "127.0.0.1") for text in texts)
        return [["sh", "-c", curl], [sys.executable, "-S", "-c", python]]


def execute(command, folder):
    environment = os.environ | {"TENSORSERVE_API_KEY": KEY, "no_proxy": "*"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
