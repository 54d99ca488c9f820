"""Users' models under load: batching, mixed lengths, and pipelines."""

import io
import itertools
import json
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort
from huggingface_hub import hf_hub_download

from benchmarks.generators import requests_per_second
from benchmarks.serving import ROUNDS
from benchmarks.timing import once, race, table
from tests.makers import binary_request, minilm_inputs, write_minilm, write_pipeline
from tests.processes import running_server

NPZ = dict.fromkeys(("Content-Type", "Accept"), "application/x-npz")
SEARCH = {"equation": "bt,btd,nd->bn"}
CHAIN = 20


def batching() -> str:
    request = binary_request(minilm_inputs(batch=1, tokens=8))
    with tempfile.TemporaryDirectory() as folder:
        configs = {"plain": "max_batch_size: 0", "batched": "max_batch_size: 32"}
        for name, config in configs.items():
            write_minilm(Path(folder, name), config)
        rates = dict.fromkeys(itertools.product((1, 32), configs), 0.0)
        with running_server(model_repository=folder) as server:
            for clients, name in [*rates] * ROUNDS:
                url = f"{server.url}/v2/models/{name}/infer"
                rate = requests_per_second(url, request, clients, seconds=2)
                rates[clients, name] = max(rates[clients, name], rate)
    rows = [[config, rates[1, name], rates[32, name]] for name, config in configs.items()]
    return table(["all-MiniLM-L6-v2, 8 tokens: requests a second", "1 client", "32 clients"], rows)


def mixed_lengths() -> str:
    inputs = [minilm_inputs(1, tokens) for tokens in np.random.default_rng(0).integers(8, 64, 64)]
    requests = [binary_request(each) for each in inputs]
    with tempfile.TemporaryDirectory() as folder:
        session = ort.InferenceSession(write_minilm(Path(folder, "m"), "max_batch_size: 32"))
        serve = partial(running_server, model_repository=folder)
        with serve() as one, serve(workers=2) as two:

            def over_http(server, clients):
                return requests_per_second(f"{server.url}/v2/models/m/infer", requests, clients, 4)

            ways = {
                "A session in a loop": lambda: (
                    len(inputs) / once(lambda: [session.run(None, x) for x in inputs])
                ),
                "1 client": partial(over_http, one, 1),
                "32 clients": partial(over_http, one, 32),
                "32 clients, `--workers 2`": partial(over_http, two, 32),
            }
            rates = dict.fromkeys(ways, 0.0)
            for name in [*ways] * ROUNDS:
                rates[name] = max(rates[name], ways[name]())
                for server in (one, two):
                    server.post("/v2/models/m/infer", **requests[0]).raise_for_status()
    rows = [[name, rate, rate / rates["A session in a loop"]] for name, rate in rates.items()]
    return table(["all-MiniLM-L6-v2, 8 to 63 tokens", "Requests a second", "Over the loop"], rows)


def pipelines() -> str:
    embeddings = np.random.default_rng(0).standard_normal((1000, 384), np.float32)
    names = {name: name for name in ("input_ids", "attention_mask", "token_type_ids")}
    operands = {"a": "attention_mask", "b": "hidden", "c": "embeddings"}
    search = [
        {"model": "tokenizer", "inputs": {"text": "text"}, "outputs": names},
        {"model": "minilm", "inputs": names, "outputs": {"last_hidden_state": "hidden"}},
        {
            "model": "einsum",
            "parameters": SEARCH,
            "inputs": operands,
            "outputs": {"output": "scores"},
        },
    ]
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        write_minilm(root / "minilm", "max_batch_size: 32")
        (root / "tokenizer" / "1").mkdir(parents=True)
        shutil.copy(
            hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json"), root / "tokenizer" / "1"
        )
        write_pipeline(root / "search", search, ["text"], ["scores"], embeddings=embeddings)
        for length in (1, 1 + CHAIN):
            steps = [
                {"model": "einsum", "parameters": {"equation": "ij->ji"}}
                | {"inputs": {"a": f"x{index}"}, "outputs": {"output": f"x{index + 1}"}}
                for index in range(length)
            ]
            write_pipeline(root / f"chain{length}", steps, ["x0"], [f"x{length}"])
        with running_server(model_repository=root) as server:
            times = _time_pipelines(server, embeddings)
    rows = [
        [name, seconds * 1e3] for name, seconds in times.items() if not name.startswith("chain")
    ]
    step = (times[f"chain{1 + CHAIN}"] - times["chain1"]) / CHAIN
    return table(
        ["One client", "Milliseconds"], [*rows, ["Each further step, a transpose", step * 1e3]]
    )


def _time_pipelines(server, embeddings: np.ndarray) -> dict[str, float]:
    text = json.dumps({"text": ["How do I roll a model back to its last good version?"]})

    def post(path, content, headers=NPZ):
        return (
            server.post(f"/v1/{path}", content=content, headers=headers).raise_for_status().content
        )

    def by_pipeline():
        return np.load(io.BytesIO(post("models/search/infer", text, {"Accept": NPZ["Accept"]})))[
            "scores"
        ]

    def by_client(send_embeddings):
        tokens = post("models/tokenizer/infer", text, {"Accept": NPZ["Accept"]})
        hidden = np.load(io.BytesIO(post("models/minilm/infer", tokens)))["last_hidden_state"]
        operands = np.load(io.BytesIO(tokens))["attention_mask"], hidden, embeddings
        if not send_embeddings:
            return np.einsum(SEARCH["equation"], *operands, optimize=True)
        np.savez(body := io.BytesIO(), *operands)
        return np.load(io.BytesIO(post(f"einsum?equation={SEARCH['equation']}", body.getvalue())))[
            "output"
        ]

    np.testing.assert_allclose(by_pipeline(), by_client(True), atol=1e-3)
    chains = {
        name: partial(post, f"models/{name}/infer", '{"x0": [[1, 2]]}', {})
        for name in ("chain1", f"chain{1 + CHAIN}")
    }
    searches = {
        "Search among 1,000 embeddings, as a pipeline": by_pipeline,
        "The same by three calls": partial(by_client, True),
        "By two calls, and NumPy in the client": partial(by_client, False),
    }
    return race(searches | chains)


SCENARIOS = {each.__name__: each for each in (batching, mixed_lengths, pipelines)}
