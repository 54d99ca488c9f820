"""Text generation beside Optimum, CTranslate2 and llama.cpp's server.

It needs `llama-server` on the PATH, or micromamba to install conda-forge's.
"""

import http.client
import json
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.timing import table
from tensorserve.kernels.runtime.quota import cpu_quota
from tests.processes import ROOT, free_port, launched, running_server
from tests.text_exports import optimum_python

FOLDER = ROOT / ".peers" / "distilgpt2"
PEERS = Path(__file__).parent / "peers" / "text_peers.py"
CLIENTS = 16
_rng = np.random.default_rng(0)
SINGLE = [(_rng.integers(20000, size=32).tolist(), 48) for _ in range(5)]
MIXED = [
    (_rng.integers(20000, size=_rng.integers(8, 65)).tolist(), int(_rng.integers(16, 81)))
    for _ in range(80)
]
METHOD = (
    "New tokens a second, greedy, from distilgpt2 in float32, with the reading of prompts counted. "
    f"One client sends {len(SINGLE)} prompts of 32 tokens and asks for 48 each. {CLIENTS} clients "
    f"share {len(MIXED)} requests of 8 to 64 tokens that ask for 16 to 80, timed until the last "
    "ends. Servers are called over HTTP by clients on the same cores; the libraries in process."
)


def prepare() -> tuple[Path, Path | str]:
    """Give the peers' Python and llama.cpp's server. What is made is kept for later runs."""
    python = optimum_python("ctranslate2", "gguf")
    if not (FOLDER / "model.gguf").exists():
        subprocess.run([python, "-W", "ignore", PEERS, "convert", FOLDER], check=True)
    installed = FOLDER.parent / "llama" / "bin" / "llama-server"
    if not (llama := shutil.which(installed.name)) and not installed.exists():
        create = ["micromamba", "create", "-qy", "-c", "conda-forge", "-p", installed.parents[1]]
        subprocess.run([*create, "llama.cpp=*=cpu*"], check=True)
    return python, llama or installed


def _post(port: int, path: str, request: dict) -> bytes:
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("POST", path, json.dumps(request), {"content-type": "application/json"})
        reply = connection.getresponse()
        body = reply.read()
    assert reply.status == 200, body
    return body


def ask_tensorserve(port: int, stream: bool, ids: list[int], count: int) -> list[int]:
    request = {"input_ids": ids, "max_new_tokens": count, "min_new_tokens": count, "stream": stream}
    pieces = _post(port, "/v1/models/distilgpt2/generate", request).strip().split(b"\n\n")
    documents = (json.loads(piece.removeprefix(b"data: ")) for piece in pieces)
    return [token for document in documents for token in document["ids"]["data"]]


def ask_llama(port: int, ids: list[int], count: int) -> list[int]:
    request = {"prompt": ids, "n_predict": count, "ignore_eos": True, "return_tokens": True}
    # Its cheapest way to the likeliest token.
    request |= {"samplers": ["top_k"], "top_k": 1, "cache_prompt": False}
    return json.loads(_post(port, "/completion", request))["tokens"]


def load(ask, requests: list, clients: int) -> tuple[float, list[list[int]]]:
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(lambda request: ask(request[0], 4), requests[:clients]))
        start = time.perf_counter()
        answers = list(pool.map(lambda request: ask(*request), requests))
        return time.perf_counter() - start, answers


def llama_server(program: Path | str, port: int, *options: str):
    sizes = {"--threads": cpu_quota(), "--parallel": CLIENTS, "--ctx-size": 256 * CLIENTS}
    command = [program, "-m", FOLDER / "model.gguf", "--port", str(port), "--cache-ram", "0"]
    command += [str(each) for pair in sizes.items() for each in pair]
    return launched([*command, *options], port, "/health")


def run() -> tuple[str, dict[str, float]]:
    python, llama = prepare()
    runs = {}
    with running_server(model_repository=FOLDER / "repository") as server:
        for name, stream in ("tensorserve", False), ("tensorserve, streaming", True):
            ask = partial(ask_tensorserve, server.port, stream)
            runs[name] = load(ask, SINGLE, 1), load(ask, MIXED, CLIENTS)
    with llama_server(llama, free_port()) as server:
        ask = partial(ask_llama, server.port)
        runs["llama.cpp"] = load(ask, SINGLE, 1), load(ask, MIXED, CLIENTS)
    for name in "Optimum", "CTranslate2":
        command = [python, "-W", "ignore", PEERS, name, FOLDER, str(cpu_quota())]
        printed = subprocess.check_output(command, input=json.dumps(SINGLE), text=True)
        runs[name] = (json.loads(printed.splitlines()[-1]),)

    rates = {
        name: [sum(map(len, answers)) / seconds for seconds, answers in each]
        for name, each in runs.items()
    }
    ours = [answer for _, answers in runs["tensorserve"] for answer in answers]
    rows = []
    for name, each in runs.items():
        theirs = [answer for _, answers in each for answer in answers]
        same = sum(a == b for a, b in zip(ours, theirs, strict=False))
        rows.append([name, *[*rates[name], "-"][:2], f"{same} of {len(theirs)}"])
    single, shared = rates["tensorserve"]
    ratios = {f"{name}, one client": single / rates[name][0] for name in ("Optimum", "CTranslate2")}
    ratios[f"llama.cpp, {CLIENTS} clients"] = shared / rates["llama.cpp"][1]
    header = "Tokens a second", "One client", f"{CLIENTS} clients", "Answers equal to tensorserve's"
    gain = f"{CLIENTS} clients get {shared / single:.1f} times the tokens of one.\n"
    return f"{METHOD}\n\n{table(header, rows)}\n{gain}", ratios
