"""WaveFlow in both directions, beside eager PyTorch with row caches."""

import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from benchmarks.timing import PAUSE_SECONDS, once, table
from tensorserve import WaveFlow
from tensorserve.kernels.runtime import get_runtime
from tensorserve.models.waveflow import storage
from tests.makers import decibels, random_mel, random_waveflow
from tests.processes import peak_megabytes

RATE, HOP = 22050, 256


def inputs(seconds: float) -> tuple[np.ndarray, np.ndarray]:
    frames = round(seconds * RATE / HOP)
    z = np.random.default_rng(0).standard_normal((1, frames * HOP), np.float32)
    return random_mel(frames)[None], z


def against_pytorch(channels: int, seconds: float) -> list[list]:
    import torch

    from tools.waveflow_torch import WaveFlow as TorchWaveFlow

    torch.set_grad_enabled(False)
    torch.set_num_threads(get_runtime().config.threads)
    device = get_runtime().device.name
    config, weights = random_waveflow(channels=channels)
    model, peer = WaveFlow(config, weights), TorchWaveFlow(config).to(device)
    peer.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    mel, z = inputs(seconds)
    their_mel, their_z = (torch.from_numpy(array).to(device) for array in (mel, z))
    directions = {
        "synthesize": (
            lambda: model.synthesize(mel, z),
            lambda: peer.synthesize(their_mel, their_z),
        ),
        "encode": (lambda: model.encode(z, mel).z, lambda: peer.encode(their_z, their_mel)[0]),
    }
    rows = []
    for name, (ours, theirs) in directions.items():
        our_times, their_times = [], []
        # PyTorch gets turns in each of its memory formats, and each side keeps its best.
        for memory_format in (torch.contiguous_format, torch.channels_last) * 2:
            peer.to(memory_format=memory_format)
            start = time.perf_counter()
            expected = theirs().cpu().numpy()
            their_times.append(time.perf_counter() - start)
            time.sleep(PAUSE_SECONDS)
            start = time.perf_counter()
            got = ours()
            our_times.append(time.perf_counter() - start)
            np.testing.assert_allclose(got, expected, rtol=0, atol=1e-4)
        best, their_best = min(our_times) / seconds, min(their_times) / seconds
        rows.append(
            [f"{name}, {channels} channels, {seconds} s", best, their_best, their_best / best]
        )
    return rows


def _measure(path: Path, seconds: float, stream: bool) -> tuple[list, np.ndarray]:
    start = time.perf_counter()
    model = WaveFlow.load(path)
    model.synthesize(random_mel(2))
    ready = time.perf_counter() - start
    mel, before = inputs(seconds)[0][0], peak_megabytes()
    start, chunks, first = time.perf_counter(), [], None
    for chunk in model.stream(mel, seed=0) if stream else [model.synthesize(mel, seed=0)]:
        first = first or time.perf_counter() - start
        chunks.append(chunk)
    total = time.perf_counter() - start
    if seconds < 5:
        total = first = min(total, *(once(partial(model.synthesize, mel)) for _ in range(2)))
    label = f"{seconds} s, {'streamed' if stream else 'whole'}"
    return [label, ready, first, total / seconds, peak_megabytes() - before], np.concatenate(chunks)


def by_length(channels: int = 64) -> str:
    """Each row comes from a process of its own, so that its peak memory is its own."""
    runs = [(2, False), (30, False), (20, False), (20, True), (10, True)]
    with tempfile.TemporaryDirectory() as folder:
        path = storage.write(Path(folder), *random_waveflow(channels=channels))
        overlap = WaveFlow.load(path).config.stream_overlap_frames
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            results = {run: pool.submit(_measure, path, *run).result() for run in runs}
    header = ["Audio", "Load (s)", "First audio (s)", "Seconds per second", "Peak growth (MB)"]
    match = decibels(results[20, False][1], results[20, True][1])
    return (
        f"{table(header, [row for row, _ in results.values()])}\n"
        f"With its measured overlap of {overlap} frames, "
        f"the stream matches the whole at {match:.0f} dB.\n"
    )


def run() -> tuple[str, dict[str, float]]:
    rows = [row for case in ((64, 2), (64, 5), (128, 2)) for row in against_pytorch(*case)]
    header = ["Seconds per second of audio", "tensorserve", "Eager PyTorch", "Speed-up"]
    return f"{table(header, rows)}\n{by_length()}", {f"PyTorch, {r[0]}": r[-1] for r in rows}
