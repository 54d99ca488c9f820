"""Synthesis in chunks, each made with enough of its neighbours' noise to match the whole."""

import math
from collections.abc import Callable, Generator

import numpy as np

from tensorserve.kernels.arrays import Array
from tensorserve.models.waveflow.config import LAYERS, Precision, WaveFlowConfig
from tensorserve.models.waveflow.flows import Flows
from tensorserve.models.waveflow.probes import vowel_mel

_FIRST_CHUNK_FRAMES = 48
_CHUNK_FRAMES = 256
_CHUNK_OVERLAPS = 12
"""Full chunks are this many overlaps long, which keeps the repeated work to a sixth."""
_PROBE_FRAMES = (96, 384, 1536)
_PROBE_DECIBELS = 55
"""Streams promise 40 dB. The rest is margin for mels that carry further than the probe."""


def _columns(frames: int, config: WaveFlowConfig) -> int:
    return math.ceil(frames * config.data.hop_length / config.model.n_group)


def longest_window(config: WaveFlowConfig, overlap_frames: int) -> int:
    """In samples."""
    frames = max(_CHUNK_FRAMES, _CHUNK_OVERLAPS * overlap_frames) + 2 * overlap_frames
    return _columns(frames, config) * config.model.n_group


def stream_chunks(
    flows: Flows,
    config: WaveFlowConfig,
    mel: Array,
    next_noise: Callable[[int], Array],
    samples: int,
    overlap_frames: int,
    precision: Precision,
) -> Generator[Array, None, None]:
    """Chunks start short, for an early first sound, and double up to a fixed length."""
    rows = config.model.n_group
    overlap = _columns(overlap_frames, config) * rows
    length = _columns(_FIRST_CHUNK_FRAMES, config) * rows
    longest = max(length, (longest_window(config, overlap_frames) - 2 * overlap))
    noise, noise_start, start = np.empty(0, np.float32), 0, 0
    while start < samples:
        stop = start + length if start + length + overlap < samples else samples
        first, last = max(0, start - overlap), min(samples, stop + overlap)
        fresh = next_noise(last - noise_start - len(noise))
        noise, noise_start = np.concatenate([noise[first - noise_start :], fresh]), first
        audio = flows.invert(mel[None], noise[None], first // rows, precision)
        yield audio[0, start - first : stop - first]
        start, length = stop, min(2 * length, longest)


def measure_overlap(flows: Flows, config: WaveFlowConfig) -> int:
    """How many frames a cut disturbs the audio for, found by cutting a probe on both sides."""
    rows, hop = config.model.n_group, config.data.hop_length
    draw = np.random.default_rng(0)
    for frames in _PROBE_FRAMES:
        inner, margin = _columns(frames, config) * rows, _columns(frames // 6, config) * rows
        mel = vowel_mel(config.data, inner + 2 * margin, draw, flows.runtime)[None]
        z = draw.standard_normal((1, inner + 2 * margin), np.float32) * np.float32(
            config.model.sigma
        )
        whole = flows.invert(mel, z)[0, margin:-margin].astype(np.float64)
        cut = flows.invert(mel, z[:, margin:-margin], margin // rows)[0]
        error = (whole - cut) ** 2
        # What is left of both cuts' error beyond each distance from them.
        left = np.cumsum((error + error[::-1])[: inner // 2][::-1])[::-1]
        allowed = np.mean(whole**2) * _FIRST_CHUNK_FRAMES * hop * 10 ** (-_PROBE_DECIBELS / 10)
        distance = np.count_nonzero(~(left <= allowed))
        if distance < inner // 3:
            return math.ceil(1.25 * distance / hop) + 1
    # No decay was seen, so use the distance beyond which a cut can have no effect at all.
    reach = sum(config.model.width_padding(layer)[0] for layer in range(LAYERS))
    return math.ceil(reach * config.model.n_flows * (rows - 1) * rows / hop)
