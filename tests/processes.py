"""Real server processes and separate environments, for tests and benchmarks."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil

ROOT = Path(__file__).parent.parent
TENSORSERVE = [sys.executable, "-m", "tensorserve"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still waiting after {seconds} s")
        time.sleep(0.02)
    return outcome


class Server:
    def __init__(self, process, port, log, tls):
        self.process, self.port, self._log = process, port, log
        self.address = f"127.0.0.1:{port}"
        self.url = f"{'https' if tls else 'http'}://{self.address}"
        self.client = httpx.Client(
            base_url=self.url, timeout=120, trust_env=False, verify=tls or False
        )
        self.get, self.post = self.client.get, self.client.post

    @property
    def log(self):
        return self._log.read_text()

    def answers(self, path):
        assert self.process.poll() is None, self.log
        with suppress(httpx.TransportError):
            return self.get(path).is_success

    def workers(self):
        children = psutil.Process(self.process.pid).children()
        return [
            c for c in children if c.status() != "zombie" and "spawn_main" in " ".join(c.cmdline())
        ]

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=60)

    def metric(self, prefix):
        lines = self.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(prefix))


@contextmanager
def launched(command, port, ready_path, environment=None, cwd=None, tls=None):
    with tempfile.NamedTemporaryFile() as log:
        env = os.environ | (environment or {})
        process = subprocess.Popen(command, stdout=log, stderr=log, env=env, cwd=cwd)
        server = Server(process, port, Path(log.name), tls)
        try:
            wait_until(lambda: server.answers(ready_path), 180)
            yield server
        finally:
            server.client.close()
            children = psutil.Process(process.pid).children(True) if process.poll() is None else []
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            process.wait()


@contextmanager
def running_server(ready_path="/v2/health/ready", command=TENSORSERVE, tls=None, **settings):
    """`tls` is the context with which a client trusts it."""
    port = free_port()
    environment = {f"TENSORSERVE_{name.upper()}": str(value) for name, value in settings.items()}
    command = [*command, "serve", "--port", str(port)]
    with launched(command, port, ready_path, environment, tls=tls) as server:
        server.grpc_address = f"127.0.0.1:{settings.get('grpc_port')}"
        yield server


def peak_megabytes(pid="self"):
    """The most resident memory that a process has had. Linux only."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024e-6


def environment(name, *requirements):
    """Install packages into an environment of their own, and give its Python."""
    folder = ROOT / ".peers" / name
    subprocess.run(["uv", "venv", "-q", "--allow-existing", "-p", "3.11", folder], check=True)
    python = folder / "bin" / "python"
    subprocess.run(
        ["uv", "pip", "install", "-q", "--no-config", "-p", python, *requirements], check=True
    )
    return python
