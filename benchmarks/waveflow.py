"""WaveFlow in both directions, beside OpenVINO and PyTorch."""

import re
import tempfile
import time
from collections.abc import Callable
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
SECONDS, ROUNDS = 2, 3
FLOWS, TIMED_FLOWS = 8, 2
METHOD = f"""\
Seconds per second of audio for {{channels}} channels and PaddleSpeech's other defaults, with
random weights, on {SECONDS} s of audio: the best of {ROUNDS} turns each, after the answers were
compared (float32 within 1e-4). Every side runs {TIMED_FLOWS} like flows, and its time is scaled
to {FLOWS}. The peers run `tools/waveflow_torch.py` with row caches.
They are spared the upsampler, which tensorserve's time includes. OpenVINO compiles a whole flow,
unrolled, for this one length. `torch.compile` compiles a row's layers for it, with frozen weights
and channels last. In int8, no flow of this model stays in float32; up to a quarter of a trained
voice's may. A bracket holds tensorserve's speed-up.
"""


def inputs(seconds: float) -> tuple[np.ndarray, np.ndarray]:
    frames = round(seconds * RATE / HOP)
    z = np.random.default_rng(0).standard_normal((1, frames * HOP), np.float32)
    return random_mel(frames)[None], z


def _in_turns(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(ROUNDS):
        for name, call in calls.items():
            time.sleep(PAUSE_SECONDS)
            best[name] = min(best[name], once(call) * FLOWS / TIMED_FLOWS / SECONDS)
    return best


def against_peers(channels: int) -> tuple[str, dict[str, float]]:
    import torch

    from benchmarks.waveflow_peers import with_openvino, with_torch_compile
    from tools.waveflow_torch import WaveFlow as TorchWaveFlow

    runtime = get_runtime().host
    torch.set_grad_enabled(False)
    torch.set_num_threads(runtime.config.threads)
    config, weights = random_waveflow(channels=channels, n_flows=TIMED_FLOWS)
    weights = {name: weights[re.sub(r"decoder\.\d+", "decoder.0", name)] for name in weights}
    model, peer = WaveFlow(config, weights, runtime), TorchWaveFlow(config).eval()
    peer.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
    mel, z = inputs(SECONDS)
    their_z, their_mel = torch.from_numpy(z), torch.from_numpy(mel)
    x, condition = peer.fold(their_z, their_mel)
    by_precision = with_openvino(peer.decoder[0], condition, runtime.config.threads)
    peers = {f"OpenVINO {name}": undo for name, undo in by_precision.items()}
    peer.to(memory_format=torch.channels_last)
    peers["torch.compile"] = with_torch_compile(peer.decoder[0])
    precisions = "float32", "int8"
    calls = {each: partial(model.synthesize, mel, z, precision=each) for each in precisions}
    calls |= {name: partial(peer.invert, x, condition, undo) for name, undo in peers.items()}

    expected, notes = calls["float32"](), []
    for name, call in list(calls.items())[1:]:
        got = np.asarray(call())
        if name in ("OpenVINO f32", "torch.compile"):
            np.testing.assert_allclose(got, expected, rtol=0, atol=1e-4)
        else:
            match = decibels(expected, got)
            assert match > 30, name
            notes.append(f"{name} matches float32 at {match:.0f} dB.")
    if len(by_precision) == 1:
        notes.append("This processor has no bfloat16, so OpenVINO's default is f32.")
    times = _in_turns(calls)
    ratios = {
        f"{name}, in {each}": times[name] / times[each] for each in precisions for name in peers
    }
    rows = [
        [
            each,
            times[each],
            *(f"{times[name]:.3g} ({times[name] / times[each]:.2f}x)" for name in peers),
        ]
        for each in precisions
    ]
    report = table(["Synthesis in", "tensorserve", *peers], rows)
    return f"{METHOD.format(channels=channels)}\n{report}\n{' '.join(notes)}\n", ratios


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
    runs = [(2, False), (10, False), (10, True)]
    with tempfile.TemporaryDirectory() as folder:
        path = storage.write(Path(folder), *random_waveflow(channels=channels))
        overlap = WaveFlow.load(path).config.stream_overlap_frames
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            results = {run: pool.submit(_measure, path, *run).result() for run in runs}
    header = ["Audio", "Load (s)", "First audio (s)", "Seconds per second", "Peak growth (MB)"]
    match = decibels(results[10, False][1], results[10, True][1])
    return (
        f"Float32 synthesis with {FLOWS} flows of {channels} channels. A process for each row.\n\n"
        f"{table(header, [row for row, _ in results.values()])}\n"
        f"With its measured overlap of {overlap} frames, "
        f"the stream matches the whole at {match:.0f} dB.\n"
    )


def encoding() -> str:
    import torch

    from tools.waveflow_torch import WaveFlow as TorchWaveFlow

    runtime, rows = get_runtime().host, []
    torch.set_grad_enabled(False)
    torch.set_num_threads(runtime.config.threads)
    mel, audio = inputs(SECONDS)
    for channels in (64, 128):
        config, weights = random_waveflow(channels=channels, n_flows=TIMED_FLOWS)
        peer = TorchWaveFlow(config).to(memory_format=torch.channels_last)
        peer.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})
        ours = partial(WaveFlow(config, weights, runtime).encode, audio, mel)
        theirs = partial(peer.encode, torch.from_numpy(audio), torch.from_numpy(mel))
        np.testing.assert_allclose(ours().z, theirs()[0], rtol=0, atol=1e-4)
        our_time, their_time = _in_turns({"ours": ours, "theirs": theirs}).values()
        rows.append([channels, our_time, their_time, their_time / our_time])
    return (
        "Seconds per second of audio, timed as synthesis is. The only peer is eager PyTorch with\n"
        "channels last, which is not the strongest.\n\n"
        + table(["Channels", "tensorserve", "Eager PyTorch", "Speed-up"], rows)
    )


COMPARISONS = {f"waveflow_{channels}": partial(against_peers, channels) for channels in (64, 128)}
SCENARIOS = {"waveflow_lengths": by_length, "waveflow_encode": encoding}
