"""The memory that pooling a CT scan takes, each case in a process of its own.

python -m benchmarks.pool_memory
"""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

import tensorserve
from benchmarks.timing import once, start_runtime, table
from tests.processes import peak_megabytes

SHAPE = (512, 512, 600)
CASES = [
    ("C", {"kernel_size": (2, 2, 2)}),
    ("F", {"kernel_size": (2, 2, 2)}),
    ("C", {"kernel_size": (3, 3, 3), "stride": 1, "padding": 1}),
    ("C", {"kernel_size": (3, 3, 3), "stride": 1, "padding": 1, "mode": "max"}),
    ("C", {"kernel_size": (31, 31, 31), "stride": 1, "padding": 15, "mode": "min"}),
    ("C", {"kernel_size": (101, 101, 101), "stride": 1, "padding": 50}),
    ("C", {"kernel_size": (512,), "axes": (0,), "mode": "max"}),
    ("C", {"output_size": (96, 96, 96)}),
    ("C", {"output_size": (1, 1, 1)}),
]


def measure(order: str, parameters: dict) -> list:
    start_runtime()
    before, results = peak_megabytes(), []
    x = np.ones(SHAPE, np.int16, order)
    seconds = once(lambda: results.append(tensorserve.pool(x, **parameters)))
    peak, given, made = peak_megabytes() - before, x.nbytes / 1e6, results[0].nbytes / 1e6
    return [f"`{parameters}`, order {order}", seconds, made, peak, (peak - made) / given]


def run() -> str:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as processes:
        rows = list(processes.map(measure, *zip(*CASES, strict=True)))
    header = ["512x512x600 int16", "First call, s", "Output, MB", "Peak, MB"]
    return table([*header, "Peak less output, in inputs"], rows)


if __name__ == "__main__":
    print(run())
