"""The load tests as sections. Each has a process of its own, since Locust patches `socket`."""

import subprocess
import sys
from functools import partial

from tests.processes import ROOT


def run(name: str) -> str:
    command = [sys.executable, "-m", "benchmarks.load_tests", name]
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout


SCENARIOS = {f"load_{name}": partial(run, name) for name in ("mix", "overload", "soak", "sigterm")}
