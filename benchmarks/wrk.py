"""Requests a second, by wrk."""

import re
import subprocess
import tempfile
from pathlib import Path


def requests_per_second(url: str, request: dict, connections: int, seconds: int = 3) -> float:
    """`request` has the `content` and `headers` of a POST."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "body").write_bytes(request["content"])
        script = ['wrk.method = "POST"', 'wrk.body = io.open("body", "rb"):read("*a")']
        script += [
            f'wrk.headers["{name}"] = "{value}"' for name, value in request["headers"].items()
        ]
        Path(folder, "post.lua").write_text("\n".join(script))
        command = [
            "wrk",
            "-t1",
            f"-c{connections}",
            f"-d{seconds}s",
            "--timeout",
            "30s",
            "-s",
            "post.lua",
            url,
        ]
        report = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, check=True
        ).stdout
    if "Non-2xx" in report or "Socket errors" in report:
        raise SystemExit(f"requests to {url} failed:\n{report}")
    return float(re.search(r"Requests/sec:\s*([\d.]+)", report)[1])
