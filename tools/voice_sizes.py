"""The largest voice that a package and a time budget allow."""

import math
import time
from collections.abc import Callable
from itertools import count, takewhile

import torch

from tensorserve.models.waveflow.config import NetworkConfig, WaveFlowConfig
from tools.voice_training import Recipe, Training

MAX_VOICE_BYTES = 8e6
"""Of a 10 MB package. The rest is for the code and the page."""
BUNDLED_CHANNELS, BUNDLED_FLOWS, BUNDLED_STEPS = 16, 4, 1200
_UNTIMED_STEPS, _TIMED_STEPS = 2, 3


def voice_config(channels: int, flows: int) -> WaveFlowConfig:
    return WaveFlowConfig(model=NetworkConfig(channels=channels, n_flows=flows, n_group=8))


def stored_bytes(config: WaveFlowConfig) -> int:
    return 4 * sum(map(math.prod, config.weight_shapes().values()))


def steps_needed(config: WaveFlowConfig) -> float:
    """A rule of thumb: as many for each weight as the bundled voice had."""
    bundled = voice_config(BUNDLED_CHANNELS, BUNDLED_FLOWS)
    return BUNDLED_STEPS * stored_bytes(config) / stored_bytes(bundled)


def seconds_per_step(config: WaveFlowConfig, recipe: Recipe) -> float:
    try:
        training, ends = Training(config, recipe), []
        for _ in range(_UNTIMED_STEPS + _TIMED_STEPS):
            # A step returns its loss as a number, and so waits for the GPU.
            training.step(share_left=1)
            ends.append(time.monotonic())
    except torch.OutOfMemoryError:
        return math.inf
    return (ends[-1] - ends[-1 - _TIMED_STEPS]) / _TIMED_STEPS


def largest_voice(
    flows: int, seconds: float, step_time: Callable[[WaveFlowConfig], float]
) -> WaveFlowConfig:
    """Widen the network until it is too slow or too large. The narrowest is the last resort."""
    sizes = (voice_config(channels, flows) for channels in count(8, 8))
    chosen = next(sizes)
    for config in takewhile(lambda size: stored_bytes(size) <= MAX_VOICE_BYTES, sizes):
        needed = steps_needed(config) * step_time(config)
        print(f"{config.model.channels} channels need {needed / 60:.0f} minutes", flush=True)
        if needed > seconds:
            break
        chosen = config
    return chosen
