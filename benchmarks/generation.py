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
from tensorserve.models.tokenizer.tokenizer import read_tokenizer
from tests.processes import ROOT, free_port, launched, running_server
from tests.text_exports import optimum_python

FOLDER = ROOT / ".peers" / "distilgpt2"
PEERS = Path(__file__).parent / "peers" / "text_peers.py"
CLIENTS = 16
SINGLE, MIXED = 4, 64
"""Requests."""
TEXT = (
    "The harbour was quiet when the first boats came in, and the men who had waited all night on "
    "the quay went down to help with the ropes. It had been a poor season. The fish had moved "
    "north with the warm water, the price of fuel had doubled, and two older captains had already "
    "sold their licences to a company from the city. Still, nobody spoke of leaving. At the end of "
    "the street the baker opened her shutters, the school bus turned in the square, and a dog ran "
    "along the wall after the gulls. By noon the market would be full, and by evening the town "
    "would have heard the news that the council had kept to itself for almost a year."
)
"""Prompts are stretches of it. After random tokens, llama.cpp's server fails on broken UTF-8."""
METHOD = (
    "New tokens a second, greedy, from distilgpt2 in float32, with the reading of prompts counted. "
    f"One client sends {SINGLE} prompts of 32 tokens and asks for 48 each. {CLIENTS} clients "
    f"share {MIXED} requests of 8 to 64 tokens that ask for 16 to 80, timed until the last "
    "ends. Servers are called over HTTP by clients on the same cores; the libraries in process. "
    "llama.cpp has a slot for each client."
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


def workloads() -> tuple[list, list]:
    """For one client and for many: prompts, each with its count of new tokens."""
    tokenizer, _ = read_tokenizer(FOLDER / "repository" / "distilgpt2" / "1")
    ids, rng = tokenizer.encode(TEXT).ids, np.random.default_rng(0)
    single = [(32, 48)] * SINGLE
    mixed = rng.integers([8, 16], [65, 81], (MIXED, 2)).tolist()
    single, mixed = (
        [(ids[rng.integers(len(ids) - length) :][:length], count) for length, count in sizes]
        for sizes in (single, mixed)
    )
    return single, mixed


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


def llama_server(program: Path | str, port: int):
    sizes = {"--threads": cpu_quota(), "--parallel": CLIENTS, "--ctx-size": 256 * CLIENTS}
    command = [program, "-m", FOLDER / "model.gguf", "--port", str(port), "--cache-ram", "0"]
    command += [str(each) for pair in sizes.items() for each in pair]
    return launched(command, port, "/health")


def run() -> tuple[str, dict[str, float]]:
    python, llama = prepare()
    (alone, mixed), runs = workloads(), {}

    def both(ask):
        return load(ask, alone, 1), load(ask, mixed, CLIENTS)

    with running_server(model_repository=FOLDER / "repository") as server:
        for name, stream in ("tensorserve", False), ("tensorserve, streaming", True):
            runs[name] = both(partial(ask_tensorserve, server.port, stream))
    with llama_server(llama, free_port()) as server:
        runs["llama.cpp"] = both(partial(ask_llama, server.port))
    for name in "Optimum", "CTranslate2":
        command = [python, "-W", "ignore", PEERS, name, FOLDER, str(cpu_quota())]
        printed = subprocess.check_output(command, input=json.dumps(alone), text=True)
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
