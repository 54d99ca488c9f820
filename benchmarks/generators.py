"""Requests a second: by wrk over HTTP, and by nghttp2's h2load over gRPC."""

import re
import subprocess
import tempfile
from pathlib import Path

INFER = "/inference.GRPCInferenceService/ModelInfer"


def requests_per_second(
    url: str, requests: dict | list[dict], connections: int, seconds: int = 3
) -> float:
    """Each request has the `content` and `headers` of a POST. Several are sent in turn."""
    script = ["local made, turn = {}, 0", "function init()"]
    with tempfile.TemporaryDirectory() as folder:
        for number, request in enumerate(requests if isinstance(requests, list) else [requests]):
            Path(folder, str(number)).write_bytes(request["content"])
            headers = ", ".join(
                f'["{name}"] = "{value}"' for name, value in request["headers"].items()
            )
            body = f'io.open("{number}", "rb"):read("*a")'
            script.append(f'made[{number + 1}] = wrk.format("POST", nil, {{{headers}}}, {body})')
        # wrk fails to connect while many files are open, and the collector closes them.
        script += ["collectgarbage() end"]
        script += ["function request() turn = turn % #made + 1; return made[turn] end"]
        Path(folder, "post.lua").write_text("\n".join(script))
        options = f"-t1 -c{connections} -d{seconds}s --timeout 30s -s post.lua".split()
        report = subprocess.check_output(["wrk", *options, url], cwd=folder, text=True)
    if "Non-2xx" in report or "Socket errors" in report:
        raise SystemExit(f"requests to {url} failed:\n{report}")
    return float(re.search(r"Requests/sec:\s*([\d.]+)", report)[1])


def calls_per_second(
    address: str, message: bytes, reply_bytes: int, connections: int, seconds: int = 3
) -> float:
    """h2load does not read gRPC's status, so a failed call shows by its missing reply."""
    with tempfile.NamedTemporaryFile() as body:
        body.write(b"\0" + len(message).to_bytes(4) + message)
        body.flush()
        headers = ["-H", "content-type: application/grpc", "-H", "te: trailers"]
        options = f"-t1 -c{connections} -D{seconds} -d {body.name}".split()
        report = subprocess.check_output(
            ["h2load", *options, *headers, f"http://{address}{INFER}"], text=True, timeout=60
        )
    done = int(re.search(r"(\d+) succeeded", report)[1])
    received = int(re.search(r"\((\d+)\) data", report)[1])
    if not done or received < done * reply_bytes:
        raise SystemExit(f"calls to {address} failed:\n{report}")
    return done / seconds
