"""Load tests against a server that this starts on loopback.

python -m benchmarks.load [mix] [overload] [soak] [sigterm]
"""

# Locust patches the standard library's sockets, so it has to be imported first.
import locust  # isort: skip

import json
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
from locust.env import Environment

from benchmarks.load_mix import Mix, outcomes
from benchmarks.timing import publish, table
from tests.makers import write_gru, write_scaler
from tests.processes import running_server

USERS = 8
OVERLOAD_USERS = 600
OVERLOAD_TURNS = 4
SOAK_MINUTES = 10


@contextmanager
def served(**settings) -> Iterator:
    with tempfile.TemporaryDirectory() as folder:
        write_gru(Path(folder, "gru"))
        write_scaler(Path(folder, "scale"), 2, config="max_batch_size: 32")
        with running_server(model_repository=folder, **settings) as server:
            yield server


@contextmanager
def swarm(server, users: int, wait_time=None) -> Iterator[Environment]:
    user = type("User", (Mix,), {"wait_time": wait_time or locust.constant(0)})
    environment = Environment(user_classes=[user], host=server.url, stop_timeout=60)
    runner = environment.create_local_runner()
    outcomes.clear()
    runner.start(users, spawn_rate=100)
    try:
        yield environment
    finally:
        runner.quit()


def rates(seconds: float, settle: float = 3) -> tuple[float, float]:
    """Right answers and all answers, a second."""
    time.sleep(settle)
    before = outcomes.copy()
    time.sleep(seconds)
    during = outcomes - before
    return during["right"] / seconds, during.total() / seconds


def require_only(*allowed: str) -> None:
    if outcomes.keys() - set(allowed):
        raise SystemExit(f"unexpected outcomes: {dict(outcomes)}")


def mix() -> str:
    with served() as server, swarm(server, USERS) as environment:
        useful, _ = rates(15)
    require_only("right")
    entries = sorted(environment.stats.entries.values(), key=lambda entry: entry.name)
    rows = [
        [e.name, e.num_requests, *map(e.get_response_time_percentile, (0.5, 0.99))] for e in entries
    ]
    latencies = table(["Operation", "Requests", "p50 (ms)", "p99 (ms)"], rows)
    return f"{latencies}\n{USERS} users got {useful:.0f} right answers a second.\n"


def overload() -> str:
    """Peak and overload take turns, since a shared machine's speed drifts."""
    turns = []
    with served() as server:
        for _ in range(OVERLOAD_TURNS):
            with swarm(server, USERS):
                peak, _ = rates(15)
            require_only("right")
            # Users whose requests are queued send nothing, so the pace is set for the others.
            pace = locust.constant_throughput(5 * peak / (OVERLOAD_USERS - 128))
            with swarm(server, OVERLOAD_USERS, pace):
                turns.append((peak, *rates(20, settle=8)))
            require_only("right", "503")
    peak, useful, offered = map(statistics.fmean, zip(*turns, strict=True))
    header = ["Peak (a second)", "Offered", "Right answers", "Share of peak"]
    report = table(header, [[peak, offered, useful, useful / peak]])
    return f"{report}\nEvery answer was right or a 503.\n"


def soak() -> str:
    resident = []
    with served() as server, swarm(server, USERS):
        for _ in range(SOAK_MINUTES):
            time.sleep(60)
            resident.append(psutil.Process(server.process.pid).memory_info().rss / 1e6)
    require_only("right")
    memory = table(["Minute", *range(1, SOAK_MINUTES + 1)], [["Resident MB", *resident]])
    return f"{memory}\nAll {outcomes['right']:,} answers were right.\n"


def sigterm() -> str:
    with served(access_log=True, log_json=True) as server:
        with swarm(server, 64, locust.constant(0.05)):
            time.sleep(6)
            start = time.perf_counter()
            server.process.terminate()
            status = server.process.wait(60)
            seconds = time.perf_counter() - start
        entries = [json.loads(line) for line in server.log.splitlines()]
    accepted = sum(entry.get("method") == "POST" and entry["status"] != 503 for entry in entries)
    # A status of 0 is a connection that failed because the server had gone.
    require_only("right", "503", "0")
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
    return table(header, [[draining, accepted, outcomes["right"], seconds, status]])


if __name__ == "__main__":
    tests = {each.__name__: each for each in (mix, overload, soak, sigterm)}
    for name in sys.argv[1:] or ["mix"]:
        publish(name, tests[name]())
