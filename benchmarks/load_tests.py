"""Load tests against a server that this starts on loopback. It prints the one that is named."""

# Locust patches the standard library's sockets, so it has to be imported first.
import locust  # isort: skip

import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import numpy as np
import psutil

from benchmarks.timing import table
from tensorserve.loadtest.mix import Mix, noise
from tensorserve.loadtest.tally import BUSY, RIGHT, UNANSWERED, Tally
from tensorserve.loadtest.users import configured, swarm
from tests.makers import DATA, write_gru, write_scaler
from tests.processes import running_server

USERS = 8
OVERLOAD_USERS = 600
OVERLOAD_TURNS = 3
SOAK_MINUTES = 5
GRU = dict(np.load(DATA / "decoder" / "beam_gru.npz"))


class MixWithModels(Mix):
    @locust.task
    def decode(self):
        self.call(
            "models/gru/decode",
            f"beam_size=3&max_step_num={GRU['max_step_num']}",
            lambda r: np.array_equal(r["ids"], GRU["ids"]),
            h=GRU["initial_states"],
        )

    @locust.task
    def onnx_model(self):
        x = noise(random.randint(1, 8), 2)
        self.call("models/scale/infer", "", lambda r: np.array_equal(r["y"], 2 * x), x=x)


@contextmanager
def served(**settings) -> Iterator:
    with tempfile.TemporaryDirectory() as folder:
        write_gru(Path(folder, "gru"))
        write_scaler(Path(folder, "scale"), 2, config="max_batch_size: 32")
        with running_server(model_repository=folder, **settings) as server:
            yield server


def load(server, users: int, wait_time=None) -> AbstractContextManager[Tally]:
    wait_time = wait_time or locust.constant(0)
    return swarm(configured(MixWithModels, host=server.url, wait_time=wait_time), users)


def rates(tally: Tally, seconds: float, settle: float = 3) -> tuple[float, float]:
    """Right answers and all answers, a second."""
    time.sleep(settle)
    before = tally.outcomes.copy()
    time.sleep(seconds)
    during = tally.outcomes - before
    return during[RIGHT] / seconds, during.total() / seconds


def require_only(tally: Tally, *allowed: str) -> None:
    if tally.outcomes.keys() - set(allowed):
        raise SystemExit(f"unexpected outcomes: {dict(tally.outcomes)}, {tally.first_errors}")


def mix() -> str:
    with served() as server, load(server, USERS) as tally:
        useful, _ = rates(tally, 15)
    require_only(tally, RIGHT)
    rows = [
        [name, each.requests, each.p50_ms, each.p99_ms]
        for name, each in tally.by_operation(seconds=15).items()
    ]
    latencies = table(["Operation", "Requests", "p50 (ms)", "p99 (ms)"], rows)
    return (
        f"For 18 seconds, {USERS} Locust users send the mix of `tensorserve load-test` and call a "
        "step model and an ONNX model. They check every answer.\n\n"
        f"{latencies}\nIn the last 15 seconds they got {useful:.0f} right answers a second.\n"
    )


def overload() -> str:
    """Peak and overload take turns, since a shared machine's speed drifts."""
    turns = []
    with served() as server:
        for _ in range(OVERLOAD_TURNS):
            with load(server, USERS) as tally:
                peak, _ = rates(tally, 15)
            require_only(tally, RIGHT)
            # Users whose requests are queued send nothing, so the pace is set for the others.
            pace = locust.constant_throughput(5 * peak / (OVERLOAD_USERS - 128))
            with load(server, OVERLOAD_USERS, pace) as tally:
                turns.append((peak, *rates(tally, 20, settle=8)))
            require_only(tally, RIGHT, BUSY)
    peak, useful, offered = map(statistics.fmean, zip(*turns, strict=True))
    header = ["Peak (a second)", "Offered", "Right answers", "Share of peak"]
    report = table(header, [[peak, offered, useful, useful / peak]])
    return (
        f"The mix from {USERS} users, and from {OVERLOAD_USERS} who are paced to offer about five "
        f"times as much. Means of {OVERLOAD_TURNS} turns of 15 and 20 seconds.\n\n"
        f"{report}\nEvery answer was right or a 503.\n"
    )


def soak() -> str:
    resident = []
    with served() as server, load(server, USERS) as tally:
        for _ in range(SOAK_MINUTES):
            time.sleep(60)
            resident.append(psutil.Process(server.process.pid).memory_info().rss / 1e6)
    require_only(tally, RIGHT)
    memory = table(["Minute", *range(1, SOAK_MINUTES + 1)], [["Resident MB", *resident]])
    return (
        f"The server's memory under the mix from {USERS} users.\n\n"
        f"{memory}\nAll {tally.outcomes[RIGHT]:,} answers were right.\n"
    )


def sigterm() -> str:
    with served(access_log=True, log_json=True) as server:
        with load(server, 64, locust.constant(0.05)) as tally:
            time.sleep(6)
            start = time.perf_counter()
            server.process.terminate()
            status = server.process.wait(60)
            seconds = time.perf_counter() - start
        entries = [json.loads(line) for line in server.log.splitlines()]
    accepted = sum(entry.get("method") == "POST" and entry["status"] != 503 for entry in entries)
    # Connections fail once the server has gone.
    require_only(tally, RIGHT, BUSY, UNANSWERED)
    [draining] = [
        entry["message"].split()[1] for entry in entries if entry["message"].startswith("Draining")
    ]
    header = [
        "In flight at SIGTERM",
        "Accepted",
        "Answered rightly",
        "Seconds to exit",
        "Exit status",
    ]
    return (
        "SIGTERM after 6 seconds of the mix from 64 users. Its log counts what the server took."
        f"\n\n{table(header, [[draining, accepted, tally.outcomes[RIGHT], seconds, status]])}"
    )


if __name__ == "__main__":
    tests = {each.__name__: each for each in (mix, overload, soak, sigterm)}
    print(tests[sys.argv[1]](), end="")
